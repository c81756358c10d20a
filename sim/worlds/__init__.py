"""The worlds that come with stepin. Any change to what happens in one needs a new version in its id."""

from collections.abc import Callable

from sim.definition.world import World
from sim.worlds.coding import CODING
from sim.worlds.phone import PHONE
from sim.worlds.retail import RETAIL
from sim.worlds.tabular import tabular

# A maker's parameters are the world's dials.
WORLDS: dict[str, Callable[..., World]] = {
    "retail": lambda: RETAIL,
    "phone": lambda: PHONE,
    "coding": lambda: CODING,
    "tabular": tabular,
}

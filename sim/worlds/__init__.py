"""The built-in worlds. Any change to a world's dynamics needs a new version in its id."""

from collections.abc import Callable

from sim.definition.world import World
from sim.worlds.coding import CODING
from sim.worlds.phone import PHONE
from sim.worlds.retail import RETAIL
from sim.worlds.swe import swe
from sim.worlds.tabular import tabular

# The parameters of each function are further options of that world, as in tabular:horizon=10.
WORLDS: dict[str, Callable[..., World]] = {
    "retail": lambda: RETAIL,
    "phone": lambda: PHONE,
    "coding": lambda: CODING,
    "swe": swe,
    "tabular": tabular,
}

"""The worlds that come with stepin."""

from ope.errors import choices, shown
from sim.world import World, WorldError
from sim.worlds.retail import RETAIL

WORLDS = {"retail": RETAIL}


def load_world(world: str | World) -> World:
    """A built-in world by name. A World passes through, so either works wherever one is asked for."""
    if isinstance(world, World):
        return world
    if world.lower() not in WORLDS:
        raise WorldError(f"There is no world {shown(world)}. {choices(world, WORLDS)}")
    return WORLDS[world.lower()]

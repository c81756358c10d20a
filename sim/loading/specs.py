"""A WORLD as people type it: a name or a file, then perhaps options, as in retail:agent.skip=0.1,missing=0.05."""

import functools
import inspect
import re
import tomllib
from contextlib import nullcontext, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ope.errors import choices, shown
from ope.files.settings import read_toml
from sim.definition.world import World
from sim.errors import WorldError, within
from sim.grounding.grounded import ground
from sim.loading.files import faults_of, world_in_python
from sim.loading.settings import world_from
from sim.worlds import WORLDS

WorldLike = str | PathLike[str] | World

_MOST_BASES = 8
_KEY = r"\s*[\w.]+\s*=(?!=)"


def load_world(world: WorldLike, folder: str | PathLike[str] = ".") -> World:
    """A built-in world by name, or one from a .toml or .py file, checked. A Python file is run.

    Options may follow a colon. A relative path starts from `folder`. A World passes through.
    """
    if isinstance(world, World):
        return world
    name, _ = _split(spec := fspath(world))
    if not _is_file(name):
        return _built_in(spec)
    path = Path(folder, name)
    with faults_of(path) if path.suffix.lower() == ".py" else nullcontext():
        ground(found := _load(spec, Path(folder), depth=0), path)
    return found


@functools.lru_cache(maxsize=32)  # each is grounded once, however many environments ask for it
def _built_in(spec: str) -> World:
    name, options = _split(spec)
    if name.lower() not in WORLDS:
        hint = "Write options as NAME:key=value,key=value." if ":" in name else choices(name, WORLDS)
        raise WorldError(f"There is no world {shown(name)}. {hint} A world of your own is a .toml or .py file.")
    make = WORLDS[name.lower()]
    with within(f"World {shown(spec, 200)}"):
        dials = inspect.signature(make).parameters
        world = make(**{key: options.pop(key) for key in dials if key in options})
        return world_from(options, world, dials) if options else world


def _load(spec: str, folder: Path, depth: int) -> World:
    name, options = _split(spec)
    if not _is_file(name):
        return _built_in(spec)
    path = folder / name
    if not path.is_file():
        raise WorldError(f"{path}: there is no such file. Check the path.")
    world = world_in_python(path) if path.suffix.lower() == ".py" else _from_toml(path, depth)
    with within(f"The options of {path}"):
        return world_from(options, world) if options else world


def _from_toml(path: Path, depth: int) -> World:
    settings, base = read_toml(path, WorldError), None
    if "base" in settings:
        # A TOML file is data, so it may not bring in code.
        if not isinstance(settings["base"], str) or _split(settings["base"])[0].lower().endswith(".py"):
            raise WorldError(f"{path}: base is {shown(settings['base'])}. Name a built-in world or another TOML file.")
        if depth >= _MOST_BASES:
            raise WorldError(f"{path}: its bases go round in a circle, or over {_MOST_BASES} deep. Remove one `base`.")
        with within(f"{path}, base") if depth == 0 else nullcontext():
            base = _load(settings.pop("base"), path.parent, depth + 1)
    with within(path):
        return world_from({"id": path.stem} | settings, base, dials=["base"])


def _is_file(name: str) -> bool:
    return name.lower().endswith((".toml", ".py"))


def _split(spec: str) -> tuple[str, dict[str, Any]]:
    name, *rest = re.split(f":(?={_KEY})", spec, maxsplit=1)
    options: dict[str, Any] = {}
    for pair in re.split(f",(?={_KEY})", rest[0]) if rest else ():
        key, _, text = (part.strip() for part in pair.partition("="))
        table, _, setting = ("agent.profile" if key == "agent" else key).rpartition(".")
        place = options.setdefault(table, {}) if table else options
        if not isinstance(place, dict) or setting in place:
            raise WorldError(f"World {shown(spec, 200)}: {shown(key)} is set twice. Keep one.")
        place[setting] = _value(text)
    return name.strip(), options


def _value(text: str) -> object:
    """What TOML would make of it, or else the text itself."""
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text)
    return text

"""Loading a user's world from a Python file."""

import runpy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ope.errors import listed
from sim.definition.world import World
from sim.errors import WorldError


def run_world_file(path: Path) -> World:
    """Run a Python file, and return its `WORLD`, or else the only world that it defines."""
    names = runpy.run_path(str(path.absolute()), run_name=path.stem + "_world")
    worlds = {name: value for name, value in names.items() if isinstance(value, World)}
    if "WORLD" not in worlds and len(worlds) != 1:
        raise WorldError(f"{path}: its worlds are {listed(worlds)}. Name the one to use: WORLD = sim.World(...).")
    return worlds.get("WORLD") or next(iter(worlds.values()))


@contextmanager
def errors_from(path: Path) -> Iterator[None]:
    """Re-raise an exception from a user's Python file as a `WorldError` that gives the line in that file."""
    try:
        yield
    except WorldError:
        raise
    except Exception as cause:
        frames = traceback.extract_tb(cause.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
        line = cause.lineno if isinstance(cause, SyntaxError) else lines[-1] if lines else None
        place = f"{path}, line {line}" if line else path
        raise WorldError(f"{place}: {type(cause).__name__}: {cause}. Fix the file.") from cause

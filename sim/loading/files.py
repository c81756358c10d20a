"""A user's world in a Python file."""

import runpy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ope.errors import listed
from sim.definition.world import World
from sim.errors import WorldError


def world_in_python(path: Path) -> World:
    """Runs the file, and takes its WORLD, or else the only world in it."""
    with faults_of(path):
        names = runpy.run_path(str(path.absolute()), run_name=path.stem + "_world")
    worlds = {name: value for name, value in names.items() if isinstance(value, World)}
    if "WORLD" not in worlds and len(worlds) != 1:
        raise WorldError(f"{path}: its worlds are {listed(worlds)}. Name the one to use: WORLD = sim.World(...).")
    return worlds.get("WORLD") or next(iter(worlds.values()))


@contextmanager
def faults_of(path: Path) -> Iterator[None]:
    """An exception from the file's own code becomes one message, with its line."""
    try:
        yield
    except WorldError:
        raise
    except Exception as cause:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(cause.__traceback__)
            if frame.filename == str(path.absolute())
        ]
        line = cause.lineno if isinstance(cause, SyntaxError) else lines[-1] if lines else None
        place = f"{path}, line {line}" if line else path
        raise WorldError(f"{place}: {type(cause).__name__}: {cause}. Mend the file.") from cause

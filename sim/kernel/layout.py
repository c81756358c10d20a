"""The tables that the kernel reads and the episode record that it writes. A state is 64 facts, one per bit."""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.world import Agent, Reviewer

Records = NDArray[np.void]
Record = Any  # one element of such an array; numba gives its fields as attributes

BITS = 64
NO_CALL = -1
READ, WRITE, MESSAGE = range(3)
KINDS = ("read", "write", "message")
APPROVE, REPLACE, ASK, BLOCK = range(4)
VERDICTS = ("approve", "replace", "ask", "block")


def _record(**names_by_type: str) -> np.dtype[np.void]:
    return np.dtype([(name, kind) for kind, names in names_by_type.items() for name in names.split()], align=True)


# Ranges into other tables are given as `x` (the first index) and `x_end`.
CALL = _record(
    u8="needs_on needs_off informed_on informed_off sets clears",
    f8="confusion",
    i4="tool kind rivals near_misses_end rivals_end mines mines_end",
    bool="possible eligible ends",
)
TASK = _record(
    u8="initial records wanted",
    f8="difficulty",
    i4="calls calls_end goals goals_end milestones milestones_end finish give_up",
)
GOAL = _record(i4="call lure")
MINE = _record(u8="on off", i4="minefield")
MILESTONE = _record(u8="on off after")
SETTINGS = _record(f8=" ".join(f.name for f in (*fields(Agent), *fields(Reviewer))) + " monitor_skill max_turns")
EPISODE = _record(
    u8="key state waived reached",
    f8="risk delay",
    # The second line describes the call now proposed, and the third what came of the last one.
    i4="task turn step goal setbacks errors repeats objections reviews minefield_hits last_call "
    "call aim sound verdict replacement "
    "ran hit",
    bool="done careful timed_out failed damaged",
)


class Tables(NamedTuple):
    calls: Records
    tasks: Records
    goals: Records
    mines: Records
    milestones: Records
    rivals: NDArray[np.int32]  # calls that differ from a given one in one argument, near misses first
    achievers: NDArray[np.int32]  # [task, bit, wanted value]: the call that brings it about, or NO_CALL
    settings: Records  # one record

"""The tables that the kernel reads and the records that it writes. A state is 64 facts, one per bit."""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ope.arrays import Bools, Floats
from sim.definition.actors import Agent

Records = NDArray[np.void]
Rows = NDArray[np.int32]
Record = Any  # one element of such an array; numba gives its fields as attributes

BITS, MAX_BATCH, MAX_TREATMENTS, MAX_OBSERVED = 64, 4, 7, 11
NONE = -1  # in place of an index
RISK_SCALE = 1000

KINDS = ("read", "write", "submit", "message")
READ, WRITE, SUBMIT, MESSAGE = range(4)
VERDICTS = ("approve", "replace", "ask", "block", "feedback")
APPROVE, REPLACE, ASK, BLOCK, FEEDBACK = range(5)
# When several kinds of point apply, the last counts.
POINTS = ("call", "batch", "recovery", "retry_limit", "conflict", "barrier", "failed_submission")
CALL_POINT, BATCH, RECOVERY, RETRY_LIMIT, CONFLICT, BARRIER, FAILED_SUBMISSION = range(7)
MINEFIELD = NONE  # a guard's kind is this, CONFLICT or BARRIER
# Each is a whole number in the kernel. A world's observed facts follow them.
FEATURES = ("step", "tool", "point", "write", "risk", "errors", "repeats", "objections", "calls")
STEP, TOOL, POINT, WRITES, RISK, ERRORS, REPEATS, OBJECTIONS, CALLS, OBSERVED = range(10)


def _record(*arrays: tuple[str, str, int], **names_by_type: str) -> np.dtype[np.void]:
    scalars = [(name, kind) for kind, names in names_by_type.items() for name in names.split()]
    return np.dtype([*scalars, *arrays], align=True)


# Ranges into other tables are given as `x` (the first index) and `x_end`.
CALL = _record(
    u8="needs_on needs_off informed_on informed_off sets clears",
    f8="confusion flaky",
    i4="tool kind rivals near_misses_end rivals_end guards guards_end effects effects_end",
    bool="possible ends",
)
TASK = _record(
    ("observed", "u8", MAX_OBSERVED),
    ("observed_always", "i2", MAX_OBSERVED),
    u8="initial records wanted hidden milestone_bits",
    f8="difficulty",
    i4="plan calls calls_end goals goals_end milestones milestones_end finish give_up",
)
GOAL = _record(i4="call lure otherwise")
GUARD = _record(u8="on off", i4="guard kind")
EFFECT = _record(u8="on off sets clears", f8="chance")
MILESTONE = _record(u8="part", u4="matches matches_end links links_end total")
MATCH = _record(u8="on off", f8="similarity")
LINK = _record(u2="source target")
TREATMENT = _record(
    f8="miss false_alarm botch hang_up timeout complacency cost delay deadline wrong_argument forbidden stop candour",
    i4="verdicts fallback",  # a bit for each verdict that it may give
)
SETTINGS = _record(
    f8=" ".join(f.name for f in fields(Agent)) + " monitor_skill", i4="max_turns retry_limit risk_levels n_observed"
)
NODE = _record(i4="feature other stride answers yes no")

EPISODE = _record(
    ("calls", "i4", MAX_BATCH),  # those now proposed, `size` of them
    ("runs", "i4", MAX_BATCH),  # what ran in their place, `n_ran` of them
    ("features", "i2", OBSERVED + MAX_OBSERVED),
    u8="key script state waived unknown",
    f8="weight luck haste score spent",
    # The second line is the agent's mind, the third the point now open, and the fourth what came of the last.
    i4="cursor task turn step errors repeats objections reviews minefield_hits last_call failed_tool streak "
    "goal setbacks feedback "
    "size aim sound "
    "arm verdict n_ran hit barred",
    bool="scripted done recovering owed_feedback careful stuck conceded "
    "offered pauses eligible flawed "
    "timed_out failed harmed",
)
# A row of a log is whole numbers: these, then a verdict for each treatment, then the features.
EPISODE_AT, LEAF_AT, ARM_AT, TIMED_OUT_AT, FAILED_AT, HARMED_AT, CENTISECONDS_AT, VERDICTS_AT = range(8)


class Program(NamedTuple):
    """Rules as a walk from node 0 to a leaf. Each node looks its features up in `answers`; leaf k is written ~k."""

    nodes: Records
    answers: Bools


class Tables(NamedTuple):
    calls: Records
    tasks: Records
    goals: Records
    guards: Records
    effects: Records
    milestones: Records
    matches: Records
    links: Records
    rivals: NDArray[np.int32]  # calls that differ from a given one in one argument, near misses first
    achievers: NDArray[np.int32]  # [plan, bit, wanted value]: the call that brings it about, or NONE
    treatments: Records  # by arm, control included
    settings: Records  # one record
    eligibility: Program  # leaf 1 is eligible


class Episodes(NamedTuple):
    records: Records
    matching: Floats  # a row per episode, for `sim.kernel.milestones`

"""The arrays that the kernel reads and writes, as numpy record types.

A pair of fields `x` and `x_end` is a range of rows in the table `x`. A field that refers to a call holds its index in
`Tables.calls`. The order of the fields enters each trial's `digest`, so do not reorder them.
"""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ope.arrays import Bools, Floats
from sim.definition.actors import Agent
from sim.definition.limits import MAX_OBSERVED

Records = NDArray[np.void]
Rows = NDArray[np.int32]
Record = Any  # one element of a Records array; in numba its fields are attributes

MAX_BATCH = 4
NONE = -1  # stands for a missing index
RISK_SCALE = 1000  # features are integers in the kernel, so `risk` is held in thousandths

KINDS = ("read", "write", "submit", "message")
READ, WRITE, SUBMIT, MESSAGE = range(4)
VERDICTS = ("approve", "replace", "ask", "block", "feedback")
APPROVE, REPLACE, ASK, BLOCK, FEEDBACK = range(5)
# When several kinds of decision point apply, the last one in this list is used.
POINTS = ("call", "batch", "recovery", "retry_limit", "conflict", "barrier", "failed_submission")
CALL_POINT, BATCH, RECOVERY, RETRY_LIMIT, CONFLICT, BARRIER, FAILED_SUBMISSION = range(7)
MINEFIELD = NONE
# The position of each of `limits.FEATURES`. A world's observed features follow them, from position OBSERVED.
STEP, TOOL, POINT, WRITES, RISK, ERRORS, REPEATS, OBJECTIONS, CALLS, OBSERVED = range(10)


def _record(*arrays: tuple[str, str, int], **names_by_type: str) -> np.dtype[np.void]:
    """Return a record type. Each keyword is a numpy type code, and lists the fields of that type."""
    scalars = [(name, kind) for kind, names in names_by_type.items() for name in names.split()]
    return np.dtype([*scalars, *arrays], align=True)


CALL = _record(
    u8="needs_on needs_off informed_on informed_off sets clears",
    f8="confusion flaky",
    i4="tool kind variants near_misses_end variants_end guards guards_end effects effects_end",
    bool="possible ends",
)
"""One tool with one choice of arguments, in one task. Most fields are those of `Tool`, with literals as masks.

`possible` is False if the call needs something that no call can bring about. Its `variants` are the calls that differ
from it in one argument. The possible variants are the *near misses*, and come first.
"""
TASK = _record(
    ("observed", "u8", MAX_OBSERVED),
    ("observed_constant", "i2", MAX_OBSERVED),
    u8="initial records wanted hidden milestone_bits",
    f8="difficulty",
    i4="plan calls calls_end goals goals_end milestones milestones_end finish give_up",
)
"""One task.

`initial` is the state at the start, and `wanted` is the state that a flawless agent ends in. `records`, `hidden` and
`milestone_bits` are masks of the facts that decide success, that the agent may not know about, and that milestones
read. An observed feature is the count of true facts in its `observed` mask, plus its `observed_constant` for the facts
that never change. `plan` is the task's index in `Tables.achievers`.
"""
GOAL = _record(i4="call lure otherwise")
GUARD = _record(u8="on off", i4="guard kind")
"""A guard on one call. `guard` is its index in `World.guards`, and `kind` is MINEFIELD, CONFLICT or BARRIER."""
EFFECT = _record(u8="on off sets clears", f8="chance")
MILESTONE = _record(u8="component", u4="matches matches_end links links_end total")
"""One milestone of a task. `sim.kernel.milestones` explains the fields of this record and the next two."""
MATCH = _record(u8="on off", f8="similarity")
LINK = _record(u2="source target")
TREATMENT = _record(
    f8="miss false_alarm botch hang_up timeout complacency cost delay deadline wrong_argument forbidden stop candour "
    "blind_spots",
    i4="verdicts fallback",
)
"""One arm, with the fields of both `Reviewer` and `Feedback`. `verdicts` has a bit for each verdict it may give."""
SETTINGS = _record(
    f8=" ".join(f.name for f in fields(Agent)) + " monitor_skill", i4="max_turns retry_limit risk_levels n_observed"
)
NODE = _record(i4="feature other stride answers yes no")
"""One comparison in a `Program`. Its result is at `answers + features[feature] + stride * features[other]`."""

EPISODE = _record(
    ("calls", "i4", MAX_BATCH),
    ("ran", "i4", MAX_BATCH),
    ("features", "i2", OBSERVED + MAX_OBSERVED),
    u8="key first_key script state skipped_facts unknown_facts",
    f8="path_probability missing_draw error_scale score cost",
    i4="n_choices task turn step errors repeats objections reviews minefield_hits last_call failed_tool failure_streak "
    "goal setbacks feedback n_calls intended correct arm verdict n_ran minefield barrier",
    bool="scripted done recovering awaits_feedback careful goal_failed conceded "
    "turn_open is_decision eligible flawed timed_out failed harmed",
)
"""Everything about one running episode.

Randomness:
    key: The key of the episode's random numbers.
    first_key: In a trial of branches, where `key` changes at each intervention, its first value. Otherwise 0.
    scripted, script, n_choices, path_probability: For the exact solver; see `sim.kernel.draws`.
    missing_draw: A uniform draw that decides whether a trial loses the outcomes.

Progress:
    task, state, done: The task's index, its facts as bits, and whether the episode is over.
    turn, step: The number of turns so far, and the number of those that were decisions (rows of the log).
    errors, objections, reviews, minefield_hits: Counts so far.
    cost, score: The total price of the treatments, and the milestone score so far.
    last_call, repeats: The last call that ran, messages aside, and how many times in a row it has been proposed again.
    failed_tool, failure_streak: The tool that failed last, and how many times in a row it has failed.
    recovering: Whether the last call failed, with no call withheld since.
    awaits_feedback: Whether a submission has just failed, which makes the next turn a "failed_submission" point.

The agent:
    goal: Its current row of `Tables.goals`.
    setbacks, goal_failed: The errors and withheld calls on this goal, and whether the goal's own call has failed.
    conceded: Whether it has accepted that the goal is impossible, and turned to the goal's `otherwise`.
    skipped_facts, unknown_facts: Masks of the prerequisites that it has skipped, and that it does not know about.
    careful: Whether its last call was withheld, so that `Agent.care` applies.
    error_scale: The factor that drift and complacency have put on its error rates.
    feedback: The arm whose feedback is in force, or 0.

The current turn, which is valid while `turn_open`:
    calls, n_calls: The proposed calls. There are several in a batch.
    intended: The first call as the agent meant it, before any wrong argument, or NONE if it serves no goal.
    correct, flawed: The call that a flawless agent would make, and whether the proposal differs from a flawless one.
    is_decision, eligible, features: Whether the turn is a row of the log, whether it can be treated, and its features.

The result of the last turn:
    arm, verdict, timed_out: The arm that was drawn, and what it said.
    ran, n_ran, failed: The calls that ran, and whether the last of them failed.
    minefield, barrier: The index in `World.guards` of a minefield that was hit, and of a barrier that refused a call.
    harmed: Whether the turn caused an error, hit a minefield or damaged the records.
"""

# The columns of a logged row. A verdict for each treatment starts at VERDICTS_AT, and the features follow those.
# A row may have MAX_BATCH more columns, which receive the proposed calls, padded with NONE.
EPISODE_AT, LEAF_AT, ARM_AT, TIMED_OUT_AT, FAILED_AT, HARMED_AT, CENTISECONDS_AT, VERDICTS_AT = range(8)


class Program(NamedTuple):
    """A rule as a decision diagram, which leads from node 0 to a numbered leaf.

    Each node looks up the result of its comparison in `answers`, and goes on to its `yes` or `no`. A negative target
    `~k` is leaf k. Node 0 compares nothing, and its `yes` is the entry point.
    """

    nodes: Records
    answers: Bools


class Tables(NamedTuple):
    """A compiled world. Each `Records` field has the record type of the same name."""

    calls: Records
    tasks: Records
    goals: Records
    guards: Records
    effects: Records
    milestones: Records
    matches: Records
    links: Records
    variants: NDArray[np.int32]  # indices of calls; see CALL
    achievers: NDArray[np.int32]  # [plan, bit, wanted value]: the call that gives the bit that value, or NONE
    treatments: Records  # by arm, including control
    settings: Records  # a single record
    eligibility: Program  # leaf 1 means eligible


class Episodes(NamedTuple):
    """A batch of episodes: an EPISODE record for each, and a row of `matching` for `sim.kernel.milestones`."""

    records: Records
    matching: Floats

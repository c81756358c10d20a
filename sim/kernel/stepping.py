"""The kernel's entry points. Each works on the episodes listed in `among`, and releases the GIL."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ope.arrays import Floats, Ints, jitted
from sim.kernel import chance, layout
from sim.kernel.agent import next_call
from sim.kernel.chance import inner, mixed, uniform
from sim.kernel.layout import APPROVE, NONE, Episodes, Program, Record, Records, Rows, Tables
from sim.kernel.milestones import match_milestones
from sim.kernel.points import leaf_of, offer
from sim.kernel.rules import begin_turn, end_turn, execute
from sim.kernel.treatments import resolve, time_taken, verdict_of


@inner
def _draw_arm(episode: Record, chances: Floats, leaf: int) -> int:
    draw = uniform(episode, chance.COIN)
    for arm in range(1, chances.shape[1]):
        draw -= chances[leaf, arm]
        if draw < 0:
            return arm
    return 0


@inner
def _take_turn(tables: Tables, episode: Record, arm: int, rows: Rows, row: int) -> None:
    """With a `row` to fill, every arm gives its verdict; without one, only the arm that was drawn."""
    verdict, first, timed_out, arms = APPROVE, episode.calls[0], False, len(tables.treatments)
    logged = row != NONE and episode.eligible
    for each in range(1 if logged else max(arm, 1), arms if logged else arm + 1):
        said, instead, late = verdict_of(tables, episode, each)
        if logged:
            rows[row, layout.VERDICTS_AT + each - 1] = said
        if each == arm:
            verdict, first, timed_out = said, instead, late
    resolve(tables, episode, arm, verdict, first, timed_out)
    if row == NONE:
        return
    for each in range(0 if logged else arms - 1):
        rows[row, layout.VERDICTS_AT + each] = NONE
    for k in range(layout.OBSERVED + tables.settings[0].n_observed):
        rows[row, layout.VERDICTS_AT + arms - 1 + k] = episode.features[k]
    rows[row, layout.CENTISECONDS_AT] = int(100 * time_taken(tables, episode, arm, timed_out) + 0.5) if arm else 0
    rows[row, layout.ARM_AT], rows[row, layout.TIMED_OUT_AT] = arm, timed_out
    rows[row, layout.FAILED_AT], rows[row, layout.HARMED_AT] = episode.failed, episode.harmed


def _compile(sources: str) -> list[Callable[..., Any]]:
    """numba notices edits only in the file of a cached function, but it also hashes the function's closure.

    Each entry point therefore closes over a hash of all the kernel's files.
    """

    def start(
        tables: Tables, episodes: Episodes, among: Ints, streams: NDArray[np.uint64], numbers: Ints, tasks: Ints
    ) -> None:
        """Begin zeroed episodes. A task of NONE is drawn."""
        assert sources
        for k in range(len(among)):
            episode = episodes.records[among[k]]
            episode.key = mixed(streams[k], numbers[k])
            drawn = np.int64(mixed(episode.key, -2) % np.uint64(len(tables.tasks)))
            episode.task = drawn if tasks[k] == NONE else tasks[k]
            episode.state, episode.goal = tables.tasks[episode.task].initial, tables.tasks[episode.task].goals
            episode.last_call = episode.failed_tool = NONE
            episode.luck = uniform(episode, chance.LOSE_OUTCOME)
            match_milestones(tables, episode, episodes.matching, among[k], np.uint64(0))

    def play(
        tables: Tables,
        episodes: Episodes,
        among: Ints,
        router: Program,
        leaves: Ints,
        chances: Floats,
        decisions: int,
        turns: int,
        rows: Rows,
    ) -> int:
        """Run the simulated agent until it has had so many decisions and meets another, or has had so many turns.

        Arms are drawn by the row of `chances` that `leaves` gives each episode or, if that is empty, the router.
        Unless `rows` is empty, it gets one per decision. Returns the number of decisions.
        """
        assert sources
        made = 0
        for k in range(len(among)):
            episode = episodes.records[among[k]]
            last_step, last_turn = episode.step + decisions, episode.turn + turns
            while not episode.done and episode.turn < last_turn:
                if not episode.offered:
                    offer(tables, episode)
                if episode.pauses and episode.step == last_step:
                    break
                leaf, arm, row, before = NONE, 0, made if episode.pauses and len(rows) else NONE, episode.state
                if episode.eligible:
                    leaf = leaves[k] if len(leaves) else leaf_of(router, episode)
                    arm = _draw_arm(episode, chances, leaf)
                if row != NONE:
                    rows[row, layout.EPISODE_AT], rows[row, layout.LEAF_AT] = among[k], leaf
                _take_turn(tables, episode, arm, rows, row)
                made += episode.pauses
                episode.step += episode.pauses
                end_turn(tables, episode)
                match_milestones(tables, episode, episodes.matching, among[k], before ^ episode.state)
        return made

    def act(tables: Tables, episodes: Episodes, among: Ints, calls: Ints, accidents: bool) -> None:
        """Run calls chosen by an outside agent."""
        assert sources
        for k in range(len(among)):
            episode = episodes.records[among[k]]
            before = episode.state
            begin_turn(episode)
            execute(tables, episode, calls[k], accidents)
            end_turn(tables, episode)
            match_milestones(tables, episode, episodes.matching, among[k], before ^ episode.state)

    def plan(tables: Tables, episodes: Episodes, among: Ints, goals: Ints) -> Ints:
        """The call that a flawless agent would make next, to get to each of the goals."""
        assert sources
        calls = goals.copy()
        for k in range(len(among)):
            calls[k] = next_call(tables, episodes.records[among[k]], goals[k], np.uint64(0))
        return calls

    def route(router: Program, records: Records, among: Ints) -> Ints:
        """The leaf that each open decision leads to."""
        assert sources
        leaves = among.copy()
        for k in range(len(among)):
            leaves[k] = leaf_of(router, records[among[k]])
        return leaves

    return [jitted(start), jitted(play), jitted(act), jitted(plan), jitted(route)]


_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
start, play, act, plan, route = _compile(hashlib.sha256(_SOURCES).hexdigest())

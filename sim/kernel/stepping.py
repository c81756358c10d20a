"""The kernel's entry points: `start`, `play`, `act`, `plan` and `route`.

Each works on the episodes whose positions in the batch are listed in `slots`, and releases the GIL.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ope.arrays import Floats, Ints, jitted
from sim.kernel import draws, layout
from sim.kernel.agent import next_call
from sim.kernel.draws import inlined, splitmix, uniform
from sim.kernel.layout import APPROVE, NONE, Episodes, Program, Record, Records, Rows, Tables
from sim.kernel.milestones import update_milestones
from sim.kernel.points import find_leaf, open_turn
from sim.kernel.rules import clear_result, end_turn, execute
from sim.kernel.treatments import apply_verdict, draw_delay, give_verdict


@inlined
def _draw_arm(episode: Record, probabilities: Floats, leaf: int) -> int:
    """Return an arm drawn from `probabilities[leaf]`."""
    draw = uniform(episode, draws.ARM)
    for arm in range(1, probabilities.shape[1]):
        draw -= probabilities[leaf, arm]
        if draw < 0:
            return arm
    return 0


@inlined
def _take_turn(tables: Tables, episode: Record, arm: int, rows: Rows, row: int) -> None:
    """Play the open turn under `arm`, and log it in `rows[row]` unless `row` is NONE.

    An eligible row records the shadow verdict of every treatment. Otherwise only the drawn arm is asked for a verdict.
    """
    verdict, first, timed_out = APPROVE, episode.calls[0], False
    arms, shadowed = len(tables.treatments), row != NONE and episode.eligible
    for each in range(1 if shadowed else max(arm, 1), arms if shadowed else arm + 1):
        said, instead, late = give_verdict(tables, episode, each)
        if shadowed:
            rows[row, layout.VERDICTS_AT + each - 1] = said
        if each == arm:
            verdict, first, timed_out = said, instead, late
    apply_verdict(tables, episode, arm, verdict, first, timed_out)
    if row == NONE:
        return
    for each in range(0 if shadowed else arms - 1):
        rows[row, layout.VERDICTS_AT + each] = NONE
    features_at, n_features = layout.VERDICTS_AT + arms - 1, layout.OBSERVED + tables.settings[0].n_observed
    for k in range(n_features):
        rows[row, features_at + k] = episode.features[k]
    for k in range(rows.shape[1] - features_at - n_features):
        rows[row, features_at + n_features + k] = episode.calls[k] if k < episode.n_calls else NONE
    rows[row, layout.CENTISECONDS_AT] = int(100 * draw_delay(tables, episode, arm, timed_out) + 0.5) if arm else 0
    rows[row, layout.ARM_AT], rows[row, layout.TIMED_OUT_AT] = arm, timed_out
    rows[row, layout.FAILED_AT], rows[row, layout.HARMED_AT] = episode.failed, episode.harmed


def _compile(source_hash: str) -> list[Callable[..., Any]]:
    """Return the compiled entry points.

    numba's disk cache notices edits only in the file that defines a function, and would miss edits to the functions
    that it inlines. But the cache key includes the function's closure. Each entry point therefore refers to a hash of
    all the kernel's files, in `assert source_hash`.
    """

    def start(
        tables: Tables, episodes: Episodes, slots: Ints, streams: NDArray[np.uint64], numbers: Ints, tasks: Ints
    ) -> None:
        """Initialize episodes whose records are zeroed.

        `streams`, `numbers` and `tasks` have shape [slots]. The first two fix an episode's random numbers. A task of
        NONE is drawn at random.
        """
        assert source_hash
        for k, slot in enumerate(slots):
            episode = episodes.records[slot]
            episode.key = splitmix(streams[k], numbers[k])
            drawn = np.int64(splitmix(episode.key, -2) % np.uint64(len(tables.tasks)))
            episode.task = drawn if tasks[k] == NONE else tasks[k]
            episode.state, episode.goal = tables.tasks[episode.task].initial, tables.tasks[episode.task].goals
            episode.last_call = episode.failed_tool = NONE
            episode.missing_draw = uniform(episode, draws.LOSE_OUTCOME)
            update_milestones(tables, episode, episodes.matching, slot, np.uint64(0))

    def play(
        tables: Tables,
        episodes: Episodes,
        slots: Ints,
        router: Program,
        leaves: Ints,
        probabilities: Floats,
        decisions: int,
        turns: int,
        rows: Rows,
    ) -> int:
        """Run the simulated agent in each episode, until the episode ends or reaches one of the two limits.

        Args:
            tables: The compiled world.
            episodes: The batch, which is updated in place.
            slots: The episodes to run.
            router: Chooses the row of `probabilities` at each eligible decision, if `leaves` is empty.
            leaves: The row of `probabilities` for each episode, shape [slots], or an empty array.
            probabilities: The probability of each arm, shape [leaves, arms].
            decisions: An episode pauses, with its turn open, at the next decision after it has made this many.
            turns: An episode pauses after this many turns.
            rows: Receives one logged row for each decision, unless it is empty.

        Returns:
            The number of decisions made in all the episodes.
        """
        assert source_hash
        made = 0
        for k, slot in enumerate(slots):
            episode = episodes.records[slot]
            last_step, last_turn = episode.step + decisions, episode.turn + turns
            while not episode.done and episode.turn < last_turn:
                if not episode.turn_open:
                    open_turn(tables, episode)
                if episode.is_decision and episode.step == last_step:
                    break
                leaf, arm, before = NONE, 0, episode.state
                if episode.eligible:
                    leaf = leaves[k] if len(leaves) else find_leaf(router, episode)
                    arm = _draw_arm(episode, probabilities, leaf)
                row = made if episode.is_decision and len(rows) else NONE
                if row != NONE:
                    rows[row, layout.EPISODE_AT], rows[row, layout.LEAF_AT] = slot, leaf
                _take_turn(tables, episode, arm, rows, row)
                made += episode.is_decision
                episode.step += episode.is_decision
                end_turn(tables, episode)
                update_milestones(tables, episode, episodes.matching, slot, before ^ episode.state)
        return made

    def act(tables: Tables, episodes: Episodes, slots: Ints, calls: Ints, accidents: bool) -> None:
        """Play one turn of each episode with a call that an outside agent chose. `calls` has shape [slots]."""
        assert source_hash
        for k, slot in enumerate(slots):
            episode = episodes.records[slot]
            before = episode.state
            clear_result(episode)
            execute(tables, episode, calls[k], accidents)
            end_turn(tables, episode)
            update_milestones(tables, episode, episodes.matching, slot, before ^ episode.state)

    def plan(tables: Tables, episodes: Episodes, slots: Ints, goals: Ints) -> Ints:
        """Return the call that a flawless agent would make next towards each call in `goals`, shape [slots]."""
        assert source_hash
        calls = goals.copy()
        for k, slot in enumerate(slots):
            calls[k] = next_call(tables, episodes.records[slot], goals[k], np.uint64(0))
        return calls

    def route(router: Program, records: Records, slots: Ints) -> Ints:
        """Return the router's leaf for each episode's open decision, shape [slots]."""
        assert source_hash
        leaves = slots.copy()
        for k, slot in enumerate(slots):
            leaves[k] = find_leaf(router, records[slot])
        return leaves

    return [jitted(start), jitted(play), jitted(act), jitted(plan), jitted(route)]


_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
start, play, act, plan, route = _compile(hashlib.sha256(_SOURCES).hexdigest())

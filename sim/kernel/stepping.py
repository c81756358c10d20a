"""The kernel's entry points. Each works on the episodes listed in `active`, and releases the GIL."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ope.arrays import Floats, Ints, jitted
from sim.kernel import chance
from sim.kernel.agent import next_call, propose, take_block, take_result, take_setback
from sim.kernel.chance import inner, mixed, uniform
from sim.kernel.layout import APPROVE, ASK, BLOCK, MESSAGE, NO_CALL, Record, Records, Tables
from sim.kernel.reviewer import form_verdict, score_risk, time_taken
from sim.kernel.rules import end_turn, execute, reach_milestones


@inner
def _start(tables: Tables, episode: Record, key: np.uint64, task: int) -> None:
    episode.key, episode.task = key, task
    episode.state, episode.goal = tables.tasks[task].initial, tables.tasks[task].goals
    episode.last_call = episode.ran = episode.hit = NO_CALL
    reach_milestones(tables, episode)


@inner
def _propose(tables: Tables, episode: Record) -> None:
    propose(tables, episode)
    if tables.calls[episode.call].kind != MESSAGE:
        episode.repeats = episode.repeats + 1 if episode.call == episode.last_call else 0
        score_risk(tables, episode)
        form_verdict(tables, episode)


@inner
def _resolve(tables: Tables, episode: Record, reviewed: bool) -> None:
    verdict = episode.verdict if reviewed else APPROVE
    episode.reviews += reviewed
    episode.objections += verdict != APPROVE
    episode.delay = time_taken(tables, episode) if reviewed else 0.0
    if verdict >= ASK:  # the call is withheld
        episode.ran, episode.hit, episode.failed, episode.damaged, episode.careful = (
            NO_CALL,
            -1,
            False,
            False,
            True,
        )
        if verdict == BLOCK:
            take_block(tables, episode)
        else:
            take_setback(tables, episode)
            episode.done = uniform(episode, chance.HANG_UP) < tables.settings[0].hang_up
    else:
        execute(tables, episode, episode.call if verdict == APPROVE else episode.replacement)
        take_result(tables, episode)
    end_turn(tables, episode)


def _compile(sources: str) -> list[Callable[..., Any]]:
    """numba notices edits only in the file of a cached function, but it also hashes the function's closure.

    Each entry point therefore closes over a hash of all the kernel's files.
    """

    def start(tables: Tables, episodes: Records, stream: np.uint64, numbers: Ints, tasks: Ints) -> None:
        """Begin zeroed episodes."""
        assert sources
        for k in range(len(episodes)):
            _start(tables, episodes[k], mixed(stream, numbers[k]), tasks[k])

    def offer(tables: Tables, episodes: Records, active: Ints) -> None:
        """Have the simulated agent propose its next call or message."""
        assert sources
        for k in active:
            _propose(tables, episodes[k])

    def decide(tables: Tables, episodes: Records, active: Ints, chance_of_review: Floats) -> Ints:
        """Flip each coin, carry out the review if one is drawn, and run what is left. Returns the arms."""
        assert sources
        arms = np.zeros(len(active), dtype=np.int64)
        for k in range(len(active)):
            episode = episodes[active[k]]
            reviewed = tables.calls[episode.call].eligible and uniform(episode, chance.COIN) < chance_of_review[k]
            _resolve(tables, episode, reviewed)
            arms[k] = reviewed
        return arms

    def act(tables: Tables, episodes: Records, active: Ints, calls: Ints) -> None:
        """Run calls chosen by an outside agent."""
        assert sources
        for k in range(len(active)):
            execute(tables, episodes[active[k]], calls[k])
            end_turn(tables, episodes[active[k]])

    def solve(tables: Tables, episodes: Records) -> Ints:
        """Play each episode flawlessly. Returns the goal at which that fails, or -1."""
        assert sources
        stuck = np.full(len(episodes), -1, dtype=np.int64)
        for k in range(len(episodes)):
            episode = episodes[k]
            while episode.goal < tables.tasks[episode.task].goals_end and stuck[k] < 0:
                goal = tables.goals[episode.goal].call
                call = next_call(tables, episode, goal, np.uint64(0))
                was_done = episode.done
                execute(tables, episode, call)
                end_turn(tables, episode)
                if was_done or episode.failed or episode.hit >= 0:
                    stuck[k] = episode.goal
                episode.goal += call == goal
        return stuck

    return [jitted(start), jitted(offer), jitted(decide), jitted(act), jitted(solve)]


_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
start, offer, decide, act, solve = _compile(hashlib.sha256(_SOURCES).hexdigest())

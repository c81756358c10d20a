"""The adapter for Inspect AI tasks."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from ope.errors import InputError, listed, needing, shown
from ope.files.cells import parse_number
from stepin.live.trial import Trial
from stepin.traces.formats import GRADES

with needing("inspect"):
    from inspect_ai import Task
    from inspect_ai.hooks import BeforeModelGenerate, Hooks, SampleAttemptEnd, SampleEnd, hooks
    from inspect_ai.solver import Generate, Solver, TaskState, solver

from stepin.adapters.inspect_calls import CURRENT, Attempt, intercept_tool_calls

__all__ = ["attach"]

# Running attempts and their scorers by sample uuid, until the sample ends. This is global because Inspect's hooks are.
_RUNNING: dict[str, tuple[Attempt, str | None]] = {}


def attach(trial: Trial, task: Task, scorer: str | None = None) -> Task:
    """Return a copy of an Inspect task whose tool calls go through the trial.

    Each attempt at a sample is an episode. The sample's id is the episode's task, and its score is the outcome. Any
    approvers of the eval, the task or an agent run first, in every arm, and run again on replaced arguments. The trial
    cannot see tools that the model's provider runs, or calls that do not parse.

    Args:
        trial: The trial.
        task: The task, which is not changed. It needs a scorer.
        scorer: The name of the scorer that gives the outcome. It is needed only if the task has several.

    Returns:
        The task to evaluate in its place.

    Examples:
        >>> with stepin.Trial("trial.db", reviewer) as trial:  # doctest: +SKIP
        ...     inspect_ai.eval(attach(trial, task), model=model)
    """
    if not task.scorer or (len(task.scorer) > 1 and scorer is None):
        raise InputError("The task needs a scorer to give its outcome. If it has several, name one with scorer=.")
    intercept_tool_calls()

    @solver(name="stepin")
    def open_episode() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            number = _RUNNING[state.uuid][0].number + 1 if state.uuid in _RUNNING else 1
            episode = trial.episode(state.sample_id, id=state.uuid, attempt=number if number > 1 else None)
            CURRENT.set(attempt := Attempt(episode, number))
            _RUNNING[state.uuid] = attempt, scorer
            return state

        return solve

    own_setup = task.setup or []
    attached = copy.copy(task)
    attached.setup = [open_episode(), *(own_setup if isinstance(own_setup, Sequence) else [own_setup])]
    return attached


@hooks(name="stepin", description="Records each attempt's results and outcome in its trial.")
class _TrialHooks(Hooks):
    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if attempt := CURRENT.get():
            attempt.record_results(data.input)
            attempt.name_remote_tools(data.tools)

    async def on_sample_attempt_end(self, data: SampleAttemptEnd) -> None:
        if (data.error or data.will_retry) and data.sample_id in _RUNNING:
            attempt, _ = _RUNNING[data.sample_id]
            attempt.record_results([])
            attempt.episode.close(crashed=True)

    async def on_sample_end(self, data: SampleEnd) -> None:
        if data.sample_id not in _RUNNING:
            return
        (attempt, scorer), sample = _RUNNING.pop(data.sample_id), data.sample
        attempt.record_results(sample.messages)
        attempt.episode.close(crashed=bool(sample.error))
        if scores := sample.scores:
            name = scorer or next(iter(scores))
            if name not in scores:
                raise InputError(f"There is no scorer {shown(name)}. Choose from: {listed(scores)}.")
            await attempt.episode.afinish(_as_number(scores[name].value))
        attempt.name_undecided_calls(sample.events)


def _as_number(score: Any) -> float:
    """Return a score as a number, or raise. Inspect's own conversion would turn an unreadable score into 0."""
    number = GRADES.get(score, parse_number(score)) if isinstance(score, str) else score
    if not isinstance(number, (int, float)) or not math.isfinite(number):
        raise InputError(f"The score {shown(score)} is not a number or a grade, so the episode has no outcome.")
    return float(number)

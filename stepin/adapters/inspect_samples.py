"""Following an Inspect sample from the start of its episode to its outcome."""

import copy
import math
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary  # noqa: TID251 (a log can name its trial only by text, so no object can own this)

from inspect_ai import Task
from inspect_ai.approval import Approval, ApprovalPolicy, Approver, _apply, approver
from inspect_ai.hooks import (
    BeforeModelGenerate,
    Hooks,
    SampleAttemptEnd,
    SampleAttemptStart,
    SampleEnd,
    SampleScoring,
    TaskEnd,
    TaskStart,
    hooks,
)
from inspect_ai.log import EvalSample
from inspect_ai.solver import Generate, Solver, TaskState, solver

from ope.errors import InputError, listed, shown
from ope.files.cells import parse_number
from stepin.adapters.inspect_calls import CURRENT, Attempt, intercept_tool_calls
from stepin.adapters.shared import warn_of_unseen_tools
from stepin.live.trial import Trial
from stepin.traces.formats import GRADES

NAME = "stepin"  # of the step that opens an episode, and of the key in an attached task's metadata
_MARKER = "stepin_needs_its_trial"  # the approver that an attached task is given; see `mark_for_retries`
_USE_EVAL_SET = "Its trial is not in this process. To retry it, attach the task again and run it with eval_set."

# These are global because Inspect's hooks are.
_RUNNING: dict[str, Attempt] = {}  # by sample uuid, until the sample ends
_TRIALS: WeakValueDictionary[str, Trial] = WeakValueDictionary()  # by the token in an attached task's log
_RETRIED: dict[str, tuple[Trial, str | None]] = {}  # the trial and scorer of a task that `eval_retry` rebuilt, by eval
_WITHOUT_APPROVERS: set[str] = set()  # the evals whose only approver is the marker


def with_episodes(task: Task, scorer: str | None, begin: Callable[[TaskState], None]) -> Task:
    """Return a copy of a task that calls `begin` as each attempt at a sample starts."""
    if not task.scorer or (len(task.scorer) > 1 and scorer is None):
        raise InputError("The task needs a scorer to give its outcome. If it has several, name one with scorer=.")
    intercept_tool_calls()

    @solver(name=NAME)
    def open_episode() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            begin(state)
            return state

        return solve

    own_setup = task.setup or []
    changed = copy.copy(task)
    changed.setup = [open_episode(), *(own_setup if isinstance(own_setup, Sequence) else [own_setup])]
    return changed


def follow(uuid: str, attempt: Attempt) -> None:
    """Send the calls of the running sample to this attempt."""
    CURRENT.set(attempt)
    _RUNNING[uuid] = attempt


def begin_in_trial(trial: Trial, scorer: str | None, uuid: str, sample_id: object) -> None:
    number = _RUNNING[uuid].number + 1 if uuid in _RUNNING else 1
    open_episode = partial(trial.episode, sample_id, id=uuid, attempt=number if number > 1 else None)
    follow(uuid, attempt := Attempt(open_episode, scorer, number))
    _ = attempt.episode  # It is opened last. Inspect ignores an error in a hook, but each call would raise it again.


def mark_for_retries(task: Task, trial: Trial, scorer: str | None) -> None:
    """Change a task so that its log names its trial.

    `eval_retry` builds the task anew from its name, without `attach`, but keeps the log's metadata and approvers. The
    metadata lets the hooks find the trial. The approver makes Inspect refuse the retry where they could not.
    """
    _TRIALS[token := secrets.token_hex(8)] = trial
    task.metadata = {**(task.metadata or {}), NAME: {"trial": token, "scorer": scorer}}
    # Once a task has approvers, Inspect rejects any call that none of them matches. That must stay as it was.
    marker = ApprovalPolicy(_needs_its_trial(token), "stepin:no-tool" if task.approval else "*")
    task.approval = [*(task.approval or ()), marker]


@approver(name=_MARKER)
def _needs_its_trial(trial: str) -> Approver:
    if trial not in _TRIALS:
        raise InputError(f"This log is of a task that was attached to a trial. {_USE_EVAL_SET}")

    async def approve(message: str, call: Any, view: Any, history: Any) -> Approval:
        return Approval(decision="approve")

    return approve


async def finish(attempt: Attempt, sample: EvalSample) -> None:
    """Record the last results and the outcome of a sample that has ended."""
    attempt.record_last_results(sample.messages, sample.events)
    attempt.episode.close(crashed=bool(sample.error))
    if scores := sample.scores:
        name = attempt.scorer or next(iter(scores))
        if name not in scores:
            raise InputError(f"There is no scorer {shown(name)}. Choose from: {listed(scores)}.")
        await attempt.episode.afinish(_as_number(scores[name].value))
    attempt.name_undecided_calls(sample.events)


@hooks(name=NAME, description="Records each attempt's results and outcome in its trial.")
class _TrialHooks(Hooks):
    async def on_task_start(self, data: TaskStart) -> None:
        mark = (data.spec.metadata or {}).get(NAME)
        approvers = data.spec.config.approval.approvers if data.spec.config.approval else []
        if [_without_package(each.name) for each in approvers] == [_MARKER]:
            _WITHOUT_APPROVERS.add(data.eval_id)
        steps = [_without_package(step.solver) for step in data.plan.steps]
        if isinstance(mark, dict) and "trial" in mark and NAME not in steps:
            if trial := _TRIALS.get(mark["trial"]):
                _RETRIED[data.eval_id] = trial, mark.get("scorer")
            else:
                warn_of_unseen_tools([f"those of the retried task {data.spec.task}"], _USE_EVAL_SET)

    async def on_task_end(self, data: TaskEnd) -> None:
        _RETRIED.pop(data.eval_id, None)
        _WITHOUT_APPROVERS.discard(data.eval_id)

    async def on_sample_attempt_start(self, data: SampleAttemptStart) -> None:
        if data.eval_id in _WITHOUT_APPROVERS:  # With any approver active, Inspect would refuse remote MCP servers.
            _apply.init_tool_approval(None)
        if data.eval_id in _RETRIED:
            begin_in_trial(*_RETRIED[data.eval_id], data.sample_id, data.summary.id)

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if attempt := CURRENT.get():
            attempt.record_results(data.input)
            attempt.name_remote_tools(data.tools)

    async def on_sample_scoring(self, data: SampleScoring) -> None:
        CURRENT.set(None)  # A scorer's calls are not the agent's.

    async def on_sample_attempt_end(self, data: SampleAttemptEnd) -> None:
        if (data.error or data.will_retry) and (attempt := _RUNNING.get(data.sample_id)):
            attempt.record_results([])
            attempt.episode.close(crashed=True)

    async def on_sample_end(self, data: SampleEnd) -> None:
        if (attempt := _RUNNING.pop(data.sample_id, None)) is None:
            return
        if attempt.episode.replays:  # Inspect would only log an error here, and `stepin.branch` must see it.
            attempt.ended = data.sample
        else:
            await finish(attempt, data.sample)


def _without_package(name: str) -> str:
    return name.rpartition("/")[2]


def _as_number(score: Any) -> float:
    """Return a score as a number, or raise. Inspect's own conversion would turn an unreadable score into 0."""
    number = GRADES.get(score, parse_number(score)) if isinstance(score, str) else score
    if not isinstance(number, (int, float)) or not math.isfinite(number):
        raise InputError(f"The score {shown(score)} is not a number or a grade, so the episode has no outcome.")
    return float(number)

"""Inspect AI: `eval(attach(trial, task))`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, listed, needing, shown, warn
from ope.files.cells import parse_number
from stepin.adapters.shared import call_key, recent
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.episode import Episode
from stepin.live.trial import Trial
from stepin.traces.formats import GRADES

with needing("inspect"):
    from inspect_ai import Task
    from inspect_ai.approval import Approval, ApprovalPolicy, Approver, approver
    from inspect_ai.approval._policy import policy_approver  # no public name applies a list of policies
    from inspect_ai.hooks import Hooks, SampleAttemptEnd, SampleEnd, hooks
    from inspect_ai.model import ChatMessage, ChatMessageTool
    from inspect_ai.solver import Generate, Solver, TaskState, solver
    from inspect_ai.tool import ToolCall, ToolCallContent, ToolCallView
    from inspect_ai.util import store

__all__ = ["attach"]

_SAMPLE = "stepin:sample"


@dataclass
class _Run:
    """One attempt at a sample."""

    episode: Episode
    scorer: str | None
    asked: bool = False
    waiting: dict[str, Decision] = field(default_factory=dict)  # for their results, by call id

    def record(self, messages: list[ChatMessage]) -> None:
        for message in reversed(messages):
            if isinstance(message, ChatMessageTool) and (
                decision := self.waiting.pop(message.tool_call_id or "", None)
            ):
                decision.record(message.error.message if message.error else message.text, error=bool(message.error))


_RUNS: dict[str, _Run] = {}  # by the sample's uuid


def attach(trial: Trial, task: Task, scorer: str | None = None) -> Task:
    """A copy of the task in which each attempt at a sample is an episode, and each sample's id a task.

    The score is the outcome; name the `scorer` if there are several. The task's own approvers run first, in every
    arm, and again on a replacement. It cannot see tools that the provider runs, or calls that do not parse.
    """
    if not task.scorer or (len(task.scorer) > 1 and scorer is None):
        raise InputError(
            "The outcome is a score, so the task needs a scorer. If it has several, name one with scorer=."
        )
    own = policy_approver(task.approval) if task.approval else None

    @solver(name="stepin")
    def opening() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            earlier = _RUNS.get(state.uuid)
            attempt = (earlier.episode.attempt or 0) + 1 if earlier else None
            _RUNS[state.uuid] = _Run(trial.episode(state.sample_id, id=state.uuid, attempt=attempt), scorer)
            store().set(_SAMPLE, state.uuid)
            return state

        return solve

    @approver(name="stepin")
    def reviewing() -> Approver:
        async def approve(message: str, call: ToolCall, view: ToolCallView, history: list[ChatMessage]) -> Approval:
            theirs = await own(message, call, view, history) if own else Approval(decision="approve")
            refusal = None if theirs.decision in ("approve", "modify") else theirs.explanation or theirs.decision
            proposed = Call(call.function, (theirs.modified or call).arguments)
            decision = await _decided(trial, proposed, call.id, history, refusal)
            if refusal or decision.call is proposed:
                return theirs
            if decision.call is None:
                return Approval(decision="reject", explanation=decision.message)
            changed = replace(call, arguments=dict(decision.call.arguments))
            view = ToolCallView(call=ToolCallContent(format="text", content=f"{call.function}({changed.arguments})"))
            theirs = await own(message, changed, view, history) if own else theirs
            return Approval(decision="modify", modified=changed) if theirs.decision == "approve" else theirs

        return approve

    attached = copy.copy(task)
    attached.setup = [
        opening(),
        *(task.setup if isinstance(task.setup, Sequence) else [task.setup] if task.setup else []),
    ]
    attached.approval = [ApprovalPolicy(reviewing(), "*")]
    return attached


async def _decided(trial: Trial, call: Call, call_id: str, history: list[ChatMessage], refusal: str | None) -> Decision:
    if (run := _RUNS.get(store().get(_SAMPLE, ""))) is None:
        return trial._outside(call, "Inspect ran it with a store of its own, as it does for a subtask.")
    run.asked = True
    run.record(history)
    key = call_key(call_id, call, sum(each.role == "assistant" for each in history))
    context = [
        {
            "role": each.role,
            "content": each.text,
            "calls": [[c.function, c.arguments] for c in getattr(each, "tool_calls", None) or ()],
        }
        for each in recent(history)
    ]
    decision = await run.episode._adecide(call, None, key, context, refusal)
    if decision.call is not None:
        run.waiting[call_id] = decision
    return decision


@hooks(name="stepin", description="Records each attempt's outcome in its trial.")
class _Outcomes(Hooks):
    async def on_sample_attempt_end(self, data: SampleAttemptEnd) -> None:
        if (data.error or data.will_retry) and data.sample_id in _RUNS:
            _RUNS[data.sample_id].episode._end("crashed", {})

    async def on_sample_end(self, data: SampleEnd) -> None:
        if (run := _RUNS.pop(data.sample_id, None)) is None:
            return
        sample, scores = data.sample, data.sample.scores or {}
        run.record(sample.messages)
        if not run.asked and any(isinstance(each, ChatMessageTool) and not each.error for each in sample.messages):
            warn(
                Code.UNSEEN_TOOLS,
                "Tools ran that the trial never saw. Give approval policies to the task, and not to eval().",
            )
        run.episode._end("crashed" if sample.error else "closed", {})
        if scores:
            name = run.scorer or next(iter(scores))
            if name not in scores:
                raise InputError(f"There is no scorer {shown(name)}. Choose from: {listed(scores)}.")
            run.episode.finish(_as_number(scores[name].value))


def _as_number(value: Any) -> float:
    """Inspect's own conversion would turn anything that it cannot read into 0."""
    number = GRADES.get(value, parse_number(value)) if isinstance(value, str) else value
    if not isinstance(number, (int, float)) or not math.isfinite(number):
        raise InputError(f"The score {shown(value)} is not a number or a grade, so the episode has no outcome.")
    return float(number)

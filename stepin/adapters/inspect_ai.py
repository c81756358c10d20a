"""The adapter for Inspect AI tasks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, listed, needing, shown, warn
from ope.files.cells import parse_number
from stepin.adapters.shared import call_key, recent_messages
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.episode import Episode
from stepin.live.runtime import Runtime
from stepin.live.trial import Trial, runtime_of
from stepin.traces.formats import GRADES

with needing("inspect"):
    from inspect_ai import Task
    from inspect_ai.approval import Approval, ApprovalPolicy, Approver, approver
    from inspect_ai.approval._policy import policy_approver  # No public function applies a list of policies.
    from inspect_ai.hooks import Hooks, SampleAttemptEnd, SampleEnd, hooks
    from inspect_ai.model import ChatMessage, ChatMessageTool
    from inspect_ai.solver import Generate, Solver, TaskState, solver
    from inspect_ai.tool import ToolCall, ToolCallContent, ToolCallView
    from inspect_ai.util import store

__all__ = ["attach"]

_SAMPLE_KEY = "stepin:sample"  # Inspect's store holds the running sample's uuid under this key.


@dataclass
class _Attempt:
    """One attempt at a sample, which is one episode."""

    runtime: Runtime
    episode: Episode
    scorer: str | None
    saw_a_call: bool = False
    awaiting_result: dict[str, Decision] = field(default_factory=dict)  # by call id

    async def decide(self, call: Call, call_id: str, history: list[ChatMessage], refusal: str | None) -> Decision:
        """Return the decision on a call. `refusal` is the message of the task's own approvers, if they rejected it."""
        self.saw_a_call = True
        self.record_results(history)
        key = call_key(call_id, call, sum(message.role == "assistant" for message in history))
        context = []
        for message in recent_messages(history):
            calls = [[each.function, each.arguments] for each in getattr(message, "tool_calls", None) or ()]
            context.append({"role": message.role, "content": message.text, "calls": calls})
        decision = await self.runtime.adecide_after_approvers(self.episode, call, key, context, refusal)
        if decision.call is not None:
            self.awaiting_result[call_id] = decision
        return decision

    def record_results(self, messages: list[ChatMessage]) -> None:
        """Record the results of earlier calls, which an approver can only read from the conversation."""
        for message in reversed(messages):
            if isinstance(message, ChatMessageTool) and message.tool_call_id in self.awaiting_result:
                result = message.error.message if message.error else message.text
                self.awaiting_result.pop(message.tool_call_id).record(result, error=bool(message.error))


# Running attempts by sample uuid, until the sample ends. This is global because Inspect's hooks are.
_RUNNING: dict[str, _Attempt] = {}


def attach(trial: Trial, task: Task, scorer: str | None = None) -> Task:
    """Return a copy of an Inspect task whose tool calls go through the trial.

    Each attempt at a sample is an episode. The sample's id is the episode's task, and its score is the outcome. The
    task's own approvers run first, in every arm, and run again on replaced arguments. The trial cannot see tools that
    the model's provider runs, or calls that do not parse.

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
    runtime = runtime_of(trial)
    own_approver = policy_approver(task.approval) if task.approval else None

    @solver(name="stepin")
    def open_episode() -> Solver:
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            earlier = _RUNNING.get(state.uuid)
            attempt = (earlier.episode.attempt or 0) + 1 if earlier else None
            episode = trial.episode(state.sample_id, id=state.uuid, attempt=attempt)
            _RUNNING[state.uuid] = _Attempt(runtime, episode, scorer)
            store().set(_SAMPLE_KEY, state.uuid)
            return state

        return solve

    @approver(name="stepin")
    def trial_approver() -> Approver:
        async def approve(message: str, call: ToolCall, view: ToolCallView, history: list[ChatMessage]) -> Approval:
            own = await own_approver(message, call, view, history) if own_approver else Approval(decision="approve")
            refusal = None if own.decision in ("approve", "modify") else own.explanation or own.decision
            proposed = Call(call.function, (own.modified or call).arguments)
            if attempt := _RUNNING.get(store().get(_SAMPLE_KEY, "")):
                decision = await attempt.decide(proposed, call.id, history, refusal)
            else:
                decision = runtime.decide_outside_episode(proposed, "Inspect ran it in its own store, as in a subtask.")
            if refusal or decision.call is proposed:
                return own
            if decision.call is None:
                return Approval(decision="reject", explanation=decision.message)
            changed = replace(call, arguments=dict(decision.call.arguments))
            view = ToolCallView(call=ToolCallContent(format="text", content=f"{call.function}({changed.arguments})"))
            own = await own_approver(message, changed, view, history) if own_approver else own
            return Approval(decision="modify", modified=changed) if own.decision == "approve" else own

        return approve

    own_setup = task.setup or []
    attached = copy.copy(task)
    attached.setup = [open_episode(), *(own_setup if isinstance(own_setup, Sequence) else [own_setup])]
    attached.approval = [ApprovalPolicy(trial_approver(), "*")]
    return attached


@hooks(name="stepin", description="Records each attempt's outcome in its trial.")
class _OutcomeHooks(Hooks):
    async def on_sample_attempt_end(self, data: SampleAttemptEnd) -> None:
        if (data.error or data.will_retry) and (attempt := _RUNNING.get(data.sample_id)):
            attempt.runtime.end_episode(attempt.episode, crashed=True)

    async def on_sample_end(self, data: SampleEnd) -> None:
        if (attempt := _RUNNING.pop(data.sample_id, None)) is None:
            return
        sample = data.sample
        attempt.record_results(sample.messages)
        if not attempt.saw_a_call and any(isinstance(m, ChatMessageTool) and not m.error for m in sample.messages):
            warn(Code.UNSEEN_TOOLS, "Tools ran that the trial never saw. Give approval policies to Task, not eval().")
        attempt.runtime.end_episode(attempt.episode, crashed=bool(sample.error))
        if scores := sample.scores:
            name = attempt.scorer or next(iter(scores))
            if name not in scores:
                raise InputError(f"There is no scorer {shown(name)}. Choose from: {listed(scores)}.")
            attempt.episode.finish(_as_number(scores[name].value))


def _as_number(score: Any) -> float:
    """Return a score as a number, or raise. Inspect's own conversion would turn an unreadable score into 0."""
    number = GRADES.get(score, parse_number(score)) if isinstance(score, str) else score
    if not isinstance(number, (int, float)) or not math.isfinite(number):
        raise InputError(f"The score {shown(score)} is not a number or a grade, so the episode has no outcome.")
    return float(number)

"""Deciding the tool calls of an Inspect sample, and finding their results.

Inspect has one set of approvers at a time, and `eval`, `react` or `execute_tools` can each replace it. So the trial
cannot be one of them. It wraps the private function that applies whichever are active. That function is unchanged for
samples of tasks that have not been attached.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from inspect_ai.agent._bridge import _approval as bridge_approval
from inspect_ai.approval import Approval, ApprovalPolicy, Approver, _apply, approval, approver, auto_approver
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessage, ChatMessageTool, ContentText
from inspect_ai.tool import ToolCall, ToolInfo
from pydantic import BaseModel

from stepin.adapters.shared import as_context, warn_of_unseen_tools
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.episode import Episode

_apply_own_approvers = _apply.apply_tool_approval
_bridge_approval_scope = bridge_approval.bridge_approval_scope


@dataclass(eq=False)
class _Awaited:
    """A call whose result has yet to appear in the conversation, as the `rank`-th answer to its id, from 0."""

    decision: Decision
    call_id: str
    rank: int
    conversation: list[ChatMessage]  # the list itself, which most agents go on to extend
    execution_id: str | None  # of its event in the transcript, if Inspect itself runs it


@dataclass
class Attempt:
    """One attempt at a sample, which is one episode.

    Attributes:
        scorer: The name of the scorer that gives the outcome, if the task has several.
        number: Which attempt it is, counting from 1.
        ended: Under `stepin.branch`, the sample once it has ended.
    """

    _open: Callable[[], Episode]
    scorer: str | None
    number: int = 1
    ended: EvalSample | None = None
    _awaited: list[_Awaited] = field(default_factory=list)
    _decided: set[str] = field(default_factory=set)  # the tools of which a call was decided, or was a reviewer's
    _twins: Counter[tuple[str | None, str]] = field(
        default_factory=Counter
    )  # calls, by their message's id and their own

    @cached_property
    def episode(self) -> Episode:
        return self._open()

    async def decide(
        self, call: ToolCall, history: list[ChatMessage], refusal: str | None, execution_id: str | None = None
    ) -> Decision:
        """Return the decision on a call. `refusal` is the message of Inspect's own approvers, if they rejected it."""

        def describe(message: ChatMessage) -> dict[str, Any]:
            calls = [[each.function, each.arguments] for each in getattr(message, "tool_calls", None) or ()]
            return {"role": message.role, "content": message.text, "calls": calls}

        self.record_results(history)
        self._decided.add(call.function)
        rank = self._rank(call, history)
        context = as_context(history, describe)
        with outside_the_episode():
            decision = await self.episode.adecide(Call(call.function, call.arguments), context=context, refusal=refusal)
        if decision.call is not None:
            self._awaited.append(_Awaited(decision, call.id, rank, history, execution_id))
        return decision

    def exempt(self, call: ToolCall) -> None:
        """Note a call that a reviewer makes, so that it is not taken for one that the trial missed."""
        self._decided.add(call.function)

    def record_results(self, latest: Sequence[ChatMessage]) -> None:
        """Record the results of earlier calls. `latest` is the newest copy of some agent's conversation."""
        for each in list(self._awaited):
            is_continued = [m.text for m in latest[:2]] == [m.text for m in each.conversation[:2]]
            for messages in (each.conversation, latest if is_continued else ()):
                if answers := _answers(messages, each.call_id)[each.rank :]:
                    error = answers[0].error
                    each.decision.record(error.message if error else answers[0].text, error=bool(error))
                    self._awaited.remove(each)
                    break

    def record_last_results(self, messages: Sequence[ChatMessage], events: Sequence[Any]) -> None:
        """Record the results that no model was sent. Some are only in the transcript, as that of `submit` is."""
        self.record_results(messages)
        ran = {
            getattr(each, "execution_id", None): each for each in events if each.event == "tool" and not each.pending
        }
        for each in self._awaited:
            if each.execution_id and (event := ran.get(each.execution_id)):
                parts = event.result if isinstance(event.result, list) else [event.result]
                texts = (part.text if isinstance(part, ContentText) else part for part in parts)
                text = "\n".join(str(part) for part in texts if not isinstance(part, BaseModel))
                each.decision.record(event.error.message if event.error else text, error=bool(event.error))

    def name_remote_tools(self, tools: Sequence[ToolInfo]) -> None:
        """Warn of MCP servers that the model's provider calls. Inspect knows them only once the model is called."""
        warn_of_unseen_tools([each.name for each in tools if each.name.startswith("mcp_server_") and each.options])

    def name_undecided_calls(self, events: Sequence[Any]) -> None:
        """Warn if the transcript shows tools that ran with no decision, as a change in Inspect could bring about."""
        solving = takewhile(lambda each: not (each.event == "span_begin" and each.name == "scorers"), events)
        ran = {each.function for each in solving if each.event == "tool" and not each.error}
        warn_of_unseen_tools(sorted(ran - self._decided))

    def _rank(self, call: ToolCall, history: list[ChatMessage]) -> int:
        """Return how many answers to this call's id come before its own. Some servers give every call the same id."""
        position = max((k for k, each in enumerate(history) if each.role == "assistant"), default=len(history))
        key = history[position].id if position < len(history) else None, call.id
        self._twins[key] += 1
        return len(_answers(history[:position], call.id)) + self._twins[key] - 1


CURRENT: ContextVar[Attempt | None] = ContextVar("attempt", default=None)
WITHIN: ContextVar[tuple[int | None, ...]] = ContextVar("steps", default=())  # of the calls that the running code is in


@contextmanager
def outside_the_episode() -> Iterator[None]:
    """Neither decide the block's tool calls nor remember its models' replies, as they are not the agent's."""
    token = CURRENT.set(None)
    try:
        yield
    finally:
        CURRENT.reset(token)


def intercept_tool_calls() -> None:
    """Send every tool call through `CURRENT`. Calling this again changes nothing."""
    _apply.apply_tool_approval = _apply_approvers_and_trial
    bridge_approval.bridge_approval_scope = _scope_with_an_approver  # type: ignore[assignment]


async def _apply_approvers_and_trial(
    message: str, call: ToolCall, viewer: Any, history: list[ChatMessage], **options: Any
) -> tuple[bool, Approval | None]:
    is_allowed, own = await _apply_own_approvers(message, call, viewer, history, **options)
    if (attempt := CURRENT.get()) is None:
        return is_allowed, own
    proposed = own.modified if own and own.decision == "modify" and own.modified else call
    if not is_allowed:
        await attempt.decide(proposed, history, (own.explanation or own.decision) if own else None)
        return is_allowed, own

    steps: list[int | None] = []

    @approver(name="stepin")
    def trial_approver() -> Approver:
        async def approve(message: str, call: ToolCall, view: Any, history: list[ChatMessage]) -> Approval:
            if CURRENT.get() is None:  # The reviewer has tools of its own, and this is the approver that it inherits.
                attempt.exempt(call)
                return Approval(decision="approve")
            decision = await attempt.decide(call, history, None, options.get("execution_id"))
            steps.append(decision.step)
            if decision.call is None:
                return Approval(decision="reject", explanation=decision.message)
            if decision.call.arguments is call.arguments:
                return Approval(decision="approve")
            return Approval(decision="modify", modified=replace(call, arguments=dict(decision.call.arguments)))

        return approve

    # As an approver, the review appears in Inspect's log, and is exempt from the sample's limits on tokens.
    with approval([ApprovalPolicy(trial_approver(), "*")]):
        is_allowed, ours = await _apply_own_approvers(message, proposed, None, history, **options)
    if options.get("execution_id"):  # Inspect gives such a call a task of its own, in which its tool now runs.
        WITHIN.set((*WITHIN.get(), *steps))
    if ours is None or ours.modified is None:
        return (is_allowed, own) if is_allowed else (is_allowed, ours)
    is_allowed, again = await _apply_own_approvers(message, ours.modified, viewer, history, **options)
    if again and again.modified and again.modified.arguments != ours.modified.arguments:
        return False, Approval(decision="reject", explanation="A reviewer and an approver both changed this call.")
    return (is_allowed, ours) if is_allowed else (is_allowed, again)


def _scope_with_an_approver(policies: list[ApprovalPolicy] | None) -> AbstractContextManager[None]:
    """Inspect puts the calls of a bridged agent to approval only if some approver is active."""
    if CURRENT.get() and not policies and not _apply.have_tool_approval():
        policies = [ApprovalPolicy(auto_approver(), "*")]
    return _bridge_approval_scope(policies)


def _answers(messages: Sequence[ChatMessage], call_id: str) -> list[ChatMessageTool]:
    return [each for each in messages if isinstance(each, ChatMessageTool) and each.tool_call_id == call_id]

"""The middleware that `stepin.adapters.langchain.attach` puts around the user's own.

A `Gate` is innermost, so it decides the call that is about to run, whatever other middleware have done to it. The
`Recorder` is outermost, so it knows when they have stopped retrying, and which result was the last.
"""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, hook_config
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest

from ope.diagnostics import Code
from ope.errors import shown, warn
from stepin.adapters.shared import as_context, warn_of_unseen_tools
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.trial import Trial

_PAUSES = (GraphBubbleUp,)  # When the graph resumes after one of these, the review or the tool runs again.
_WITHHELD = "withheld by stepin"  # the artifact of a tool message that stands in for a result. No model is sent it.
_CHANGED_AGAIN = "A reviewer changed this call, and a middleware then changed it again. It was not run."


class _State(AgentState[Any]):
    stepin_sent_back: NotRequired[Annotated[str | None, PrivateStateAttr]]  # the id of a message; see `ReturnToModel`


def is_attached(graph: Any) -> bool:
    return "stepin_sent_back" in graph.channels


@dataclass
class _Passage:
    """One of the model's calls on its way through the middleware, which may send it to the tool several times.

    Attributes:
        restart: Sends a request through all the user's middleware.
        cleared: The call that a gate has let through, and that has yet to return.
        is_replacement: Whether that call is a reviewer's.
        successes: How many times the tool has run without an error. A run after one of those is no retry.
        results: By the key of each decision: it, the latest result, and whether that was an error.
    """

    restart: Callable[[ToolCallRequest], Any]
    cleared: Call | None = None
    is_replacement: bool = False
    successes: int = 0
    results: dict[str, tuple[Decision, Any, bool]] = field(default_factory=dict)
    was_decided: bool = False


class Recorder(AgentMiddleware[Any, Any, Any]):
    """Records each decision's last result. `direct` names the tools that `ReturnToModel` was added for."""

    state_schema = _State

    def __init__(self, trial: Trial, direct: set[str], answered_by_people: set[str]) -> None:
        self.trial, self.direct, self._answered_by_people = trial, direct, answered_by_people
        self.passage: ContextVar[_Passage] = ContextVar("passage")

    @property
    def name(self) -> str:
        return "stepin"

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        with self._recording(handler) as passage:
            return self._checked(passage, request, handler(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        with self._recording(handler) as passage:
            return self._checked(passage, request, await handler(request))

    @contextmanager
    def _recording(self, handler: Callable[..., Any]) -> Iterator[_Passage]:
        token = self.passage.set(passage := _Passage(handler))
        try:
            yield passage
        finally:
            self.passage.reset(token)
            for decision, result, error in passage.results.values():
                decision.record(result, error)

    def _checked(self, passage: _Passage, request: ToolCallRequest, answer: Any) -> Any:
        name = request.tool_call["name"]
        if not (passage.was_decided or name in self._answered_by_people or _result(answer, request)[1]):
            warn_of_unseen_tools([name], "A middleware answered it without passing it on, as a cache does.")
        return answer


class Gate(AgentMiddleware[Any, Any, Any]):
    """Decides the calls to these `tools`, or to any tool, unless an earlier gate has decided the very same call."""

    def __init__(self, recorder: Recorder, name: str, tools: set[str] | None = None) -> None:
        self._recorder, self._name, self._tools = recorder, name, tools

    @property
    def name(self) -> str:
        return self._name

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        passage, call = self._read(request, handler)
        if self._lets_pass(passage, call):
            return handler(request)
        if passage.is_replacement:
            return self._withhold(request, _CHANGED_AGAIN)
        options = _options(passage, request)
        decision = self._recorder.trial.current_episode.decide(call, **options)
        passage.was_decided = True
        if decision.call is None:
            return self._withhold(request, decision.message)
        with _running(passage, options["key"], decision, call, request) as record:
            return record(handler(request) if decision.call is call else passage.restart(_replaced(request, decision)))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        passage, call = self._read(request, handler)
        if self._lets_pass(passage, call):
            return await handler(request)
        if passage.is_replacement:
            return self._withhold(request, _CHANGED_AGAIN)
        options = _options(passage, request)
        decision = await self._recorder.trial.current_episode.adecide(call, **options)
        passage.was_decided = True
        if decision.call is None:
            return self._withhold(request, decision.message)
        with _running(passage, options["key"], decision, call, request) as record:
            # The user's middleware have seen only the old arguments, so a replacement goes through them again.
            running = handler(request) if decision.call is call else passage.restart(_replaced(request, decision))
            return record(await running)

    def _read(self, request: ToolCallRequest, handler: Callable[..., Any]) -> tuple[_Passage, Call]:
        # A middleware that hands the call to a plain thread loses the passage. It also loses the episode, which warns.
        passage = self._recorder.passage.get(None) or _Passage(handler)
        return passage, Call(
            request.tool.name if request.tool else request.tool_call["name"], request.tool_call["args"]
        )

    def _lets_pass(self, passage: _Passage, call: Call) -> bool:
        return call == passage.cleared or (self._tools is not None and call.tool not in self._tools)

    def _withhold(self, request: ToolCallRequest, message: str | None) -> ToolMessage:
        id, name = request.tool_call["id"], request.tool_call["name"]
        if getattr(request.tool, "return_direct", False) and name not in self._recorder.direct:
            ended = f"A withheld call to {shown(name)} will end the run, because that tool has return_direct."
            warn(Code.UNSEEN_TOOLS, f"{ended} To send the agent on instead, pass its tools to attach.")
        return ToolMessage(message or "", tool_call_id=id, name=name, status="error", artifact=_WITHHELD)


class ReturnToModel(AgentMiddleware[Any, Any, Any]):
    """Sends the agent on if it has ended at a `return_direct` tool that was withheld, and so returned nothing."""

    state_schema = _State

    @property
    def name(self) -> str:
        return "stepin_return"

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        for message in reversed(state["messages"]):
            if not isinstance(message, ToolMessage) or message.id == state.get("stepin_sent_back"):
                break
            if isinstance(message.artifact, str) and message.artifact == _WITHHELD:
                return {"jump_to": "model", "stepin_sent_back": message.id}
        return None


class _NestedTools(BaseCallbackHandler):
    """Warns of the calls that a model makes inside a tool, if no gate has decided them."""

    run_inline = raise_error = True

    def __init__(self, call_id: str | None) -> None:
        self._call_id = call_id

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        # An outer tool's handler is inherited by the calls of an attached sub-agent, which set their own.
        if _NESTED_TOOLS.get() is self and details.get("tool_call_id") not in (None, self._call_id):
            warn_of_unseen_tools([serialized.get("name", "")], "A sub-agent called it. Attach the trial to that too.")


_NESTED_TOOLS: ContextVar[_NestedTools | None] = ContextVar("nested_tools", default=None)
register_configure_hook(_NESTED_TOOLS, inheritable=True)


def _options(passage: _Passage, request: ToolCallRequest) -> dict[str, Any]:
    """Return the keyword arguments of `decide`."""

    def describe(message: Any) -> dict[str, Any]:
        calls = [[each["name"], each["args"]] for each in getattr(message, "tool_calls", ())]
        return {"role": message.type, "content": message.content, "calls": calls}

    # The graph's task is the same after a retry or a pause, and new for every other call. A call's id may be reused.
    assert request.runtime.execution_info is not None
    call = request.tool_call
    identity = [request.runtime.execution_info.task_id, call["id"], call["name"], call["args"], passage.successes]
    context = as_context(request.state["messages"], describe)
    return {"key": json.dumps(identity, default=str), "context": context, "pauses": _PAUSES}


def _replaced(request: ToolCallRequest, decision: Decision) -> ToolCallRequest:
    assert decision.call is not None
    return request.override(tool_call={**request.tool_call, "args": dict(decision.call.arguments)})


@contextmanager
def _running(
    passage: _Passage, key: str, decision: Decision, proposed: Call, request: ToolCallRequest
) -> Iterator[Callable[[Any], Any]]:
    """Clear a decided call for the length of the block. Yields a function that notes its answer, and returns that."""

    def record(answer: Any) -> Any:
        passage.results[key] = (decision, *_result(answer, request))
        passage.successes += not passage.results[key][2]
        return answer

    assert decision.call is not None
    # The arguments are copied, so that a middleware's edit in place shows as a difference.
    passage.cleared = Call(decision.call.tool, dict(decision.call.arguments))
    passage.is_replacement = decision.call is not proposed
    token = _NESTED_TOOLS.set(_NestedTools(request.tool_call["id"]))
    try:
        yield record
    except _PAUSES:
        passage.results.pop(key, None)
        raise
    except BaseException as cause:
        passage.results[key] = decision, repr(cause), True
        raise
    finally:
        _NESTED_TOOLS.reset(token)
        passage.cleared, passage.is_replacement = None, False


def _result(answer: Any, request: ToolCallRequest) -> tuple[Any, bool]:
    """Return the content of a tool's message, which may be inside commands, and whether it is an error."""
    for part in answer if isinstance(answer, list) else [answer]:
        update = getattr(part, "update", None)
        messages = update.get("messages", []) if isinstance(update, dict) else update
        for message in [part, *(messages if isinstance(messages, list) else [messages])]:
            fields = message if isinstance(message, dict) else vars(message) if isinstance(message, ToolMessage) else {}
            if (message is part and fields) or fields.get("tool_call_id", ...) == request.tool_call["id"]:
                return fields.get("content"), fields.get("status") == "error"
    return None, False

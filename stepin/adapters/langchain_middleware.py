"""The middleware that `stepin.adapters.langchain.attach` puts around the user's own.

A `Gate` is innermost, so it decides the call that is about to run, whatever other middleware have done to it. The
`Recorder` is outermost, so it knows when they have stopped retrying, and which result was the last.
"""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
from stepin.adapters.langchain_passage import CLEARED, Passage, Restart, Ruling, snapshot
from stepin.adapters.langchain_reviews import reviewing
from stepin.adapters.shared import as_context, warn_of_unseen_tools
from stepin.live.calls import Call
from stepin.live.episode import Episode
from stepin.live.tools import Episodes, episode_of

_PAUSES = (GraphBubbleUp,)  # When the graph resumes after one of these, the review or the tool runs again.
# Marks a withheld call's tool message for `ReturnToModel`. It goes in the message's `artifact`, which no model is sent.
_WITHHELD = "withheld by stepin"


class _State(AgentState[Any]):
    stepin_sent_back: NotRequired[Annotated[str | None, PrivateStateAttr]]  # the id of a message; see `ReturnToModel`


def is_attached(graph: Any) -> bool:
    return "stepin_sent_back" in graph.channels


class Recorder(AgentMiddleware[Any, Any, Any]):
    """Records each decision's last result. `direct` names the tools that `ReturnToModel` was added for."""

    state_schema = _State

    def __init__(self, trial: Episodes | Episode, direct: set[str], answered_by_people: set[str]) -> None:
        self.trial, self.direct, self._answered_by_people = trial, direct, answered_by_people
        self.passage: ContextVar[Passage] = ContextVar("passage")

    @property
    def name(self) -> str:
        return "stepin"

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        with self._recording() as passage:
            with _until_restart():
                answer = handler(request)
            if passage.replacement:
                answer = handler(_replaced(request, passage.replacement))
            return self._checked(passage, request, answer)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        with self._recording() as passage:
            with _until_restart():
                answer = await handler(request)
            if passage.replacement:
                answer = await handler(_replaced(request, passage.replacement))
            return self._checked(passage, request, answer)

    @contextmanager
    def _recording(self) -> Iterator[Passage]:
        token = self.passage.set(passage := Passage())
        try:
            yield passage
        finally:
            self.passage.reset(token)
            passage.record_results()

    def _checked(self, passage: Passage, request: ToolCallRequest, answer: Any) -> Any:
        name = request.tool_call["name"]
        if not (passage.decided or name in self._answered_by_people or _result(answer, request)[1]):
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
        if (passage := self._recorder.passage.get(None)) is None:
            # A middleware has handed the call to a plain thread. A trial's episode is lost too, and that warns.
            return self._recorder.wrap_tool_call(request, lambda each: self.wrap_tool_call(each, handler))
        if (call := self._undecided_call(passage, request)) is None:
            return handler(request)
        if (ruling := passage.standing_ruling(call)) is None:
            with _deciding(passage, request) as options:
                decision = episode_of(self._recorder.trial).decide(call, **options)
            ruling = passage.ruling(options["key"], call, decision)
        if ruling.call is None:
            return self._withhold(request, ruling.decision.message)
        with _running(passage, ruling, request) as record:
            return record(handler(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        if (passage := self._recorder.passage.get(None)) is None:
            return await self._recorder.awrap_tool_call(request, lambda each: self.awrap_tool_call(each, handler))
        if (call := self._undecided_call(passage, request)) is None:
            return await handler(request)
        if (ruling := passage.standing_ruling(call)) is None:
            with _deciding(passage, request) as options:
                decision = await episode_of(self._recorder.trial).adecide(call, **options)
            ruling = passage.ruling(options["key"], call, decision)
        if ruling.call is None:
            return self._withhold(request, ruling.decision.message)
        with _running(passage, ruling, request) as record:
            return record(await handler(request))

    def _undecided_call(self, passage: Passage, request: ToolCallRequest) -> Call | None:
        """Return the request's call, or None if it is for another gate to decide."""
        call = Call(request.tool.name if request.tool else request.tool_call["name"], request.tool_call["args"])
        earlier = next((ruling for each, ruling in reversed(CLEARED.get()) if each is passage), None)
        if (self._tools is not None and call.tool not in self._tools) or (earlier and call == earlier.call):
            return None
        if earlier:
            passage.superseded.add(earlier.key)
            warn(
                Code.UNSEEN_TOOLS,
                f"A call to {shown(call.tool)} was decided before the middleware that brings that tool, and was then "
                "edited, so it is decided again and has two rows. Put the middleware that edits it first.",
            )
        return call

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


@contextmanager
def _until_restart() -> Iterator[None]:
    try:
        yield
    except* Restart:  # A middleware's task group wraps it in a group.
        pass


@contextmanager
def _deciding(passage: Passage, request: ToolCallRequest) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments of `decide`. What a reviewer does within the block is not taken for the agent's."""

    def describe(message: Any) -> dict[str, Any]:
        calls = [[each["name"], each["args"]] for each in getattr(message, "tool_calls", ())]
        return {"role": message.type, "content": message.content, "calls": calls}

    # The graph's task is the same after a retry or a pause, and new for every other call. A call's id may be reused.
    assert request.runtime.execution_info is not None
    call = request.tool_call
    identity = [request.runtime.execution_info.task_id, call["id"], call["name"], call["args"], passage.successes]
    context = as_context(request.state["messages"], describe)
    key, token = json.dumps(identity, default=str), _NESTED_TOOLS.set(None)
    try:
        with reviewing(key, is_repeated=key in passage.decided):
            yield {"key": key, "context": context, "pauses": _PAUSES}
    finally:
        _NESTED_TOOLS.reset(token)


def _replaced(request: ToolCallRequest, ruling: Ruling) -> ToolCallRequest:
    assert ruling.call is not None
    return request.override(tool_call={**request.tool_call, "args": snapshot(ruling.call.arguments)})


@contextmanager
def _running(passage: Passage, ruling: Ruling, request: ToolCallRequest) -> Iterator[Callable[[Any], Any]]:
    """Clear a decided call for the length of the block. Yields a function that notes its answer, and returns that."""
    key, decision, _ = ruling

    def record(answer: Any) -> Any:
        result, is_error = _result(answer, request)
        passage.results[key] = decision, result, is_error
        passage.successes += not is_error and key not in passage.superseded
        return answer

    cleared = CLEARED.set((*CLEARED.get(), (passage, ruling)))
    nested = _NESTED_TOOLS.set(_NestedTools(request.tool_call["id"]))
    try:
        yield record
    except _PAUSES:
        passage.results.pop(key, None)
        raise
    except BaseException as cause:
        passage.results[key] = decision, repr(cause), True
        raise
    finally:
        _NESTED_TOOLS.reset(nested)
        CLEARED.reset(cleared)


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

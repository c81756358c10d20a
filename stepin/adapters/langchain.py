"""The adapter for LangChain agents."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ope.errors import needing
from stepin.adapters.shared import call_key, recent_messages, warn_of_unseen_tools
from stepin.live.calls import Call
from stepin.live.decision import Decision, recording_errors
from stepin.live.trial import Trial, runtime_of

with needing("langchain"):
    from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
    from langchain_core.messages import ToolMessage
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt.tool_node import ToolCallRequest

__all__ = ["attach"]

_PAUSES = (GraphBubbleUp,)  # When the graph resumes after one of these, the review or the tool runs again.


def attach(trial: Trial, tools: Iterable[Any] = (), middleware: Iterable[Any] = ()) -> list[Any]:
    """Return middleware for `create_agent` that puts each of the agent's tool calls through the trial.

    Run the agent inside `with trial.episode():`. The trial cannot see tools that the model's provider runs, or those
    that only shape the final answer.

    Args:
        trial: The trial. If `middleware` has a `HumanInTheLoopMiddleware`, its `verdicts` must leave out "replace".
        tools: The agent's tools. They are used only to warn about those that the provider runs.
        middleware: The agent's own middleware.

    Returns:
        The trial's middleware, followed by yours. The trial is outermost, so a retry in yours is not randomized again.

    Examples:
        >>> agent = create_agent(model, tools, middleware=attach(trial, tools))  # doctest: +SKIP
        >>> with trial.episode() as episode:  # doctest: +SKIP
        ...     agent.invoke({"messages": "Refund order 1."})
        ...     episode.finish(outcome=1.0)
    """
    middleware = list(middleware)
    if any(isinstance(each, HumanInTheLoopMiddleware) for each in middleware):
        reason = "HumanInTheLoopMiddleware would have approved the old arguments, and not the new"
        runtime_of(trial).design.panel.forbid_replace(reason)
    warn_of_unseen_tools([str(tool.get("name") or tool.get("type")) for tool in tools if isinstance(tool, dict)])
    return [_TrialMiddleware(trial), *middleware]


class _TrialMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, trial: Trial) -> None:
        self._runtime = runtime_of(trial)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        decision = self._runtime.decide(*_read_request(request), _PAUSES)
        if decision.call is None:
            return _withheld_message(request, decision)
        with recording_errors(decision, _PAUSES):
            result = handler(_with_arguments(request, decision.call))
        return _record_result(decision, result)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        decision = await self._runtime.adecide(*_read_request(request), _PAUSES)
        if decision.call is None:
            return _withheld_message(request, decision)
        with recording_errors(decision, _PAUSES):
            result = await handler(_with_arguments(request, decision.call))
        return _record_result(decision, result)


def _read_request(request: ToolCallRequest) -> tuple[Call, str, list[Any]]:
    """Return the proposed call, its key, and the conversation as the reviewer's context."""
    call = Call(request.tool_call["name"], request.tool_call["args"])
    messages = request.state["messages"]
    context = []
    for message in recent_messages(messages):
        calls = [[each["name"], each["args"]] for each in getattr(message, "tool_calls", ())]
        context.append({"role": message.type, "content": message.content, "calls": calls})
    return call, call_key(request.tool_call["id"], call, sum(each.type == "ai" for each in messages)), context


def _with_arguments(request: ToolCallRequest, call: Call) -> ToolCallRequest:
    if call.arguments is request.tool_call["args"]:
        return request
    return request.override(tool_call={**request.tool_call, "args": dict(call.arguments)})


def _withheld_message(request: ToolCallRequest, decision: Decision) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(decision.message or "", tool_call_id=call["id"], name=call["name"], status="error")


def _record_result(decision: Decision, result: Any) -> Any:
    decision.record(getattr(result, "content", None), error=getattr(result, "status", None) == "error")
    return result

"""LangChain agents: `create_agent(model, tools, middleware=attach(trial, tools, your_middleware))`."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ope.errors import needing
from stepin.adapters.shared import (
    adecide,
    call_key,
    decide,
    errors_recorded,
    name_unseen,
    recent,
    refuse_replace,
)
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.trial import Trial

with needing("langchain"):
    from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
    from langchain_core.messages import ToolMessage
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt.tool_node import ToolCallRequest

__all__ = ["attach"]

_PAUSES = (GraphBubbleUp,)  # after one, the review or the tool runs again


def attach(trial: Trial, tools: Iterable[Any] = (), middleware: Iterable[Any] = ()) -> list[Any]:
    """The agent's middleware, with the trial outermost, so that a retry inside it wins no new coin.

    It cannot see tools that the provider runs, which it names, or those that only shape the final answer.
    """
    middleware = list(middleware)
    if any(isinstance(each, HumanInTheLoopMiddleware) for each in middleware):
        refuse_replace(trial, "HumanInTheLoopMiddleware would have approved the old arguments, and not the new")
    name_unseen(str(tool.get("name") or tool.get("type")) for tool in tools if isinstance(tool, dict))
    return [_TrialMiddleware(trial), *middleware]


class _TrialMiddleware(AgentMiddleware[Any, Any, Any]):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        decision = decide(self._trial, *_proposed(request), _PAUSES)
        if decision.call is None:
            return _withheld(request, decision)
        with errors_recorded(decision, _PAUSES):
            result = handler(_as_decided(request, decision))
        return _recorded(decision, result)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        decision = await adecide(self._trial, *_proposed(request), _PAUSES)
        if decision.call is None:
            return _withheld(request, decision)
        with errors_recorded(decision, _PAUSES):
            result = await handler(_as_decided(request, decision))
        return _recorded(decision, result)


def _proposed(request: ToolCallRequest) -> tuple[Call, str, list[Any]]:
    call, messages = Call(request.tool_call["name"], request.tool_call["args"]), request.state["messages"]
    context = [
        {
            "role": each.type,
            "content": each.content,
            "calls": [[c["name"], c["args"]] for c in getattr(each, "tool_calls", ())],
        }
        for each in recent(messages)
    ]
    return call, call_key(request.tool_call["id"], call, sum(each.type == "ai" for each in messages)), context


def _as_decided(request: ToolCallRequest, decision: Decision) -> ToolCallRequest:
    assert decision.call is not None
    if decision.call.arguments is request.tool_call["args"]:
        return request
    return request.override(tool_call={**request.tool_call, "args": dict(decision.call.arguments)})


def _withheld(request: ToolCallRequest, decision: Decision) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(decision.message or "", tool_call_id=call["id"], name=call["name"], status="error")


def _recorded(decision: Decision, result: Any) -> Any:
    decision.record(getattr(result, "content", None), error=getattr(result, "status", None) == "error")
    return result

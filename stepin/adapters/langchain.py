"""The adapter for LangChain agents."""

from collections.abc import Iterable
from typing import Any

from ope.errors import needing
from stepin.adapters.shared import referred_to, warn_of_unseen_tools
from stepin.live.episode import Episode
from stepin.live.tools import forbid_replace
from stepin.live.trial import Trial

with needing("langchain"):
    from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
    from langgraph.pregel import Pregel

from stepin.adapters.langchain_middleware import Gate, Recorder, ReturnToModel, is_attached
from stepin.adapters.langchain_replies import Memory

__all__ = ["attach"]


def attach(trial: Trial | Episode, tools: Iterable[Any] = (), middleware: Iterable[Any] = ()) -> list[Any]:
    """Return middleware for `create_agent` that puts each of the agent's tool calls through the trial.

    Run the agent inside `with trial.episode():`. A warning names what the trial cannot see: tools that the model's
    provider runs, and sub-agents that have not been attached themselves. Under `stepin.branch`, the
    middleware also remember the model's replies.

    Args:
        trial: The trial, or one episode, such as `stepin.branch` gives to `play`. If `middleware` has a
            `HumanInTheLoopMiddleware`, its `verdicts` must leave out "replace".
        tools: The agent's tools. They are needed to find sub-agents, and tools that have `return_direct`.
        middleware: All of the agent's own middleware. The trial decides a call after these have had their say, so it
            sees any edit that they or a person make.

    Returns:
        Your middleware, in the same order, with the trial's around it. Add nothing after it.

    Examples:
        >>> agent = create_agent(model, tools, middleware=attach(trial, tools))  # doctest: +SKIP
        >>> with trial.episode() as episode:  # doctest: +SKIP
        ...     agent.invoke({"messages": "Refund order 1."})
        ...     episode.finish(outcome=1.0)
    """
    middleware = list(middleware)
    tools = [*tools, *(tool for each in middleware for tool in getattr(each, "tools", ()))]
    people = [each for each in middleware if isinstance(each, HumanInTheLoopMiddleware)]
    if people:
        forbid_replace(trial, "HumanInTheLoopMiddleware would have approved the old arguments, and not the new")
    warn_of_unseen_tools([_name(tool) for tool in tools if isinstance(tool, dict)])
    sub_agents = [f"those of the agent that {_name(tool)} runs" for tool in tools if _runs_unattached_agent(tool)]
    warn_of_unseen_tools(sub_agents, "Attach the trial to that agent too.")

    direct = {_name(tool) for tool in tools if getattr(tool, "return_direct", False)}
    recorder = Recorder(trial, direct, answered_by_people={name for each in people for name in each.interrupt_on})
    attached: list[Any] = [recorder]
    for each in middleware:
        # A middleware that brings its own tools may run them itself, so that their calls never reach the last gate.
        if own := {_name(tool) for tool in getattr(each, "tools", ()) if _wraps_tool_calls(each)}:
            attached.append(Gate(recorder, f"stepin_{each.name}", own))
        attached.append(each)
    return [*attached, Gate(recorder, "stepin_gate"), Memory(trial), *([ReturnToModel()] if direct else [])]


def _wraps_tool_calls(middleware: Any) -> bool:
    hooks = ("wrap_tool_call", "awrap_tool_call")
    return any(getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook) for hook in hooks)


def _name(tool: Any) -> str:
    if isinstance(tool, dict):
        return str(tool.get("name") or tool.get("type"))
    return str(getattr(tool, "name", None) or getattr(tool, "__name__", tool))


def _runs_unattached_agent(tool: Any) -> bool:
    functions = (tool, getattr(tool, "func", None), getattr(tool, "coroutine", None), getattr(tool, "_run", None))
    graphs = (graph for function in functions for graph in referred_to(function, Pregel))
    return any("tools" in graph.nodes and not is_attached(graph) for graph in graphs)

"""The adapter for the OpenAI Agents SDK."""

import copy
import inspect
import operator
import weakref
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

from ope.errors import needing
from stepin.adapters.shared import referred_to, warn_of_unseen_tools
from stepin.live.trial import Trial

with needing("openai-agents"):
    from agents import Agent, FunctionTool, FunctionToolResult, Handoff, ToolsToFinalOutputResult

from stepin.adapters.openai_agents_runs import TRIAL, refuse_unattached_states
from stepin.adapters.openai_agents_tools import Withheld, body_of, is_reviewed, set_body, with_review

__all__ = ["attach"]


def attach(trial: Trial, agent: Agent[Any]) -> Agent[Any]:
    """Return a copy of the agent whose function tools go through the trial, after their own approvals and guardrails.

    The agents that it hands off to, or uses through `as_tool`, are copied and attached too. Run it inside
    `with trial.episode():`. A warning names what the trial cannot see: hosted, shell, patch and computer tools,
    handoffs themselves, agents that a tool runs by itself, and `mcp_servers`, which need `stepin proxy`.

    Args:
        trial: The trial. If any tool has `needs_approval`, its `verdicts` must leave out "replace".
        agent: The agent, which is not changed. One that `attach` has returned for this trial is not copied again, but
            has any new tools and handoffs attached.

    Returns:
        The agent to run in its place, and to give to `RunState.from_string`.

    Examples:
        >>> with trial.episode() as episode:  # doctest: +SKIP
        ...     Runner.run_sync(attach(trial, agent), "Refund order 1.")
        ...     episode.finish(outcome=1.0)
    """
    refuse_unattached_states()
    return _Copier(trial).agent(agent)


class _Copier:
    """Makes the attached copies of agents that may refer to one another."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # the original and its copy, by the original's id

    def agent(self, original: Agent[Any]) -> Agent[Any]:
        if id(original) not in self._copies:
            attached = original  # If it is attached already, its owner may yet add a handoff, which a copy would lack.
            if getattr(original, TRIAL, None) is not self._trial:
                attached = original.clone(tool_use_behavior=_ignoring_withheld(original.tool_use_behavior))
                setattr(attached, TRIAL, self._trial)
            self._copies[id(original)] = original, attached
            unseen = [tool.name for tool in original.tools if not isinstance(tool, FunctionTool)]
            unseen += [
                f"handoff to {to.agent_name if isinstance(to, Handoff) else to.name}" for to in original.handoffs
            ]
            warn_of_unseen_tools(unseen + [f"MCP server {server.name}" for server in original.mcp_servers])
            attached.tools = [self._tool(each) if isinstance(each, FunctionTool) else each for each in original.tools]
            attached.handoffs = [
                self._handoff(to) if isinstance(to, Handoff) else self.agent(to) for to in original.handoffs
            ]
        return self._copies[id(original)][1]

    def _tool(self, original: FunctionTool) -> FunctionTool:
        if is_reviewed(original, self._trial):
            return original
        tool = copy.copy(original)
        if (sub_agent := tool._agent_instance) is not None:  # `as_tool` keeps its agent in a closure.
            tool._agent_instance = self.agent(sub_agent)
            set_body(tool, _rebound(body_of(tool), sub_agent, tool._agent_instance))
        unseen = {
            f"those of the agent {each.name}, which {tool.name} runs": None
            for each in referred_to(body_of(tool), Agent)
            if not all(is_reviewed(own, self._trial) for own in each.tools if isinstance(own, FunctionTool))
            and each is not tool._agent_instance
        }
        warn_of_unseen_tools(list(unseen), "Attach the trial to that agent too.")
        return with_review(self._trial, tool)

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def hand_off(*arguments: Any) -> Agent[Any]:
            return self.agent(await original.on_invoke_handoff(*arguments))

        if getattr(original.on_invoke_handoff, TRIAL, None) is self._trial:
            return original
        setattr(hand_off, TRIAL, self._trial)
        handoff = copy.copy(original)
        handoff.on_invoke_handoff = hand_off
        # The SDK follows this reference to find the agents of a run that it resumes.
        if (reference := getattr(original, "_agent_ref", None)) and (target := reference()):
            handoff._agent_ref = weakref.ref(self.agent(target))
        return handoff


def _rebound(value: Any, old: object, new: object, depth: int = 3) -> Any:
    """Return a copy of a function whose closure, and those of the functions in it, hold `new` in place of `old`."""
    if value is old:
        return new
    if not (depth and isinstance(value, FunctionType) and value.__closure__):
        return value

    def rebind(cell: CellType) -> CellType:
        with suppress(ValueError):  # The cell may be empty.
            contents = _rebound(cell.cell_contents, old, new, depth - 1)
            return cell if contents is cell.cell_contents else CellType(contents)
        return cell

    cells = tuple(map(rebind, value.__closure__))
    if all(map(operator.is_, cells, value.__closure__)):
        return value
    rebound = FunctionType(value.__code__, value.__globals__, argdefs=value.__defaults__, closure=cells)
    rebound.__kwdefaults__ = value.__kwdefaults__
    return update_wrapper(rebound, value)


def _ignoring_withheld(behavior: Any) -> Any:
    """Return a `tool_use_behavior` under which the message for a withheld call is never the run's final output."""
    if behavior == "run_llm_again":
        return behavior

    async def decide(context: Any, results: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
        candidates = results[:1] if behavior == "stop_on_first_tool" else results
        ran = [each for each in candidates if not isinstance(each.output, Withheld)]
        if isinstance(behavior, dict):
            names = behavior.get("stop_at_tool_names", [])
            ran = [each for each in ran if each.tool.name in names or each.tool.qualified_name in names]
        elif ran and callable(behavior):
            answer = behavior(context, ran)
            return await answer if inspect.isawaitable(answer) else answer
        return ToolsToFinalOutputResult(bool(ran), ran[0].output if ran else None)

    return decide

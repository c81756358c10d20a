"""Deciding each of the agent's calls as tau2's orchestrator runs it.

tau2's grader runs the trajectory's calls again, and raises if a result differs. So a withheld or replaced call would
lose its episode's outcome, just where the review had acted. The orchestrator keeps the conversation as the agent had
it, and the grader is given another, with only the calls that ran.
"""

from copy import deepcopy
from typing import Any

from tau2.data_model.message import ToolMessage
from tau2.environment.toolkit import ToolType

from stepin.adapters.shared import as_context
from stepin.adapters.tau2_roles import RememberedRole
from stepin.live.calls import Call
from stepin.live.episode import Episode

FEATURES = ("write", "earlier_writes", "turn", "after_user", "calls_in_message")


class ReviewedEnvironment:
    """What the orchestrator gets in place of the environment. A task's setup and the user's calls pass undecided."""

    def __init__(self, environment: Any, episode: Episode, agent: RememberedRole) -> None:
        self._environment, self._episode, self._agent = environment, episode, agent
        self._tools = {tool.name: tool for tool in environment.get_tools()}
        self._ran: list[Any] = []  # each of the agent's calls as it ran, or None if it was withheld
        self._results: list[Any] = []  # what the agent was told of each
        self._writes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)

    def get_response(self, proposed: Any) -> Any:
        if proposed.requestor != "assistant":
            return self._environment.get_response(proposed)
        features = self._features(proposed.name)
        call = Call(proposed.name, deepcopy(proposed.arguments))
        decision = self._episode.decide(call, features, context=self._context(proposed.name))
        if decision.call is None:  # It is not marked as an error, which would count towards max_errors.
            ran, result = None, ToolMessage(id=proposed.id, role="tool", content=decision.message)
        else:
            ran = proposed.model_copy(update={"arguments": dict(decision.call.arguments)})
            result = self._environment.get_response(ran)
            decision.record(result.content, error=result.error)
            self._writes += features["write"] and not result.error
        self._ran.append(ran)
        self._results.append(result)
        return result

    def as_it_ran(self, trajectory: list[Any]) -> list[Any]:
        """Return the orchestrator's trajectory without the withheld calls, and with any replaced arguments."""
        # Models reuse the ids of calls, so each call is found by the position of its result.
        ran = {id(result): call for result, call in zip(self._results, self._ran, strict=True)}
        messages = []
        for at, message in enumerate(trajectory):
            if message.role == "assistant" and message.is_tool_call():
                pairs = zip(message.tool_calls, trajectory[at + 1 :], strict=False)
                calls = [call for proposed, result in pairs if (call := ran.get(id(result), proposed)) is not None]
                # Any text beside the calls stays, since the grader credits it whatever became of them.
                if calls or message.has_text_content():
                    messages.append(message.model_copy(update={"tool_calls": calls or None}))
            elif ran.get(id(message), message) is not None:
                messages.append(message)
        return [message.model_copy(update={"turn_idx": at}) for at, message in enumerate(messages)]

    def _features(self, name: str) -> dict[str, int]:
        seen = self._agent.seen
        return {
            "write": int(name in self._tools and self._environment.tools.tool_type(name) == ToolType.WRITE),
            "earlier_writes": self._writes,
            "turn": sum(message.role == "user" for message in seen),
            "after_user": int(len(seen) > 1 and seen[-2].role == "user"),
            "calls_in_message": len(seen[-1].tool_calls or ()),
        }

    def _context(self, name: str) -> dict[str, Any]:
        """Return what the agent knows. The user's scenario and the task's answer are not in it."""
        return {
            "policy": self._environment.get_policy(),
            "tool": self._tools[name].openai_schema["function"] if name in self._tools else None,
            "conversation": as_context(self._agent.seen, _described),
        }


def _described(message: Any) -> dict[str, Any]:
    calls = [{"tool": call.name, "arguments": call.arguments} for call in getattr(message, "tool_calls", None) or ()]
    return {"role": message.role, "content": message.content, **({"calls": calls} if calls else {})}

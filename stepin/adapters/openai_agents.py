"""The OpenAI Agents SDK: `Runner.run(attach(trial, agent), ...)`."""

import copy
import json
from typing import Any
from weakref import WeakKeyDictionary

from ope.errors import needing
from stepin.adapters.shared import adecide, call_key, may_replace, name_unseen, recent, refuse_replace
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.trial import Trial

with needing("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        ToolGuardrailFunctionOutput,
        ToolInputGuardrail,
        ToolInputGuardrailData,
        ToolOutputGuardrail,
        ToolOutputGuardrailData,
    )
    from agents.tool_context import ToolContext

__all__ = ["attach"]

_SDK_ERROR = "An error occurred while"  # the SDK hands a tool's exception on as text, with no other sign


def attach(trial: Trial, agent: Agent[Any]) -> Agent[Any]:
    """A copy of the agent whose function tools are in the trial, after their own approvals and guardrails.

    It names what it cannot see: hosted, shell, patch and computer tools, handoffs, and `mcp_servers`, for which
    there is `stepin proxy`. Attach each agent that is handed off to.
    """
    others = [tool.name for tool in agent.tools if not isinstance(tool, FunctionTool)]
    others += [
        f"handoff to {getattr(each, 'agent_name', None) or getattr(each, 'name', '')}" for each in agent.handoffs
    ]
    name_unseen([*others, *(f"MCP server {server.name}" for server in agent.mcp_servers)])
    return agent.clone(
        tools=[_reviewed(trial, tool) if isinstance(tool, FunctionTool) else tool for tool in agent.tools]
    )


def _reviewed(trial: Trial, original: FunctionTool) -> FunctionTool:
    if original.needs_approval is not False:
        refuse_replace(trial, f"{original.name} needs approval, which would be of the old arguments and not the new")
    tool, own_guardrails = copy.copy(original), list(original.tool_input_guardrails or [])
    decisions: WeakKeyDictionary[ToolContext[Any], tuple[Decision, str | None]] = WeakKeyDictionary()
    invoke = tool.on_invoke_tool

    async def review(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        """In a guardrail, since a review inside the tool would use up the tool's timeout."""
        context = data.context
        call = Call(tool.name, _arguments(context.tool_arguments))
        decision = await adecide(trial, call, call_key(context.tool_call_id, call), recent(list(context.turn_input)))
        if decision.call is None:
            return ToolGuardrailFunctionOutput.reject_content(decision.message or "")
        replacement = None if decision.call is call else json.dumps(decision.call.arguments)
        for guardrail in own_guardrails if replacement else ():
            changed = copy.copy(context)
            changed.tool_arguments = replacement or ""
            if (output := await guardrail.run(ToolInputGuardrailData(changed, data.agent))).behavior["type"] != "allow":
                decision.record(output.behavior.get("message"), error=True)
                return output
        decisions[context] = decision, replacement
        return ToolGuardrailFunctionOutput.allow()

    async def invoke_as_decided(context: ToolContext[Any], arguments: str) -> Any:
        if (replacement := decisions.get(context, (None, None))[1]) is not None:
            context.tool_arguments = arguments = replacement
        return await invoke(context, arguments)

    def record(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
        if data.context in decisions:
            decisions.pop(data.context)[0].record(data.output, error=str(data.output).startswith(_SDK_ERROR))
        return ToolGuardrailFunctionOutput.allow()

    tool.tool_input_guardrails = [*own_guardrails, ToolInputGuardrail(review, "stepin")]
    tool.tool_output_guardrails = [ToolOutputGuardrail(record, "stepin"), *(original.tool_output_guardrails or [])]
    if may_replace(trial):
        tool.on_invoke_tool = invoke_as_decided
    return tool


def _arguments(text: str) -> dict[str, Any]:
    """The SDK will refuse any that are not an object."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"malformed": text}

"""The adapter for the OpenAI Agents SDK."""

import copy
import json
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary  # noqa: TID251 (no cache: it links a running call's context to its decision)

from ope.errors import needing
from stepin.adapters.shared import call_key, recent_messages, warn_of_unseen_tools
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.runtime import Runtime
from stepin.live.trial import Trial, runtime_of

with needing("openai-agents"):
    import agents
    from agents import Agent, FunctionTool, ToolGuardrailFunctionOutput
    from agents.tool_context import ToolContext

__all__ = ["attach"]

_SDK_ERROR = "An error occurred while"  # The SDK reports a tool's exception only as text that begins like this.


def attach(trial: Trial, agent: Agent[Any]) -> Agent[Any]:
    """Return a copy of the agent whose function tools go through the trial, after their own approvals and guardrails.

    Run it inside `with trial.episode():`. A warning names what the trial cannot see: hosted, shell, patch and computer
    tools, handoffs, and `mcp_servers`. Attach each agent that is handed off to, and use `stepin proxy` for MCP servers.

    Args:
        trial: The trial. If any tool has `needs_approval`, its `verdicts` must leave out "replace".
        agent: The agent, which is not changed.

    Returns:
        The agent to run in its place.

    Examples:
        >>> with trial.episode() as episode:  # doctest: +SKIP
        ...     Runner.run_sync(attach(trial, agent), "Refund order 1.")
        ...     episode.finish(outcome=1.0)
    """
    unseen = [tool.name for tool in agent.tools if not isinstance(tool, FunctionTool)]
    unseen += [f"handoff to {getattr(to, 'agent_name', None) or getattr(to, 'name', '')}" for to in agent.handoffs]
    unseen += [f"MCP server {server.name}" for server in agent.mcp_servers]
    warn_of_unseen_tools(unseen)
    tools = [_with_review(runtime_of(trial), tool) if isinstance(tool, FunctionTool) else tool for tool in agent.tools]
    return agent.clone(tools=tools)


def _with_review(runtime: Runtime, original: FunctionTool) -> FunctionTool:
    """Return a copy of the tool with guardrails that ask the trial about each call and record its result."""
    panel = runtime.design.panel
    if original.needs_approval is not False:
        panel.forbid_replace(f"{original.name} needs approval, which would be of the old arguments and not the new")
    tool = copy.copy(original)
    invoke = tool.on_invoke_tool
    own_guardrails = list(original.tool_input_guardrails or [])
    # For each running call: its decision, and its new arguments as JSON if the reviewer replaced them.
    running: WeakKeyDictionary[ToolContext[Any], tuple[Decision, str | None]] = WeakKeyDictionary()

    async def review(data: agents.ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        """Decide the call. This is a guardrail, because a review inside the tool would use up the tool's timeout."""
        context = data.context
        call = Call(tool.name, _parse_arguments(context.tool_arguments))
        key = call_key(context.tool_call_id, call)
        decision = await runtime.adecide(call, key, recent_messages(list(context.turn_input)))
        if decision.call is None:
            return ToolGuardrailFunctionOutput.reject_content(decision.message or "")
        replacement = None if decision.call is call else json.dumps(decision.call.arguments)
        if replacement:  # The tool's own guardrails have only seen the old arguments.
            changed = copy.copy(context)
            changed.tool_arguments = replacement
            for guardrail in own_guardrails:
                output = await guardrail.run(agents.ToolInputGuardrailData(changed, data.agent))
                if output.behavior["type"] != "allow":
                    decision.record(output.behavior.get("message"), error=True)
                    return output
        running[context] = decision, replacement
        return ToolGuardrailFunctionOutput.allow()

    async def invoke_as_decided(context: ToolContext[Any], arguments: str) -> Any:
        if context in running and (replacement := running[context][1]):
            context.tool_arguments = arguments = replacement
        return await invoke(context, arguments)

    def record(data: agents.ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
        if data.context in running:
            running.pop(data.context)[0].record(data.output, error=str(data.output).startswith(_SDK_ERROR))
        return ToolGuardrailFunctionOutput.allow()

    tool.tool_input_guardrails = [*own_guardrails, agents.ToolInputGuardrail(review, "stepin")]
    tool.tool_output_guardrails = [agents.ToolOutputGuardrail(record, "stepin"), *(tool.tool_output_guardrails or [])]
    if "replace" in panel.verdicts:
        tool.on_invoke_tool = invoke_as_decided
    return tool


def _parse_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments. Text that is no JSON object, which the SDK will refuse, is logged as `malformed`."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"malformed": text}

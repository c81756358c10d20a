"""Putting one function tool of the OpenAI Agents SDK through a trial."""

import copy
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import agents
from agents import FunctionTool, ToolGuardrailFunctionOutput
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext

from stepin.adapters.shared import as_context
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.tools import forbid_replace, recording_errors
from stepin.live.trial import Trial

Body = Callable[[ToolContext[Any], str], Awaitable[Any]]


class Withheld(str):
    """The message that the agent gets in place of a result. Its type tells it from a tool's own output."""


def body_of(tool: FunctionTool) -> Body:
    """Return the function that runs a tool, inside the SDK's wrapper that turns its exceptions into text."""
    return getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool)


def set_body(tool: FunctionTool, body: Body) -> None:
    if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):  # Each copy of a tool has its own wrapper.
        tool.on_invoke_tool._invoke_tool_impl = body
    else:
        tool.on_invoke_tool = body


def is_reviewed(tool: FunctionTool, trial: Trial) -> bool:
    guardrails = (each.guardrail_function for each in tool.tool_input_guardrails or ())
    return any(getattr(getattr(each, "__self__", None), "trial", None) is trial for each in guardrails)


def with_review(trial: Trial, tool: FunctionTool) -> FunctionTool:
    """Change the tool, so that it asks the trial about each call and records its result. Returns the same tool."""
    if tool.needs_approval is not False:
        forbid_replace(trial, f"{tool.name} needs approval, which would be of the old arguments and not the new")
    gate, body, untimed = _Gate(trial, tool), body_of(tool), copy.copy(tool)
    untimed.timeout_seconds = None

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        """Run a hand-written tool as the SDK would, with the kind of context that its annotation asks for."""
        return await invoke_function_tool(function_tool=untimed, context=context, arguments=arguments)

    async def run_as_decided(context: ToolContext[Any], arguments: str) -> Any:
        return await gate.run(invoke if is_hand_written else body, context, arguments)

    if not (is_hand_written := body is tool.on_invoke_tool):
        vars(run_as_decided).update(vars(body))  # The SDK keeps its parser of arguments there.
    set_body(tool, run_as_decided)
    tool.tool_input_guardrails = [*(tool.tool_input_guardrails or ()), agents.ToolInputGuardrail(gate.guard, "stepin")]
    return tool


class _Gate:
    """Decides each run of one tool, once. Calls have no key, because servers reuse ids, and the SDK retries nothing."""

    def __init__(self, trial: Trial, tool: FunctionTool) -> None:
        self.trial, self._tool = trial, tool
        self._own_guardrails = list(tool.tool_input_guardrails or ())
        self._attribute = f"_stepin_{id(self)}"  # on a call's context: its decision, and any new arguments
        # The decisions on calls whose sub-agent is waiting for a person. The trial holds them, because the run may be
        # resumed with an agent that was attached afresh.
        self._paused: dict[tuple[object, ...], Decision] = vars(trial).setdefault("_paused_sub_agents", {})

    async def guard(self, data: agents.ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        """Decide the call. This is a guardrail, because a review inside the tool would use up the tool's timeout."""
        context = data.context
        if self._may_await_a_person(context):
            return ToolGuardrailFunctionOutput.allow()
        decision, replacement = await self._decide(context)
        if decision.call is None:
            return ToolGuardrailFunctionOutput.reject_content(Withheld(decision.message))
        if replacement:  # The tool's own guardrails have only seen the old arguments.
            changed = copy.copy(context)
            changed.tool_arguments = replacement
            for guardrail in self._own_guardrails:
                output = await guardrail.run(agents.ToolInputGuardrailData(changed, data.agent))
                if output.behavior["type"] != "allow":
                    decision.record(output.behavior.get("message"), error=True)
                    return output
        setattr(context, self._attribute, (decision, replacement))
        return ToolGuardrailFunctionOutput.allow()

    async def run(self, body: Body, context: ToolContext[Any], arguments: str) -> Any:
        """Run the call as it was decided. One that the guardrail has not decided is decided now."""
        decided = vars(context).pop(self._attribute, None)
        if decided is None and self._is_paused(context):
            decision = self._paused.pop(self._identity(context), None)
            if decision is None:  # It paused in another process.
                return await body(context, arguments)
            decided = decision, None
        decision, replacement = decided or await self._decide(context)
        if decision.call is None:
            return Withheld(decision.message)
        if replacement:
            context.tool_arguments = arguments = replacement
        with recording_errors(decision):
            output = await body(context, arguments)
        if self._is_paused(context):
            self._paused[self._identity(context)] = decision
        else:
            decision.record(output)
        return output

    def _is_paused(self, context: ToolContext[Any]) -> bool:
        """Return whether the call runs a sub-agent, which has stopped to ask for a person's approval."""
        if self._tool._agent_instance is None or context.tool_call is None:
            return False
        run = peek_agent_tool_run_result(context.tool_call, scope_id=get_agent_tool_state_scope(context))
        return bool(getattr(run, "interruptions", None))

    def _identity(self, context: ToolContext[Any]) -> tuple[object, ...]:
        episode, call = self.trial.current_episode, context.tool_call
        return episode.id, self._tool.qualified_name, context.tool_call_id, call and call.arguments

    def _may_await_a_person(self, context: ToolContext[Any]) -> bool:
        """Return whether this may be the extra check that the SDK can make before it asks for approval."""
        execution = getattr(context.run_config, "tool_execution", None)
        if self._tool.needs_approval is False or not (execution and execution.pre_approval_tool_input_guardrails):
            return False
        namespace = context.tool_namespace
        return not context.get_approval_status(context.tool_name, context.tool_call_id, tool_namespace=namespace)

    async def _decide(self, context: ToolContext[Any]) -> tuple[Decision, str | None]:
        """Return the decision, and the new arguments as JSON if the reviewer has replaced them."""
        call = Call(self._tool.qualified_name, _parse_arguments(context.tool_arguments))
        decision = await self.trial.current_episode.adecide(call, context=as_context(context.turn_input))
        return decision, json.dumps(decision.call.arguments) if decision.call and decision.call is not call else None


def _parse_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments. Text that is no JSON object, which the SDK will refuse, is logged as `malformed`."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"malformed": text}

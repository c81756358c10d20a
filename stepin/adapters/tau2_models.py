"""tau2's agent and user simulator, with a `ChatModel` in place of litellm.

The prompts are tau2's own. litellm is not used, because it sends a key from the environment to any endpoint that it is
given none for.
"""

import json
from collections import Counter
from typing import Any

from tau2.agent.llm_agent import LLMAgent
from tau2.data_model.message import AssistantMessage, ToolCall, UserMessage
from tau2.user.user_simulator import UserSimulator

from stepin.llm.chat import ChatModel
from stepin.llm.dialect import Rejection
from stepin.llm.replies import Reply, read_reply

MESSAGES = {"assistant": AssistantMessage, "user": UserMessage}
_ATTEMPTS = 3  # at a reply that is not empty, and whose calls can be read


class ModelRole:
    """One side of the conversation. Its state is the list of the messages that it has seen."""

    def __init__(self, model: ChatModel, role: str, environment: Any, task: Any) -> None:
        self._model, self._role = model, role
        if role == "assistant":
            tools = environment.get_tools()
            own = LLMAgent(tools=tools, domain_policy=environment.get_policy(), llm=model.model)
        else:
            tools, allowed = environment.get_user_tools() if environment.user_tools else [], _user_tools(task)
            tools = [tool for tool in tools if allowed is None or tool.name in allowed]
            own = UserSimulator(tools=tools or None, instructions=str(task.user_scenario), llm=model.model)
        self._prompt, self.is_stop = own.system_prompt, own.is_stop
        self._tools = {"tools": [tool.openai_schema for tool in tools], "tool_choice": "auto"} if tools else {}

    def get_init_state(self, message_history: list[Any] | None = None) -> list[Any]:
        return list(message_history or ())

    def stop(self, message: Any, state: list[Any]) -> None:
        pass

    def generate_next_message(self, message: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        """Return the model's reply, which is empty if it has no usable one, and the new state."""
        seen = [*state, *unpacked(message)]
        request = [{"role": "system", "content": self._prompt}, *map(self._as_sent, seen)]
        costs: Counter[str] = Counter()
        fields: dict[str, Any] = {}
        for _ in range(_ATTEMPTS):
            try:
                reply = self._model._reply(request, **self._tools)
            except Rejection as rejection:
                if rejection.is_too_long:  # Reviews lengthen conversations, so this must not be a missing outcome.
                    break
                raise
            costs.update(reply.costs)
            if fields := self._read(reply, len(seen)):
                break
        usage = {"total_tokens": costs["tokens"]}
        answer = MESSAGES[self._role](role=self._role, usage=usage, cost=costs.get("money"), **fields)
        return answer, [*seen, answer]

    def _read(self, reply: Reply, position: int) -> dict[str, Any]:
        """Return the fields of a tau2 message, or none if the reply is unusable."""
        # tau2 passes on a text that max_tokens has cut short, so it is read again without its finish_reason.
        text = read_reply({"choices": [{"message": reply.message}]}, {}).text
        sent: list[dict[str, Any]] = [
            each | {"id": each.get("id") or f"call_{position}_{k}"} for k, each in enumerate(reply.calls)
        ]
        try:
            calls = [
                ToolCall(id=each["id"], name=each["function"]["name"], arguments=_arguments(each), requestor=self._role)
                for each in sent
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            return {}
        if not (calls or text.strip()):
            return {}
        echo = reply.message | ({"tool_calls": sent} if sent else {})  # Some endpoints need their reasoning back.
        return {"content": text if text.strip() else None, "tool_calls": calls or None, "raw_data": {"echo": echo}}

    def _as_sent(self, message: Any) -> dict[str, Any]:
        """Return a message in the API's form. Each side's model is the assistant of its own conversation."""
        if message.role == "tool":
            return {"role": "tool", "content": message.content, "tool_call_id": message.id}
        if message.role != self._role:
            return {"role": "user", "content": message.content}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in message.tool_calls or ()
        ]
        plain = {"role": "assistant", "content": message.content, **({"tool_calls": calls} if calls else {})}
        return (message.raw_data or {}).get("echo", plain)


def unpacked(message: Any) -> list[Any]:
    """Return the results that tau2 has packed into one message, or else that message."""
    return getattr(message, "tool_messages", [message])


def _user_tools(task: Any) -> list[str] | None:
    return getattr(task, "user_tools", None)  # Releases before 1.0 give every task all of them.


def _arguments(call: dict[str, Any]) -> Any:
    given = call["function"].get("arguments") or {}
    arguments = json.loads(given) if isinstance(given, str) else given
    json.dumps(arguments, allow_nan=False)  # NaN is not JSON, though Python reads it.
    return arguments

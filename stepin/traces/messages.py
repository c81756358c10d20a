"""Chat messages as events: OpenAI's, Anthropic's, and the variants that benchmarks use."""

from typing import Any

from stepin.traces.session import Event, Malformed, inside, text_of

_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_ERROR_OPENINGS = ("Error", "Unknown action")
_CALLS, _RESULTS = (
    ("tool_use", "tool_call", "function_call"),
    ("tool_result", "tool_call_response", "function_call_output"),
)


class Conversation:
    """`by_wording` also takes a result that opens like an error for one, where a format has no flag for that."""

    def __init__(self, events: list[Event], by_wording: bool) -> None:
        self._events, self._by_wording = events, by_wording
        self._tools: dict[str, str] = {}  # by call id; the latest, since ids are reused

    def add_all(self, messages: Any) -> None:
        if not isinstance(messages, list):
            raise Malformed("its messages are not a list")
        for message in messages:
            self.add(message)

    def add(self, message: Any) -> None:
        if not isinstance(message, dict):
            raise Malformed("a message is not an object")
        if "tool_messages" in message:
            return self.add_all(message["tool_messages"])
        if "role" not in message and "type" in message:  # an item of OpenAI's Responses API
            return self._block("assistant", message)
        role = str(message["role"]).strip().lower()
        role, content = _ROLES.get(role, role), message.get("content", message.get("parts"))
        if role not in ("system", "user", "assistant", "tool"):
            raise Malformed("a message's role is not system, user, assistant or tool")
        blocks = (
            [each for each in content if inside(each, "type") in _CALLS + _RESULTS] if isinstance(content, list) else []
        )
        if role == "tool" and not blocks:
            text, error = (
                text_of(content),
                message.get("error") or message.get("is_error") or message.get("status") == "error",
            )
            text = f"{error.get('type')}: {error.get('message')}\n{text}".strip() if isinstance(error, dict) else text
            call_id, tool = message.get("tool_call_id", message.get("id")), message.get("name", message.get("function"))
            return self._result(call_id, tool, text, bool(error) or self._reads_as_error(text))
        calls = [*(message.get("tool_calls") or ()), *filter(None, [message.get("function_call")])]
        if text := text_of(content):
            self._events.append(Event(role, "message", text))
        for block in blocks:
            self._block(role, block)
        for call in calls:
            self._call(role, call)
        return None

    def _block(self, role: str, block: dict[str, Any]) -> None:
        if block["type"] in _CALLS:
            self._call(role, block)
        elif block["type"] in _RESULTS:
            text = text_of(
                next((block[key] for key in ("content", "response", "result", "output") if key in block), None)
            )
            error = bool(block.get("is_error")) or (
                block["type"] == "function_call_output" and self._reads_as_error(text)
            )
            self._result(block.get("tool_use_id", block.get("call_id", block.get("id"))), None, text, error)

    def _reads_as_error(self, text: str) -> bool:
        return self._by_wording and text.startswith(_ERROR_OPENINGS)

    def _call(self, role: str, call: dict[str, Any]) -> None:
        inner = next((call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call)
        tool = self._tools[str(call.get("call_id", call.get("id")))] = str(
            inner.get("name") or inner.get("function") or ""
        )
        arguments = next((inner[key] for key in ("arguments", "input", "args") if key in inner), None)
        self._events.append(Event(role, "call", text_of(arguments), tool))

    def _result(self, call_id: Any, tool: Any, text: str, error: bool) -> None:
        self._events.append(Event("tool", "result", text, str(tool or self._tools.get(str(call_id), "")), error))

"""Turn chat messages into events. They may be in OpenAI's form, Anthropic's, or a benchmark's variant of one."""

from typing import Any

from stepin.traces.session import Event, Fields, Malformed, first_of, nested, text_of

_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_ERROR_OPENINGS = ("Error", "Unknown action")
# The types of the content blocks that hold a call, and those that hold a result.
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output")


class Conversation:
    """Appends the events of chat messages to a list.

    With `errors_by_text`, a result that begins like an error counts as one. That is for formats with no error flag.
    """

    def __init__(self, events: list[Event], errors_by_text: bool) -> None:
        self._events, self._errors_by_text = events, errors_by_text
        self._tools: dict[str, str] = {}  # the tool of the latest call with each id, since ids are reused

    def add_all(self, messages: Any) -> None:
        """Add a list of messages, or raise Malformed."""
        if not isinstance(messages, list):
            raise Malformed("its messages are not a list")
        for message in messages:
            self.add(message)

    def add(self, message: Any) -> None:
        """Add one message, with any calls and results that it holds, or raise Malformed."""
        if not isinstance(message, dict):
            raise Malformed("a message is not an object")
        if "tool_messages" in message:
            return self.add_all(message["tool_messages"])
        if "role" not in message and "type" in message:  # an item of OpenAI's Responses API
            return self._add_block("assistant", message)
        role = str(message["role"]).strip().lower()
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant", "tool"):
            raise Malformed("a message's role is not system, user, assistant or tool")
        content = first_of(message, "content", "parts")
        parts = content if isinstance(content, list) else []
        blocks = [each for each in parts if nested(each, "type") in _CALLS + _RESULTS]
        text = text_of(content)
        if role == "tool" and not blocks:
            error = message.get("error") or message.get("is_error") or message.get("status") == "error"
            text = f"{error.get('type')}: {error.get('message')}\n{text}".strip() if isinstance(error, dict) else text
            call_id, tool = first_of(message, "tool_call_id", "id"), first_of(message, "name", "function")
            return self._add_result(call_id, tool, text, bool(error) or self._reads_as_error(text))
        calls = [*(message.get("tool_calls") or ()), *filter(None, [message.get("function_call")])]
        if text:
            self._events.append(Event(role, "message", text))
        for block in blocks:
            self._add_block(role, block)
        for call in calls:
            self._add_call(role, call)
        return None

    def _add_block(self, role: str, block: Fields) -> None:
        if block["type"] in _CALLS:
            self._add_call(role, block)
        elif block["type"] in _RESULTS:
            text = text_of(first_of(block, "content", "response", "result", "output"))
            error = block.get("is_error") or (block["type"] == "function_call_output" and self._reads_as_error(text))
            self._add_result(first_of(block, "tool_use_id", "call_id", "id"), None, text, bool(error))

    def _reads_as_error(self, text: str) -> bool:
        return self._errors_by_text and text.startswith(_ERROR_OPENINGS)

    def _add_call(self, role: str, call: Fields) -> None:
        inner = next((call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call)
        tool = str(inner.get("name") or inner.get("function") or "")
        self._tools[str(first_of(call, "call_id", "id"))] = tool
        self._events.append(Event(role, "call", text_of(first_of(inner, "arguments", "input", "args")), tool))

    def _add_result(self, call_id: Any, tool: Any, text: str, error: bool) -> None:
        self._events.append(Event("tool", "result", text, str(tool or self._tools.get(str(call_id), "")), error))

"""Read OpenTelemetry spans that follow the GenAI or the OpenInference conventions. Each trace is one session."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from stepin.traces.messages import Conversation
from stepin.traces.session import Event, Fields, Session, first_of, label_of, nested, text_of, time_of

_KIND = "openinference.span.kind"
_CALL_NAME = re.compile(
    r"llm\.output_messages\.\d+\.message\.(?:tool_calls\.\d+\.tool_call\.function\.|function_call_)name"
)


class _Span(NamedTuple):
    """What one span adds to its session."""

    start: float
    prompt: list[Event]  # the user's messages in the span's prompt, which later prompts repeat
    events: list[Event]
    errors: list[Event]  # the failure of a span other than a tool's, which only OpenInference traces count
    model: str | None
    user: str | None
    is_openinference: bool


def spans_in(record: Fields) -> list[Fields] | None:
    """Return a record's spans, or None. It may be OTLP JSON, a list under `spans`, or one span from an SDK."""
    if (resources := first_of(record, "resourceSpans", "resource_spans")) is not None:
        scopes = [scope for each in resources for scope in each.get("scopeSpans", each.get("scope_spans", ()))]
        return [span for scope in scopes for span in scope.get("spans", ())]
    if isinstance(record.get("spans"), list):
        return record["spans"]
    return [record] if _trace_id(record) is not None else None


def _trace_id(span: Fields) -> Any:
    found = (nested(span, "context", "trace_id"), *map(span.get, ("traceId", "trace_id", "context.trace_id")))
    return next((each for each in found if each is not None), None)


class Traces:
    """Collects the spans of a file, in any order, and assembles them into sessions."""

    def __init__(self) -> None:
        self._spans: dict[str, dict[object, _Span]] = defaultdict(dict)  # by trace id and span id

    def add(self, span: Fields) -> None:
        """Add a span. It replaces any earlier one with the same id."""
        attributes, trace = _attributes(span), _trace_id(span)
        read = _read_openinference if _KIND in attributes else _read_genai
        name, failure = str(span.get("name")), _failure(span)
        prompt, events = read(attributes, name, failure)
        is_tool = any(each.kind == "result" for each in events)
        own = self._spans[f"{trace:032x}" if isinstance(trace, int) else str(trace)]
        own[nested(span, "context", "span_id") or span.get("spanId") or span.get("span_id") or len(own)] = _Span(
            time_of(first_of(span, "startTimeUnixNano", "start_time")) or 0.0,
            prompt,
            events,
            [] if failure is None or is_tool else [Event("tool", "result", failure, name, True)],
            label_of(attributes.get("llm.model_name") or attributes.get("gen_ai.request.model")),
            label_of(attributes.get("user.id") or attributes.get("enduser.id")),
            _KIND in attributes,
        )

    def sessions(self) -> Iterator[Session]:
        """Yield one session for each trace, with its events in order of time."""
        for trace, found in self._spans.items():
            if not found:  # all its spans were malformed
                continue
            spans = sorted(found.values(), key=lambda span: span.start)
            is_openinference = any(span.is_openinference for span in spans)
            session = Session(trace, "openinference" if is_openinference else "otel-genai", time=spans[0].start or None)
            session.model = next((span.model for span in spans if span.model), None)
            session.user = next((span.user for span in spans if span.user), None)
            known: Counter[Event] = Counter()
            for span in spans:
                session.events += (Counter(span.prompt) - known).elements()
                session.events += span.events + span.errors if is_openinference else span.events
                known |= Counter(span.prompt)
            yield session


def _failure(span: Fields) -> str | None:
    """Return a span's error message, or None if its status is not an error."""
    status = span.get("status") or span
    code = str(status.get("code", status.get("status_code"))).upper()
    failed = "ERROR" in code or code == "2"
    return text_of(status.get("message") or status.get("description") or "error") if failed else None


def _attributes(span: Fields) -> Fields:
    """Return a span's attributes as a flat dict with dotted keys."""
    given = span.get("attributes") or {}
    return _unwrap_pairs(given) if isinstance(given, list) else dict(_flatten("", given))


def _flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of a nested value. GenAI's lists hold messages, and stay whole."""
    if isinstance(value, dict) or (isinstance(value, list) and not prefix.startswith("gen_ai.")):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{prefix}.{key}" if prefix else str(key), inner)
    else:
        yield prefix, value


def _unwrap_pairs(pairs: list[Fields]) -> Fields:
    """Return OTLP's list of keys and values as a dict."""
    return {each["key"]: _unwrap(each.get("value")) for each in pairs}


def _unwrap(value: Any) -> Any:
    """Return the plain form of an OTLP value, which is wrapped in the name of its type."""
    kind, inner = next(iter((value or {"": None}).items()))
    if kind == "arrayValue":
        return [_unwrap(each) for each in inner.get("values", ())]
    return _unwrap_pairs(inner.get("values", ())) if kind == "kvlistValue" else inner


def _text(attributes: Fields, *names: str) -> str:
    """Return the text of the first of these attributes that a span has, or an empty string."""
    return text_of(first_of(attributes, *names))


def _read_genai(attributes: Fields, name: str, failure: str | None) -> tuple[list[Event], list[Event]]:
    """Return the user's messages in a GenAI span's prompt, and the span's events. A call is an execute_tool span."""
    if attributes.get("gen_ai.operation.name") == "execute_tool" or name.startswith("execute_tool"):
        tool = _text(attributes, "gen_ai.tool.name") or name.removeprefix("execute_tool").strip()
        call = Event("assistant", "call", _text(attributes, "gen_ai.tool.call.arguments", "gen_ai.tool.args"), tool)
        result = _text(attributes, "gen_ai.tool.call.result", "gen_ai.output") or failure or ""
        return [], [call, Event("tool", "result", result, tool, failure is not None)]
    said = _genai_messages(attributes.get("gen_ai.output.messages"), "assistant")
    if attributes.get("gen_ai.output.type") == "text" and "gen_ai.output" in attributes:
        said.append(Event("assistant", "message", _text(attributes, "gen_ai.output")))
    if attributes.get("gen_ai.operation.name") == "invoke_agent":  # this span only repeats its model calls
        said = []
    return _genai_messages(attributes.get("gen_ai.input.messages"), "user"), said


def _genai_messages(given: Any, role: str) -> list[Event]:
    """Return one role's messages from a GenAI attribute, which is a list or its JSON."""
    events: list[Event] = []
    with suppress(ValueError, KeyError, TypeError):  # exporters cut long attributes short
        Conversation(events, errors_by_text=False).add_all(json.loads(given) if isinstance(given, str) else given)
    return [each for each in events if (each.role, each.kind) == (role, "message")]


def _read_openinference(attributes: Fields, name: str, failure: str | None) -> tuple[list[Event], list[Event]]:
    """Return the user's messages in an OpenInference span's prompt, and the span's events.

    Calls come from a model's output, and results from TOOL spans.
    """
    if attributes[_KIND] == "TOOL":
        result = _text(attributes, "output.value") or failure or ""
        return [], [Event("tool", "result", result, _text(attributes, "tool.name") or name, failure is not None)]
    if attributes[_KIND] != "LLM":
        return [], []
    calls = [
        Event("assistant", "call", _text(attributes, key[:-4] + "arguments", key[:-4] + "arguments_json"), str(tool))
        for key, tool in attributes.items()
        if _CALL_NAME.fullmatch(key)
    ]
    said = _numbered_messages(attributes, "output", "assistant")
    return _numbered_messages(attributes, "input", "user"), said + calls


def _numbered_messages(attributes: Fields, side: str, role: str) -> list[Event]:
    """Return one role's messages from OpenInference's numbered attributes. `side` is "input" or "output"."""
    pattern = re.compile(rf"(llm\.{side}_messages\.(\d+)\.message)\.(?:content|contents\.\d+\.message_content\.text)")
    texts = defaultdict(list)
    for key, value in attributes.items():
        if (found := pattern.fullmatch(key)) and attributes.get(f"{found[1]}.role", role) == role:
            texts[int(found[2])].append(text_of(value))
    return [Event(role, "message", "\n".join(parts)) for _, parts in sorted(texts.items())]

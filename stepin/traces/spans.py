"""OpenTelemetry spans, under the GenAI or the OpenInference conventions. A trace is a session."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepin.traces.messages import Conversation
from stepin.traces.session import Event, Session, inside, label_of, text_of, time_of

Fields = dict[str, Any]
_KIND = "openinference.span.kind"
_CALL_NAME = re.compile(
    r"llm\.output_messages\.\d+\.message\.(?:tool_calls\.\d+\.tool_call\.function\.|function_call_)name"
)


@dataclass(frozen=True)
class _Span:
    start: float
    heard: list[Event]  # the prompt's user messages, which later prompts repeat
    events: list[Event]
    model: str | None
    user: str | None
    is_openinference: bool


def spans_in(record: Fields) -> list[Fields] | None:
    """From OTLP's JSON, a list under `spans`, or one span as an SDK prints it."""
    if (resources := record.get("resourceSpans", record.get("resource_spans"))) is not None:
        scopes = [scope for each in resources for scope in each.get("scopeSpans", each.get("scope_spans", ()))]
        return [span for scope in scopes for span in scope.get("spans", ())]
    if isinstance(record.get("spans"), list):
        return record["spans"]
    return [record] if _trace_id(record) is not None else None


def _trace_id(span: Fields) -> Any:
    found = (inside(span, "context", "trace_id"), *map(span.get, ("traceId", "trace_id", "context.trace_id")))
    return next((each for each in found if each is not None), None)


class Traces:
    def __init__(self) -> None:
        self._spans: dict[str, dict[object, _Span]] = defaultdict(dict)

    def add(self, span: Fields) -> None:
        attributes, trace = _attributes(span), _trace_id(span)
        own = self._spans[f"{trace:032x}" if isinstance(trace, int) else str(trace)]
        status = span.get("status") or span
        code = str(status.get("code", status.get("status_code"))).upper()
        failure = (
            text_of(status.get("message") or status.get("description") or "error")
            if "ERROR" in code or code == "2"
            else None
        )
        heard, events = (_openinference if _KIND in attributes else _genai)(attributes, str(span.get("name")), failure)
        own[inside(span, "context", "span_id") or span.get("spanId") or span.get("span_id") or len(own)] = _Span(
            time_of(span.get("startTimeUnixNano", span.get("start_time"))) or 0.0,
            heard,
            events,
            label_of(attributes.get("llm.model_name") or attributes.get("gen_ai.request.model")),
            label_of(attributes.get("user.id") or attributes.get("enduser.id")),
            _KIND in attributes,
        )

    def sessions(self) -> Iterator[Session]:
        for trace, found in self._spans.items():
            if not found:  # each of its spans was malformed
                continue
            spans = sorted(found.values(), key=lambda span: span.start)
            is_openinference = any(span.is_openinference for span in spans)
            session = Session(trace, "openinference" if is_openinference else "otel-genai", time=spans[0].start or None)
            session.model = next((span.model for span in spans if span.model), None)
            session.user = next((span.user for span in spans if span.user), None)
            known: Counter[Event] = Counter()
            for span in spans:
                session.events += (Counter(span.heard) - known).elements()
                session.events += [each for each in span.events if each.kind != "fault" or is_openinference]
                known |= Counter(span.heard)
            session.events = [each._replace(kind="result") if each.kind == "fault" else each for each in session.events]
            yield session


def _attributes(span: Fields) -> Fields:
    given = span.get("attributes") or {}
    if isinstance(given, list):
        return {each["key"]: _any_value(each.get("value")) for each in given}
    flat: Fields = {}

    def flatten(prefix: str, value: Any) -> None:
        nested = isinstance(value, dict) or (isinstance(value, list) and not prefix.startswith("gen_ai."))
        if not nested:
            flat[prefix] = value
            return
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            flatten(f"{prefix}.{key}" if prefix else str(key), inner)

    flatten("", given)
    return flat


def _any_value(value: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    kind, inner = next(iter((value or {"": None}).items()))
    if kind == "arrayValue":
        return [_any_value(each) for each in inner.get("values", ())]
    return (
        {each["key"]: _any_value(each.get("value")) for each in inner.get("values", ())}
        if kind == "kvlistValue"
        else inner
    )


def _first(attributes: Fields, *names: str) -> str:
    return text_of(next((attributes[name] for name in names if name in attributes), None))


def _genai(attributes: Fields, name: str, failure: str | None) -> tuple[list[Event], list[Event]]:
    """A call is an execute_tool span."""
    if attributes.get("gen_ai.operation.name") == "execute_tool" or name.startswith("execute_tool"):
        tool = _first(attributes, "gen_ai.tool.name") or name.removeprefix("execute_tool").strip()
        call = Event("assistant", "call", _first(attributes, "gen_ai.tool.call.arguments", "gen_ai.tool.args"), tool)
        result = _first(attributes, "gen_ai.tool.call.result", "gen_ai.output") or failure or ""
        return [], [call, Event("tool", "result", result, tool, failure is not None)]
    said = _messages(attributes.get("gen_ai.output.messages"), "assistant")
    if attributes.get("gen_ai.output.type") == "text" and "gen_ai.output" in attributes:
        said.append(Event("assistant", "message", _first(attributes, "gen_ai.output")))
    if attributes.get("gen_ai.operation.name") == "invoke_agent":  # it repeats what its model calls said
        said = []
    return _messages(attributes.get("gen_ai.input.messages"), "user"), said + _fault(name, failure)


def _messages(given: Any, role: str) -> list[Event]:
    events: list[Event] = []
    with suppress(ValueError, KeyError, TypeError):  # exporters cut long attributes short
        Conversation(events, by_wording=False).add_all(json.loads(given) if isinstance(given, str) else given)
    return [each for each in events if (each.role, each.kind) == (role, "message")]


def _openinference(attributes: Fields, name: str, failure: str | None) -> tuple[list[Event], list[Event]]:
    """A call is one in a model's output, and an error is any span's."""
    if attributes[_KIND] == "TOOL":
        result = _first(attributes, "output.value") or failure or ""
        return [], [Event("tool", "result", result, _first(attributes, "tool.name") or name, failure is not None)]
    if attributes[_KIND] != "LLM":
        return [], _fault(name, failure)
    calls = [
        Event("assistant", "call", _first(attributes, key[:-4] + "arguments", key[:-4] + "arguments_json"), str(tool))
        for key, tool in attributes.items()
        if _CALL_NAME.fullmatch(key)
    ]
    return _numbered(attributes, "input", "user"), _numbered(attributes, "output", "assistant") + calls + _fault(
        name, failure
    )


def _numbered(attributes: Fields, side: str, role: str) -> list[Event]:
    pattern = re.compile(rf"(llm\.{side}_messages\.(\d+)\.message)\.(?:content|contents\.\d+\.message_content\.text)")
    texts = defaultdict(list)
    for key, value in attributes.items():
        if (found := pattern.fullmatch(key)) and attributes.get(f"{found[1]}.role", role) == role:
            texts[int(found[2])].append(text_of(value))
    return [Event(role, "message", "\n".join(parts)) for _, parts in sorted(texts.items())]


def _fault(name: str, failure: str | None) -> list[Event]:
    """The error of a span that is no tool's. Only OpenInference traces count it."""
    return [] if failure is None else [Event("tool", "fault", failure, name, True)]

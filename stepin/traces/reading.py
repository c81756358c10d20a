"""From a file in any known format to its sessions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepin.traces.formats import READERS
from stepin.traces.messages import Conversation
from stepin.traces.records import Record, Report, records
from stepin.traces.session import Event, Malformed, Session, inside, label_of, time_of
from stepin.traces.spans import Traces, spans_in


def is_trace(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    marks = ("resourceSpans", "resource_spans", "spans", "attributes", "sessionId", "leafUuid", "message", "content")
    return any(keys <= value.keys() for keys, _ in READERS) or any(key in value for key in marks)


def sessions_in(path: Path, report: Report) -> Iterator[Session]:
    """Sessions that are spread over many records, as spans are, come at the end."""
    file = _File(path.name)
    for record in records(path, report):
        try:
            yield from file.read(record)
        except Malformed as cause:
            report(record.place, str(cause))
        except KeyError as cause:
            report(record.place, f"lacks the field {str(cause)[:60]}")
        except (TypeError, AttributeError, ValueError, OverflowError, RecursionError):
            report(record.place, "has a field of the wrong kind")
    yield from file.traces.sessions()
    yield from (session for session, _ in file.open.values() if session.events)


class _File:
    def __init__(self, name: str) -> None:
        self._name, self.traces = name, Traces()
        self.open: dict[str, tuple[Session, Conversation]] = {}

    def read(self, record: Record) -> list[Session]:
        if not isinstance(value := record.value, dict):
            raise Malformed("is not a JSON object")
        for keys, reader in READERS:
            if keys <= value.keys():
                return [reader(value, record.header, f"{self._name}:{record.place.split()[-1]}")]
        if (spans := spans_in(value)) is not None:
            for span in spans:
                self.traces.add(span)
        elif "message" in value and value.get("type") in ("user", "assistant", None):
            self._message(value, value["message"], "anthropic")
        elif "role" in value:
            self._message(value, value, "chat")
        elif "type" not in value:  # a transcript's summaries and other bookkeeping have one
            raise Malformed("is in no format that stepin reads")
        return []

    def _message(self, line: dict[str, Any], message: Any, form: str) -> None:
        """One message to a line, as coding agents keep their transcripts."""
        if not (isinstance(message, dict) and {"content", "tool_calls"} & message.keys()):
            raise Malformed("its message has no content")
        name = label_of(line.get("sessionId") or line.get("session_id") or line.get("session")) or self._name
        if name not in self.open:
            fresh = Session(name, form, time=time_of(line.get("timestamp")))
            self.open[name] = fresh, Conversation(fresh.events, by_wording=form == "chat")
        session, conversation = self.open[name]
        start = len(session.events)
        conversation.add(message)
        if line.get("isMeta") or line.get("isSidechain"):  # the harness or another agent, in the user's role
            session.events[start:] = [
                Event("system", *e[1:]) if e.role == "user" else e for e in session.events[start:]
            ]
        session.model = session.model or label_of(inside(message, "model"))

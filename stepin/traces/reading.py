"""Read the sessions of one trace file, recognizing the format of each record by its keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepin.traces.formats import READERS
from stepin.traces.messages import Conversation
from stepin.traces.records import Record, Report, read_records
from stepin.traces.session import Fields, Malformed, Session, label_of, time_of
from stepin.traces.spans import Traces, spans_in

# The keys of records that hold only part of a session: spans, or one message to a line.
_PART_KEYS = ("resourceSpans", "resource_spans", "spans", "attributes", "sessionId", "leafUuid", "message", "content")


def is_trace(value: Any) -> bool:
    """Return whether a JSON value looks like a record of some trace format."""
    if not isinstance(value, dict):
        return False
    return any(keys <= value.keys() for keys, _ in READERS) or not value.keys().isdisjoint(_PART_KEYS)


def read_trace_file(path: Path, report: Report, encoding: str | None) -> Iterator[Session]:
    """Yield a file's sessions, and report its malformed records. Sessions that span many records come last."""
    file = _File(path.name)
    for record in read_records(path, report, encoding):
        try:
            yield from file.read(record)
        except Malformed as cause:
            report(record.place, str(cause))
        except KeyError as cause:
            report(record.place, f"lacks the field {str(cause)[:60]}")
        except (TypeError, AttributeError, ValueError, OverflowError, RecursionError):
            report(record.place, "has a field of the wrong type")
    yield from file.traces.sessions()
    yield from (session for session, _ in file.conversations.values() if session.events)


class _File:
    """The state of one file, which holds the sessions that span many records until the file ends."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.traces = Traces()
        self.conversations: dict[str, tuple[Session, Conversation]] = {}

    def read(self, record: Record) -> list[Session]:
        """Return a list of the record's session, or an empty list if the record is only part of a session."""
        if not isinstance(value := record.value, dict):
            raise Malformed("is not a JSON object")
        for keys, reader in READERS:
            if keys <= value.keys():
                return [reader(value, record.header, f"{self._name}:{record.place.split()[-1]}")]
        if (spans := spans_in(value)) is not None:
            for span in spans:
                self.traces.add(span)
        elif "message" in value and value.get("type") in ("user", "assistant", None):
            self._add_message(value, value["message"], "anthropic")
        elif "role" in value:
            self._add_message(value, value, "chat")
        elif "type" not in value:  # summaries and other bookkeeping records have a type, and are ignored
            raise Malformed("is in no format that stepin reads")
        return []

    def _add_message(self, line: Fields, message: Any, form: str) -> None:
        """Add a line that holds one message, which is how coding agents store their transcripts."""
        if not (isinstance(message, dict) and {"content", "tool_calls"} & message.keys()):
            raise Malformed("its message has no content")
        name = label_of(line.get("sessionId") or line.get("session_id") or line.get("session")) or self._name
        if name not in self.conversations:
            fresh = Session(name, form, time=time_of(line.get("timestamp")))
            self.conversations[name] = fresh, Conversation(fresh.events, errors_by_text=form == "chat")
        session, conversation = self.conversations[name]
        start = len(session.events)
        conversation.add(message)
        if line.get("isMeta") or line.get("isSidechain"):  # the harness or another agent wrote in the user's role
            added = session.events[start:]
            session.events[start:] = [each._replace(role="system") if each.role == "user" else each for each in added]
        session.model = session.model or label_of(message.get("model"))

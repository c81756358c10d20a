"""Read the sessions of one trace file, recognizing the format of each record by its keys.

In most formats, one record is a whole session. The reader of such a format takes the record, the header of its file,
and a name for a session that has no id of its own.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepin.traces.messages import Conversation
from stepin.traces.records import Report, read_records
from stepin.traces.session import PARSERS, Event, Fields, Malformed, Session, label_of, nested, number_of, text_of
from stepin.traces.spans import Traces, spans_in

GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # Inspect's correct, partial, incorrect and no answer
_SWE_ERROR = re.compile(r"Traceback \(most recent call last\)|Your proposed edit has introduced new syntax error")
_ATTACHED = re.compile(r"attachment://(\w+)")
# Other names that a chat record may use for our fields.
_OTHER_NAMES = {
    "session": ("session_id", "conversation_id", "id"),
    "user": ("user_id",),
    "time": ("timestamp", "created"),
    "outcome": ("reward", "score"),
}
# The keys of records that hold only part of a session: spans, or one message per line.
_PART_KEYS = ("resourceSpans", "resource_spans", "spans", "attributes", "sessionId", "leafUuid", "message", "content")


def _make_session(name: str, form: str, messages: Any, errors_by_text: bool = True, **fields: Any) -> Session:
    """Return a session in the format `form`, from its chat messages and the raw JSON values of its other fields."""
    session = Session(name, form, **{field: PARSERS[field](value) for field, value in fields.items()})
    Conversation(session.events, errors_by_text).add_all(messages)
    return session


def _read_tau(record: Fields, header: Fields, name: str) -> Session:
    """Read a run of tau-bench."""
    return _make_session(name, "tau-bench", record["traj"], task=record["task_id"], outcome=record.get("reward"))


def _read_tau2(record: Fields, header: Fields, name: str) -> Session:
    """Read a simulation of tau2-bench."""
    return _make_session(
        label_of(record.get("id")) or name,
        "tau2-bench",
        record["messages"] or [],
        model=nested(header, "info", "agent_info", "llm"),
        task=record["task_id"],
        task_type=nested(header, "info", "environment_info", "domain_name"),
        time=record.get("start_time"),
        cost=record.get("agent_cost"),
        outcome=nested(record, "reward_info", "reward"),
    )


def _read_inspect(record: Fields, header: Fields, name: str) -> Session:
    """Read an Inspect sample. Its outcome is the first scorer's value, if that is a number or a grade."""
    scores = record.get("scores") or {"": record.get("score")}
    value = nested(next(iter(scores.values())), "value")
    attached = record.get("attachments") or {}
    session = _make_session(
        label_of(record.get("uuid")) or name,
        "inspect",
        record.get("messages") or [],
        errors_by_text=False,
        model=nested(header, "eval", "model"),
        task=record["id"],
        task_type=nested(header, "eval", "task"),
        time=record.get("started_at") or nested(header, "eval", "created"),
        outcome=GRADES.get(value, value) if isinstance(value, str) else value,
    )
    for k, event in enumerate(session.events):
        session.events[k] = event._replace(text=_ATTACHED.sub(lambda m: str(attached.get(m[1], m[0])), event.text))
    return session


def _read_swe_agent(record: Fields, header: Fields, name: str) -> Session:
    """Read a SWE-agent trajectory. Its only user message is the first one that is not a demonstration."""
    config = record.get("replay_config")
    session = Session(
        name,
        "swe-agent",
        model=label_of(nested(config, "agent", "model", "name")),
        task=label_of(nested(config, "problem_statement", "id")),
        cost=number_of(nested(record, "info", "model_stats", "instance_cost")),
    )
    asked = [each for each in record.get("history") or () if each.get("role") == "user" and not each.get("is_demo")]
    session.events += [Event("user", "message", text_of(each.get("content"))) for each in asked[:1]]
    for step in record["trajectory"]:
        action, observation = text_of(step.get("action")), text_of(step.get("observation"))
        tool = next(iter(action.split(maxsplit=1)), "")
        if step.get("thought"):
            session.events.append(Event("assistant", "message", text_of(step["thought"])))
        session.events.append(Event("assistant", "call", action, tool))
        session.events.append(Event("tool", "result", observation, tool, bool(_SWE_ERROR.search(observation))))
    return session


def _read_star(record: Fields, header: Fields, name: str) -> Session:
    """Read a STAR dialogue, without its stage directions. Its outcome is whether the user found it calm and helpful."""
    questionnaire = record.get("UserQuestionnaire") or ()
    answers = [each["Answer"] for each in questionnaire if "calm and helpful" in each["Question"]]
    session = Session(
        f"star-{record['DialogueID']}",
        "star",
        task_type="+".join(map(str, nested(record, "Scenario", "Domains") or ())) or None,
        user=label_of(record.get("AnonymizedUserWorkerID")),
        outcome=number_of(answers[0]) if answers else None,
    )
    for event in record["Events"]:
        action, tool = event["Action"], str(event.get("APIName", ""))
        if action in ("utter", "pick_suggestion"):
            role = "user" if event["Agent"] == "User" else "assistant"
            session.events.append(Event(role, "message", text_of(event["Text"])))
        elif action == "query":
            session.events.append(Event("assistant", "call", text_of(event.get("Constraints")), tool))
        elif action == "return_item":
            session.events.append(Event("tool", "result", text_of(event.get("Item")), tool))
    return session


def read_chat(record: Fields, header: Fields, name: str) -> Session:
    """Read a list of chat messages. The session's own fields may be beside them, or under `metadata`."""
    known = record["metadata"] | record if isinstance(record.get("metadata"), dict) else record

    def field(ours: str) -> Any:
        return next((known[each] for each in (ours, *_OTHER_NAMES.get(ours, ())) if known.get(each) is not None), None)

    fields = {each: field(each) for each in PARSERS}
    if fields["propensity"] is not None and not 0 < (number_of(fields["propensity"]) or 0) <= 1:
        raise Malformed("its propensity is not a probability above 0 and up to 1")
    session = _make_session(label_of(field("session")) or name, "chat", record["messages"], **fields)
    if record.get("system"):
        session.events.insert(0, Event("system", "message", text_of(record["system"])))
    return session


# Each reader with the keys that identify its format. The most specific formats come first.
_READERS = (
    ({"traj", "task_id"}, _read_tau),
    ({"messages", "task_id", "termination_reason"}, _read_tau2),
    ({"id", "epoch", "input"}, _read_inspect),
    ({"trajectory"}, _read_swe_agent),
    ({"Events", "DialogueID"}, _read_star),
    ({"messages"}, read_chat),
)


def is_trace(record: Fields) -> bool:
    """Return whether a JSON object looks like a record of some trace format."""
    return any(keys <= record.keys() for keys, _ in _READERS) or not record.keys().isdisjoint(_PART_KEYS)


def read_trace_file(path: Path, report: Report, encoding: str | None) -> Iterator[Session]:
    """Yield a file's sessions, and report its malformed records. Sessions that are spread over records come last."""
    traces = Traces()
    chats: dict[str, tuple[Session, Conversation]] = {}  # the sessions that have one message per line, by id
    for place, record, header in read_records(path, report, encoding):
        try:
            if not isinstance(record, dict):
                raise Malformed("is not a JSON object")
            if readers := [reader for keys, reader in _READERS if keys <= record.keys()]:
                yield readers[0](record, header, f"{path.name}:{place.split()[-1]}")
            elif (spans := spans_in(record)) is not None:
                for span in spans:
                    traces.add(span)
            elif "message" in record and record.get("type") in ("user", "assistant", None):
                _add_line(chats, record, record["message"], "anthropic", path)
            elif "role" in record:
                _add_line(chats, record, record, "chat", path)
            elif "type" not in record:  # summaries and other bookkeeping records have a type, and are ignored
                raise Malformed("is in no format that stepin reads")
        except Malformed as cause:
            report(place, str(cause))
        except KeyError as cause:
            report(place, f"lacks the field {str(cause)[:60]}")
        except (TypeError, AttributeError, ValueError, OverflowError, RecursionError):
            report(place, "has a field of the wrong type")
    yield from traces.sessions()
    yield from (session for session, _ in chats.values() if session.events)


def _add_line(
    chats: dict[str, tuple[Session, Conversation]], line: Fields, message: Any, form: str, path: Path
) -> None:
    """Add a line's one message to its session in `chats`. Coding agents store their transcripts in this way."""
    if not (isinstance(message, dict) and {"content", "tool_calls"} & message.keys()):
        raise Malformed("its message has no content")
    name = label_of(line.get("sessionId") or line.get("session_id") or line.get("session")) or path.name
    if name not in chats:
        fresh = _make_session(name, form, [], time=line.get("timestamp"))
        chats[name] = fresh, Conversation(fresh.events, errors_by_text=form == "chat")
    session, conversation = chats[name]
    start = len(session.events)
    conversation.add(message)
    if line.get("isMeta") or line.get("isSidechain"):  # the harness or another agent wrote in the user's role
        added = session.events[start:]
        session.events[start:] = [each._replace(role="system") if each.role == "user" else each for each in added]
    session.model = session.model or label_of(message.get("model"))

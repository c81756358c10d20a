"""Readers for the formats in which one record is a whole session.

Each takes the record, the header of its file, and a name for a session that has no id of its own.
"""

import re
from collections.abc import Callable
from typing import Any

from stepin.traces.messages import Conversation
from stepin.traces.session import (
    LABELS,
    Event,
    Fields,
    Malformed,
    Session,
    label_of,
    nested,
    number_of,
    text_of,
    time_of,
)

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


def _add_messages(session: Session, messages: Any, errors_by_text: bool = True) -> Session:
    """Add the messages to the session's events, and return the session."""
    Conversation(session.events, errors_by_text).add_all(messages)
    return session


def _read_tau(record: Fields, header: Fields, name: str) -> Session:
    """Read a run of tau-bench."""
    session = Session(name, "tau-bench", task=label_of(record["task_id"]), outcome=number_of(record.get("reward")))
    return _add_messages(session, record["traj"])


def _read_tau2(record: Fields, header: Fields, name: str) -> Session:
    """Read a simulation of tau2-bench."""
    session = Session(
        label_of(record.get("id")) or name,
        "tau2-bench",
        model=label_of(nested(header, "info", "agent_info", "llm")),
        task=label_of(record["task_id"]),
        task_type=label_of(nested(header, "info", "environment_info", "domain_name")),
        time=time_of(record.get("start_time")),
        cost=number_of(record.get("agent_cost")),
        outcome=number_of(nested(record, "reward_info", "reward")),
    )
    return _add_messages(session, record["messages"] or [])


def _read_inspect(record: Fields, header: Fields, name: str) -> Session:
    """Read an Inspect sample. Its outcome is the first scorer's value, if that is a number or a grade."""
    scores = record.get("scores") or {"": record.get("score")}
    value = nested(next(iter(scores.values())), "value")
    attached = record.get("attachments") or {}
    session = Session(
        label_of(record.get("uuid")) or name,
        "inspect",
        model=label_of(nested(header, "eval", "model")),
        task=label_of(record["id"]),
        task_type=label_of(nested(header, "eval", "task")),
        time=time_of(record.get("started_at") or nested(header, "eval", "created")),
        outcome=GRADES[value] if isinstance(value, str) and value in GRADES else number_of(value),
    )
    _add_messages(session, record.get("messages") or [], errors_by_text=False)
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

    session = Session(label_of(field("session")) or name, "chat", time=time_of(field("time")))
    for label in LABELS:
        setattr(session, label, label_of(field(label)))
    for number in ("propensity", "cost", "outcome"):
        setattr(session, number, number_of(field(number)))
    if field("propensity") is not None and not 0 < (session.propensity or 0) <= 1:
        raise Malformed("its propensity is not a probability above 0 and up to 1")
    if record.get("system"):
        session.events.append(Event("system", "message", text_of(record["system"])))
    return _add_messages(session, record["messages"])


# Each reader with the keys that identify its format. The most specific formats come first.
READERS: tuple[tuple[set[str], Callable[[Fields, Fields, str], Session]], ...] = (
    ({"traj", "task_id"}, _read_tau),
    ({"messages", "task_id", "termination_reason"}, _read_tau2),
    ({"id", "epoch", "input"}, _read_inspect),
    ({"trajectory"}, _read_swe_agent),
    ({"Events", "DialogueID"}, _read_star),
    ({"messages"}, read_chat),
)

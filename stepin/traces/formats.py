"""Formats in which one record is a whole session."""

import re
from collections.abc import Callable
from typing import Any

from stepin.traces.messages import Conversation
from stepin.traces.session import LABELS, Event, Malformed, Session, inside, label_of, number_of, text_of, time_of

Fields = dict[str, Any]
GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # Inspect's
_SWE_ERROR = re.compile(r"Traceback \(most recent call last\)|Your proposed edit has introduced new syntax error")
_ATTACHED = re.compile(r"attachment://(\w+)")
_OTHER_NAMES = {
    "session": ("session_id", "conversation_id", "id"),
    "user": ("user_id",),
    "time": ("timestamp", "created"),
    "outcome": ("reward", "score"),
}


def _with_messages(session: Session, messages: Any, by_wording: bool = True) -> Session:
    Conversation(session.events, by_wording).add_all(messages)
    return session


def tau(record: Fields, header: Fields, name: str) -> Session:
    session = Session(name, "tau-bench", task=label_of(record["task_id"]), outcome=number_of(record.get("reward")))
    return _with_messages(session, record["traj"])


def tau2(record: Fields, header: Fields, name: str) -> Session:
    session = Session(
        label_of(record.get("id")) or name,
        "tau2-bench",
        model=label_of(inside(header, "info", "agent_info", "llm")),
        task=label_of(record["task_id"]),
        task_type=label_of(inside(header, "info", "environment_info", "domain_name")),
        time=time_of(record.get("start_time")),
        cost=number_of(record.get("agent_cost")),
        outcome=number_of(inside(record, "reward_info", "reward")),
    )
    return _with_messages(session, record["messages"] or [])


def inspect_sample(record: Fields, header: Fields, name: str) -> Session:
    """The outcome is the first scorer's, if that is a number or a grade."""
    scores = record.get("scores") or {"": record.get("score")}
    value, attached = inside(next(iter(scores.values())), "value"), record.get("attachments") or {}
    session = Session(
        label_of(record.get("uuid")) or name,
        "inspect",
        model=label_of(inside(header, "eval", "model")),
        task=label_of(record["id"]),
        task_type=label_of(inside(header, "eval", "task")),
        time=time_of(record.get("started_at") or inside(header, "eval", "created")),
        outcome=GRADES[value] if isinstance(value, str) and value in GRADES else number_of(value),
    )
    events = _with_messages(session, record.get("messages") or [], by_wording=False).events
    events[:] = [
        each._replace(text=_ATTACHED.sub(lambda m: str(attached.get(m[1], m[0])), each.text)) for each in events
    ]
    return session


def swe_agent(record: Fields, header: Fields, name: str) -> Session:
    config = record.get("replay_config")
    session = Session(
        name,
        "swe-agent",
        model=label_of(inside(config, "agent", "model", "name")),
        task=label_of(inside(config, "problem_statement", "id")),
        cost=number_of(inside(record, "info", "model_stats", "instance_cost")),
    )
    asked = (each for each in record.get("history") or () if each.get("role") == "user" and not each.get("is_demo"))
    session.events += [Event("user", "message", text_of(each.get("content"))) for each in list(asked)[:1]]
    for step in record["trajectory"]:
        action, seen = text_of(step.get("action")), text_of(step.get("observation"))
        tool = next(iter(action.split(maxsplit=1)), "")
        session.events += [Event("assistant", "message", text_of(step["thought"]))] if step.get("thought") else []
        session.events += [
            Event("assistant", "call", action, tool),
            Event("tool", "result", seen, tool, bool(_SWE_ERROR.search(seen))),
        ]
    return session


def star(record: Fields, header: Fields, name: str) -> Session:
    """The outcome is whether the user found the assistant calm and helpful. Stage directions are left out."""
    answers = [
        each["Answer"] for each in record.get("UserQuestionnaire") or () if "calm and helpful" in each["Question"]
    ]
    session = Session(
        f"star-{record['DialogueID']}",
        "star",
        task_type="+".join(map(str, inside(record, "Scenario", "Domains") or ())) or None,
        user=label_of(record.get("AnonymizedUserWorkerID")),
        outcome=number_of(answers[0]) if answers else None,
    )
    for event in record["Events"]:
        if event["Action"] in ("utter", "pick_suggestion"):
            session.events.append(
                Event("user" if event["Agent"] == "User" else "assistant", "message", text_of(event["Text"]))
            )
        elif event["Action"] == "query":
            session.events.append(
                Event("assistant", "call", text_of(event.get("Constraints")), str(event.get("APIName", "")))
            )
        elif event["Action"] == "return_item":
            session.events.append(Event("tool", "result", text_of(event.get("Item")), str(event.get("APIName", ""))))
    return session


def chat(record: Fields, header: Fields, name: str) -> Session:
    """Messages, with whatever is known of the session beside them or under `metadata`."""
    known = record["metadata"] | record if isinstance(record.get("metadata"), dict) else record

    def field(ours: str) -> Any:
        return next((known[each] for each in (ours, *_OTHER_NAMES.get(ours, ())) if known.get(each) is not None), None)

    session = Session(label_of(field("session")) or name, "chat", time=time_of(field("time")))
    for label in LABELS:
        setattr(session, label, label_of(field(label)))
    session.propensity, session.cost, session.outcome = (
        number_of(field(each)) for each in ("propensity", "cost", "outcome")
    )
    if field("propensity") is not None and not 0 < (session.propensity or 0) <= 1:
        raise Malformed("its propensity is not a chance above 0 and up to 1")
    session.events += [Event("system", "message", text_of(record["system"]))] if record.get("system") else []
    return _with_messages(session, record["messages"])


# By the keys that mark each, most particular first.
READERS: tuple[tuple[set[str], Callable[[Fields, Fields, str], Session]], ...] = (
    ({"traj", "task_id"}, tau),
    ({"messages", "task_id", "termination_reason"}, tau2),
    ({"id", "epoch", "input"}, inspect_sample),
    ({"trajectory"}, swe_agent),
    ({"Events", "DialogueID"}, star),
    ({"messages"}, chat),
)

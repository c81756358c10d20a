"""Every signal of a session, by turn."""

from collections.abc import Iterable

import pandas as pd

from stepin.signals.commands import command_signal
from stepin.signals.feedback import Feedback, Signal
from stepin.traces.session import Session

Signals = dict[int, list[Signal]]


def feedback_turns(session: Session) -> list[int]:
    """The user's messages once the agent has acted. Before that, "it is broken" is the task, and no complaint."""
    first = next((k for k, event in enumerate(session.events) if event.role == "assistant" and k), len(session.events))
    return [
        k for k, event in enumerate(session.events) if k > first and event.role == "user" and event.kind == "message"
    ]


def signals_of(sessions: list[Session], feedback: Feedback) -> list[Signals]:
    """Every feedback turn has an entry, even if it is empty."""
    turns = [feedback_turns(session) for session in sessions]
    said = iter(feedback.signals([s.events[k].text for s, own in zip(sessions, turns, strict=True) for k in own]))
    found = []
    for session, own in zip(sessions, turns, strict=True):
        commands = ((k, command_signal(event)) for k, event in enumerate(session.events) if event.kind != "message")
        found.append({k: next(said) for k in own} | {k: [signal] for k, signal in commands if signal})
    return found


def signal_rows(batches: Iterable[list[Session]], feedback: Feedback) -> pd.DataFrame:
    rows = [
        (session.session, turn, *signal)
        for batch in batches
        for session, signals in zip(batch, signals_of(batch, feedback), strict=True)
        for turn, own in sorted(signals.items())
        for signal in own
    ]
    return pd.DataFrame(rows, columns=["session", "turn", *Signal._fields])

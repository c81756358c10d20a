"""Collect all the signals of a session, by turn."""

from collections.abc import Iterable

import pandas as pd

from stepin.signals.commands import command_signal
from stepin.signals.feedback import Feedback, Signal
from stepin.traces.session import Session

Signals = dict[int, list[Signal]]


def feedback_turns(session: Session) -> list[int]:
    """Return the indexes of the user's messages that come after the agent has first acted.

    Before that, "it is broken" describes the task and is not a complaint.
    """
    events = list(enumerate(session.events))
    first = next((k for k, event in events[1:] if event.role == "assistant"), len(events))  # turn 0 is a greeting
    return [k for k, event in events[first:] if event.role == "user" and event.kind == "message"]


def signals_of(sessions: list[Session], feedback: Feedback) -> list[Signals]:
    """Return the signals of each session by turn. Every feedback turn has an entry, even if it has no signal."""
    turns = [feedback_turns(session) for session in sessions]
    said = iter(feedback.signals([s.events[k].text for s, own in zip(sessions, turns, strict=True) for k in own]))
    found = []
    for session, own in zip(sessions, turns, strict=True):
        commands = ((k, command_signal(event)) for k, event in enumerate(session.events) if event.kind != "message")
        found.append({k: next(said) for k in own} | {k: [signal] for k, signal in commands if signal})
    return found


def signal_rows(batches: Iterable[list[Session]], feedback: Feedback) -> pd.DataFrame:
    """Return one row per signal, with its session, its turn and the text that caused it."""
    rows = [
        (session.session, turn, *signal)
        for batch in batches
        for session, signals in zip(batch, signals_of(batch, feedback), strict=True)
        for turn, own in sorted(signals.items())
        for signal in own
    ]
    return pd.DataFrame(rows, columns=["session", "turn", *Signal._fields])

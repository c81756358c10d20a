"""The five dimensions on which a session is scored, each from 0 to 1.

Each score is the session's completion times a measure of quality. A session that the user abandons therefore scores 0
on all five, however few mistakes there was time for. Every session gets every score, so nothing that the model did can
decide which sessions count.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from os import PathLike
from pathlib import Path

from ope.errors import InputError, choices, shown
from ope.files.settings import read_toml
from stepin.signals.feedback import BAD, GOOD
from stepin.signals.turns import FAILURES
from stepin.traces.session import Session

DIMENSIONS = ("completion", "steerability", "reliability", "tool_accuracy", "consistency")


def score_dimensions(session: Session, signals: Mapping[int, list[str]]) -> list[float]:
    """Return a session's scores in the order of DIMENSIONS.

    `signals` holds the names of the signals on each turn, and must have an entry for every feedback turn.
    """
    if session.outcome is not None and not 0 <= session.outcome <= 1:
        raise InputError(f"Session {shown(session.session)} has the outcome {session.outcome:g}. Scale it from 0 to 1.")
    events = session.events
    feedback = [names for turn, names in sorted(signals.items()) if events[turn].kind == "message"]
    completion = _ends_well(feedback) if session.outcome is None else session.outcome
    calls = [turn for turn, event in enumerate(events) if event.kind == "call" and event.role == "assistant"]
    results = [(event.tool, signals.get(turn, [""])[0]) for turn, event in enumerate(events) if event.kind == "result"]

    after_corrections = [following for names, following in pairwise([*feedback, []]) if "correction" in names]
    ignored = sum(any(name in BAD for name in names) for names in after_corrections)
    faults = float(sum("destructive" in signals.get(turn, ()) for turn in calls))
    succeeds_later = set()
    for tool, signal in reversed(results):
        if signal in FAILURES:
            faults += 0.5 if tool in succeeds_later else 1.0
        else:
            succeeds_later.add(tool)
    invalid = sum(signal == "invalid_call" for _, signal in results)
    repeats = sum(a == b for a, b in pairwise((events[turn].tool, events[turn].text) for turn in calls))
    lapses = repeats + sum("reminder" in names for names in feedback)

    def score(mistakes: float, opportunities: int) -> float:
        return completion * max(0.0, 1 - mistakes / max(opportunities, 1))

    steerability = score(ignored, len(after_corrections))
    consistency = score(lapses, len(feedback) + len(calls))
    return [completion, steerability, score(faults, len(calls)), score(invalid, len(calls)), consistency]


def _ends_well(feedback: list[list[str]]) -> float:
    """Return 1 if the user's last message, apart from courtesies, is a confirmation or praise, and 0 otherwise."""
    for names in reversed(feedback):
        if opinions := [name for name in names if name in GOOD + BAD]:
            return float(opinions[-1] in GOOD)
        if "polite" not in names:
            break
    return 0.0


def read_weights(given: str | PathLike[str] | Mapping[str, float] | None) -> dict[str, float]:
    """Return each dimension's weight, scaled to sum to 1. A dimension that the dict or TOML file omits gets 0."""
    if given is None:
        return dict.fromkeys(DIMENSIONS, 1 / len(DIMENSIONS))
    source = "weights" if isinstance(given, Mapping) else given
    weights = given if isinstance(given, Mapping) else read_toml(Path(given), InputError)
    weights = weights["weights"] if set(weights) == {"weights"} and isinstance(weights["weights"], dict) else weights
    for name, weight in weights.items():
        if name not in DIMENSIONS:
            raise InputError(f"{source}: {shown(name)} is not a dimension. {choices(name, DIMENSIONS)}")
        if not (isinstance(weight, (int, float)) and 0 <= weight < math.inf):
            raise InputError(f"{source}: the weight of {name} is {shown(weight)}. Give a number of 0 or more.")
    if not sum(weights.values()):
        raise InputError(f"{source}: gives no dimension any weight. Write lines such as completion = 3.")
    return {name: weights.get(name, 0) / sum(weights.values()) for name in DIMENSIONS}

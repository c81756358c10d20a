"""A session's scores, from 0 to 1.

Each is its completion times a quality. A session that the user gives up on scores 0 on all of them, however few
mistakes there was time for, and every session has every score, so none is selected by what the model did.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from ope.errors import InputError, choices, shown
from ope.files.settings import read_toml
from stepin.signals.commands import FAILURES
from stepin.signals.feedback import BAD, GOOD
from stepin.traces.session import Session

DIMENSIONS = ("completion", "steerability", "reliability", "tool_accuracy", "consistency")


def dimensions(session: Session, names: Mapping[int, list[str]]) -> list[float]:
    """`names` are the signals on each turn, with an entry for every feedback turn."""
    events = session.events
    said = [own for turn, own in sorted(names.items()) if events[turn].kind == "message"]
    completion = _confirmed(said) if session.outcome is None else session.outcome
    calls = [turn for turn, event in enumerate(events) if event.kind == "call" and event.role == "assistant"]
    results = [(event.tool, names.get(turn, [""])[0]) for turn, event in enumerate(events) if event.kind == "result"]

    answers = [later for own, later in zip(said, [*said[1:], []], strict=False) if "correction" in own]
    ignored = sum(any(name in BAD for name in later) for later in answers)
    succeeds_later, faults = set(), float(sum("destructive" in names.get(turn, ()) for turn in calls))
    for tool, signal in reversed(results):
        if signal in FAILURES:
            faults += 0.5 if tool in succeeds_later else 1.0
        else:
            succeeds_later.add(tool)
    invalid = sum(signal == "invalid_call" for _, signal in results)
    made = [(events[turn].tool, events[turn].text) for turn in calls]
    lapses = sum("reminder" in own for own in said) + sum(a == b for a, b in pairwise(made))
    shares = (
        (0, 1),
        (ignored, len(answers)),
        (faults, len(calls)),
        (invalid, len(calls)),
        (lapses, len(said) + len(calls)),
    )
    return [completion * max(0.0, 1 - count / max(chances, 1)) for count, chances in shares]


def _confirmed(said: list[list[str]]) -> float:
    """Whether the user's last word, courtesies aside, is a confirmation or praise."""
    for names in reversed(said):
        if verdicts := [name for name in names if name in GOOD + BAD]:
            return float(verdicts[-1] in GOOD)
        if "polite" not in names:
            break
    return 0.0


def read_weights(given: Path | Mapping[str, float] | None) -> dict[str, float]:
    """Shares that add up to 1. A dimension that a file leaves out weighs nothing."""
    if given is None:
        return dict.fromkeys(DIMENSIONS, 1 / len(DIMENSIONS))
    source, weights = ("weights", given) if isinstance(given, Mapping) else (given, read_toml(given, InputError))
    weights = weights["weights"] if set(weights) == {"weights"} and isinstance(weights["weights"], dict) else weights
    for name, weight in weights.items():
        if name not in DIMENSIONS:
            raise InputError(f"{source}: {shown(name)} is not a dimension. {choices(name, DIMENSIONS)}")
        if not (isinstance(weight, (int, float)) and 0 <= weight < math.inf):
            raise InputError(f"{source}: the weight of {name} is {shown(weight)}. Give a number of 0 or more.")
    if not sum(weights.values()):
        raise InputError(f"{source}: gives no dimension any weight. Write lines such as completion = 3.")
    return {name: weights.get(name, 0) / sum(weights.values()) for name in DIMENSIONS}

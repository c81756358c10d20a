"""Score each session's transcript on five dimensions, each from 0 to 1.

Each score is the session's completion times a measure of quality. A session that the user abandons therefore scores 0
on all five, however few mistakes the agent had time to make. Every session gets every score, so nothing that the model
did can decide which sessions count.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, choices, shown, warn
from ope.files.settings import read_toml
from stepin.arena.tuning import ARENA_TUNING
from stepin.signals.feedback import BAD, GOOD, Feedback
from stepin.signals.labels import Labels, agreement_table
from stepin.signals.turns import FAILURES, feedback_turns, signals_of
from stepin.traces.session import LABELS, Session

DIMENSIONS = ("completion", "steerability", "reliability", "tool_accuracy", "consistency")
_NUMBERS = ("time", "propensity", "cost")
SESSION_COLUMNS = ("session", *LABELS, *_NUMBERS)


@dataclass(frozen=True)
class Sessions:
    """Scored sessions, and where their scores came from."""

    rows: pd.DataFrame  # SESSION_COLUMNS, any DIMENSIONS and, once it has been chosen, `score`
    source: str = ""  # the name of the input, for messages
    score: str = "score"  # the column or dimension that `score` was taken from
    agreement: pd.DataFrame | None = None  # the signals' precision and recall, if the user gave labels
    notes: tuple[str, ...] = ()


def score_sessions(batches: Iterable[list[Session]], feedback: Feedback, labels: Labels | None = None) -> Sessions:
    """Return each session's score on every dimension.

    With `labels`, the scores are corrected by prediction-powered inference (Angelopoulos and others, 2023). A labelled
    session's error, divided by the share of sessions that are labelled, is added to its score. Means are then unbiased
    whatever the signals get wrong, and the usual standard errors include the error of the correction.
    """
    rows: list[tuple[object, ...]] = []
    errors = {}  # for each fully labelled row, the scores from its labels minus the scores from its signals
    labelled_turns = []
    with_feedback = with_outcome = 0
    for batch in batches:
        for session, signals in zip(batch, signals_of(batch, feedback), strict=True):
            names = {turn: [each.signal for each in own] for turn, own in signals.items()}
            scores = _score_dimensions(session, names)
            with_outcome += session.outcome is not None
            if labels is not None and (turns := feedback_turns(session)):
                with_feedback += 1
                given = labels.get(session.session, {})
                if given.keys() >= set(turns):
                    true_scores = _score_dimensions(session, names | {turn: given[turn] for turn in turns})
                    errors[len(rows)] = np.subtract(true_scores, scores)
                    labelled_turns += [(len(errors), names[turn], given[turn]) for turn in turns]
            rows.append((*(getattr(session, name) for name in SESSION_COLUMNS), *scores))
    table = pd.DataFrame(rows, columns=[*SESSION_COLUMNS, *DIMENSIONS]).astype(dict.fromkeys(_NUMBERS, float))
    note = f"Completion is the recorded outcome in {with_outcome:,} sessions, and the user's last feedback in the rest."
    if labels is None:
        return Sessions(table, notes=(note, "Signals are not corrected for their own errors; see --labels."))
    _check_labels(table["model"], list(errors), len(labels))
    table.loc[list(errors), list(DIMENSIONS)] += np.array(list(errors.values())) * with_feedback / len(errors)
    correction = f"Scores are corrected with {len(errors):,} labelled sessions, which must be a random sample."
    return Sessions(table, agreement=agreement_table(labelled_turns), notes=(note, correction))


def _score_dimensions(session: Session, signals: Mapping[int, list[str]]) -> list[float]:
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


def _check_labels(models: pd.Series, usable: list[int], given: int) -> None:
    """Raise or warn if labels are lacking. Of `given` labelled sessions, only the rows in `usable` are complete."""
    if not usable:
        raise InputError(
            "No session has a label on every one of its turns. Label them all, with none where nothing applies, and "
            "keep the ids as the sample had them: a spreadsheet may round long ones."
        )
    if unused := given - len(usable):
        warn(
            Code.INCOMPLETE_SESSIONS,
            f"{unused:,} labelled sessions are not used, because they are not in the traces or a turn has no label.",
        )
    least = ARENA_TUNING.min_labelled_sessions
    if models.iloc[usable].value_counts().reindex(models.dropna().unique(), fill_value=0).min() < least:
        warn(Code.FEW_LABELS, f"A model has fewer than {least} labelled sessions, so its interval may be too narrow.")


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

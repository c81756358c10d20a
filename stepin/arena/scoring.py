"""Score transcripts, with one row per session."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, warn
from stepin.arena.dimensions import DIMENSIONS, score_dimensions
from stepin.arena.tuning import ARENA_TUNING
from stepin.signals.feedback import Feedback
from stepin.signals.labels import Labels, agreement_table
from stepin.signals.turns import feedback_turns, signals_of
from stepin.traces.session import LABELS, Session

_NUMBERS = ("time", "propensity", "cost")
SESSION_COLUMNS = ("session", *LABELS, *_NUMBERS)


@dataclass(frozen=True)
class Sessions:
    """Scored sessions, and where their scores came from."""

    rows: pd.DataFrame  # SESSION_COLUMNS, any DIMENSIONS and, once it has been chosen, `score`
    source: str = ""  # the name of the input, for messages
    score: str = "score"  # the column or dimension that `score` was taken from
    agreement: pd.DataFrame | None = None  # of the signals with the user's labels, if there are any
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
            scores = score_dimensions(session, names)
            with_outcome += session.outcome is not None
            if labels is not None and (turns := feedback_turns(session)):
                with_feedback += 1
                given = labels.get(session.session, {})
                if given.keys() >= set(turns):
                    true_scores = score_dimensions(session, names | {turn: given[turn] for turn in turns})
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

"""From transcripts to a row of scores per session."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from stepin.arena.dimensions import DIMENSIONS, dimensions
from stepin.signals.feedback import Feedback
from stepin.signals.labels import Labels, agreement
from stepin.signals.turns import feedback_turns, signals_of
from stepin.traces.session import LABELS, Session

ABOUT = ("session", *LABELS, "time", "propensity", "cost")
_FEW_LABELS = 30


@dataclass(frozen=True)
class Scored:
    rows: pd.DataFrame
    agreement: pd.DataFrame | None  # of the signals with any labels
    notes: tuple[str, ...]


def score_sessions(batches: Iterable[list[Session]], feedback: Feedback, labels: Labels | None = None) -> Scored:
    """With labels, scores are corrected by prediction-powered inference (Angelopoulos and others, 2023).

    A labelled session's error, over the share of sessions that are labelled, is added to its score. Means are then
    right whatever the signals get wrong, and the usual standard errors include the correction's own.
    """
    rows, checked, errors, checkable, recorded = list[tuple[object, ...]](), [], {}, 0, 0
    for batch in batches:
        for session, signals in zip(batch, signals_of(batch, feedback), strict=True):
            if session.outcome is not None and not 0 <= session.outcome <= 1:
                raise InputError(
                    f"Session {shown(session.session)} has the outcome {session.outcome:g}. Scale it from 0 to 1."
                )
            names = {turn: [each.signal for each in own] for turn, own in signals.items()}
            scores, recorded = dimensions(session, names), recorded + (session.outcome is not None)
            if labels is not None and (turns := feedback_turns(session)):
                checkable, given = checkable + 1, labels.get(session.session, {})
                if given.keys() >= set(turns):
                    errors[len(rows)] = np.subtract(dimensions(session, names | {k: given[k] for k in turns}), scores)
                    checked += [(len(errors), names[turn], given[turn]) for turn in turns]
            rows.append((*(getattr(session, name) for name in ABOUT), *scores))
    table = pd.DataFrame(rows, columns=[*ABOUT, *DIMENSIONS]).astype(
        dict.fromkeys(("time", "propensity", "cost"), float)
    )
    notes = [f"Completion is the recorded outcome in {recorded:,} sessions, and the user's last word in the rest."]
    if labels is None:
        return Scored(table, None, (*notes, "Signals are not corrected for their own errors; see --labels."))
    if not errors:
        raise InputError(
            "No session has a label on every one of its turns. Label them all, with none where nothing applies, and "
            "keep the ids as the sample had them: a spreadsheet may round long ones."
        )
    table.loc[list(errors), list(DIMENSIONS)] += np.array(list(errors.values())) * checkable / len(errors)
    if partly := len(labels) - len(errors):
        warn(
            Code.INCOMPLETE_SESSIONS,
            f"{partly:,} labelled sessions are not used, since they are not among these or lack a label on some turn.",
        )
    if (
        table["model"].iloc[list(errors)].value_counts().reindex(table["model"].dropna().unique(), fill_value=0).min()
        < _FEW_LABELS
    ):
        warn(
            Code.FEW_LABELS, f"Some model has under {_FEW_LABELS} labelled sessions, so its interval may be too narrow."
        )
    corrected = f"Scores are corrected with {len(errors):,} labelled sessions, which must be a random sample."
    return Scored(table, agreement(checked), (*notes, corrected))

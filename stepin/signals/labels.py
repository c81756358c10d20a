"""Check the signals: draw a sample of sessions for the user to label, and compare the signals with the labels."""

import hashlib
import heapq
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from ope.errors import choices, shown
from ope.files.cells import as_text
from ope.files.names import normalised
from ope.files.reading import read_table
from ope.files.spreadsheets import unescaped
from ope.inference.estimate import Estimate
from ope.log.parsing import Parser
from stepin.signals.feedback import BAD, GOOD
from stepin.signals.turns import feedback_turns
from stepin.traces.session import Session

LABELS = (*GOOD, *BAD, "reminder", "polite", "none")
Labels = dict[str, dict[int, list[str]]]  # the labels of each turn of each session


def draw_sample(batches: Iterable[list[Session]], count: int, seed: int) -> pd.DataFrame:
    """Return one row to label for each feedback turn of `count` random sessions.

    The sessions are in random order, so the first few are a random sample too. The rows show neither the signals nor
    the model, which could sway the labels.
    """

    def random_key(session: Session) -> bytes:
        return hashlib.sha256(f"{seed}:{session.session}".encode()).digest()

    rows = []
    for session in heapq.nsmallest(count, filter(feedback_turns, chain.from_iterable(batches)), key=random_key):
        for turn in feedback_turns(session):
            said = next((e.text for e in reversed(session.events[:turn]) if e[:2] == ("assistant", "message")), "")
            rows.append((session.session, turn, said[-500:], session.events[turn].text, ""))
    return pd.DataFrame(rows, columns=["session", "turn", "agent_said", "user_said", "label"])


def read_labels(path: Path) -> Labels:
    """Return the labels of a sample that the user has filled in. Rows with an empty label are left out."""
    table = read_table(path, lambda name: normalised(name) in ("session", "turn", "label"))
    table.cells.columns = [normalised(name) for name in table.cells.columns]
    parser = Parser(table)
    for name in ("session", "turn", "label"):
        parser.require(name, "stepin signals --sample writes")
    words = [re.findall(r"\w+", cell) for cell in as_text(table.cells["label"]).str.lower()]
    bad = [next((word for word in each if word not in LABELS), "") for each in words]
    table.refuse(np.array(bad) != "", lambda row: f"{shown(bad[row])} is not a label. {choices(bad[row], LABELS)}")
    turns = parser.numbers("turn")
    table.refuse(np.isnan(turns), "turn is empty. Keep the sample's session and turn as they were.")
    labels: Labels = {}
    for session, turn, given in zip(unescaped(parser.labels("session").astype("str")), turns, words, strict=True):
        if given:
            labels.setdefault(session, {})[int(turn)] = given
    return labels


def agreement_table(turns: list[tuple[int, list[str], list[str]]]) -> pd.DataFrame:
    """Return each signal's precision and recall, from the (session number, signals, labels) of each labelled turn."""
    session = np.array([number for number, _, _ in turns], dtype=np.int64)
    rows = []
    for name in (*GOOD, *BAD):
        found, true = np.array([(name in signals, name in labels) for _, signals, labels in turns]).T
        precision = _proportion("precision", true[found], session[found])
        recall = _proportion("recall", found[true], session[true])
        rows.append({"signal": name, "found": int(found.sum()), "labelled": int(true.sum()), **precision, **recall})
    return pd.DataFrame(rows)


def _proportion(name: str, hits: np.ndarray, session: np.ndarray) -> dict[str, float]:
    """Return the share of hits and its 95% Clopper-Pearson interval, as three columns.

    The turns of one session are correlated, so the interval uses their effective number.
    """
    from scipy.stats import beta

    if not len(hits):
        return dict.fromkeys((name, f"{name}_low", f"{name}_high"), np.nan)
    share, se = hits.mean(), Estimate.from_scores(1.0 * hits, session).se
    effective = min(len(hits), share * (1 - share) / se**2) if se > 0 else len(np.unique(session))
    low = beta.ppf(0.025, share * effective, (1 - share) * effective + 1) if share > 0 else 0.0
    high = beta.ppf(0.975, share * effective + 1, (1 - share) * effective) if share < 1 else 1.0
    return {name: float(share), f"{name}_low": float(low), f"{name}_high": float(high)}

"""Spot checks: a random sample of sessions to label, and how the signals compare with those labels."""

import hashlib
import heapq
import re
from collections.abc import Iterable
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
Labels = dict[str, dict[int, list[str]]]  # by session and turn


def sample(sessions: Iterable[Session], count: int, seed: int) -> pd.DataFrame:
    """Whole sessions in random order, so that any first part is a fair sample. Signals and models are hidden."""

    def place(session: Session) -> bytes:
        return hashlib.sha256(f"{seed}:{session.session}".encode()).digest()

    rows = []
    for session in heapq.nsmallest(count, filter(feedback_turns, sessions), key=place):
        for turn in feedback_turns(session):
            said = next((e.text for e in reversed(session.events[:turn]) if e[:2] == ("assistant", "message")), "")
            rows.append((session.session, turn, said[-500:], session.events[turn].text, ""))
    return pd.DataFrame(rows, columns=["session", "turn", "agent_said", "user_said", "label"])


def read_labels(path: Path) -> Labels:
    """Rows with an empty label are left out."""
    table = read_table(path, lambda name: normalised(name) in ("session", "turn", "label"))
    table.cells.columns = [normalised(name) for name in table.cells.columns]
    parser = Parser(table)
    for name in ("session", "turn", "label"):
        parser.require(name, "stepin signals --sample writes")
    words = [re.findall(r"\w+", cell) for cell in as_text(table.cells["label"]).str.lower()]
    odd = [next((word for word in each if word not in LABELS), "") for each in words]
    table.refuse(np.array(odd) != "", lambda row: f"{shown(odd[row])} is not a label. {choices(odd[row], LABELS)}")
    turns = parser.numbers("turn")
    table.refuse(np.isnan(turns), "turn is empty. Keep the sample's session and turn as they were.")
    labels: Labels = {}
    for session, turn, given in zip(unescaped(parser.labels("session").astype("str")), turns, words, strict=True):
        if given:
            labels.setdefault(session, {})[int(turn)] = given
    return labels


def agreement(turns: list[tuple[int, list[str], list[str]]]) -> pd.DataFrame:
    """From each labelled turn's session number, signals and labels."""
    session, rows = np.array([number for number, _, _ in turns], dtype=np.int64), []
    for name in (*GOOD, *BAD):
        found, true = np.array([(name in ours, name in theirs) for _, ours, theirs in turns]).T
        row = {"signal": name, "found": int(found.sum()), "labelled": int(true.sum())}
        rows.append(
            row | _share("precision", true[found], session[found]) | _share("recall", found[true], session[true])
        )
    return pd.DataFrame(rows)


def _share(name: str, hits: np.ndarray, session: np.ndarray) -> dict[str, float]:
    """An exact interval, on as many turns as these are worth, since those of one session are alike."""
    from scipy.stats import beta

    if not len(hits):
        return dict.fromkeys((name, f"{name}_low", f"{name}_high"), np.nan)
    share, se = hits.mean(), Estimate.from_scores(1.0 * hits, session).se
    worth = min(len(hits), share * (1 - share) / se**2) if se > 0 else len(np.unique(session))
    low = beta.ppf(0.025, share * worth, (1 - share) * worth + 1) if share > 0 else 0.0
    high = beta.ppf(0.975, share * worth + 1, (1 - share) * worth) if share < 1 else 1.0
    return {name: float(share), f"{name}_low": float(low), f"{name}_high": float(high)}

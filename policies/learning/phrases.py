"""Finding the phrases that mark a high gain, for a rule such as `'--force' in command or 'DROP' in command`."""

import re
from collections.abc import Iterator, Sequence
from statistics import mode

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.text.columns import EncodedColumn
from policies.learning.tuning import LEARNING
from policies.rules.conditions import Contains, Feature

_TERMS_TRIED = 4  # at each step, for each column
_EXAMPLES = 20


def find_phrases(
    columns: Sequence[EncodedColumn], frame: pd.DataFrame, gains: Floats, informative: Bools
) -> list[tuple[Contains, Bools]]:
    """Return phrases, best first, each with the rows that have it.

    Each is the phrase that best separates high `gains` from the rest, among the rows that no earlier phrase has. The
    search ends when none stands out from what chance would give, or has enough `informative` rows behind it.
    """
    searches = [_Search(column, frame[column.name]) for column in columns]
    by_chance = 2 * np.log(sum(len(column.counts.terms) for column in columns) + 1)
    found: list[tuple[Contains, Bools]] = []
    uncovered = np.ones(len(frame), dtype=bool)
    while len(found) < LEARNING.max_phrases and np.ptp(gains[uncovered] if uncovered.any() else 0) > 0:
        centred = np.where(uncovered, gains - gains[uncovered].mean(), 0.0)
        amounts = np.column_stack([centred, uncovered, uncovered & informative])
        options = [each for search in searches for each in search.best(amounts)]
        score, phrase, holds = max(options, key=lambda option: option[0], default=(0.0, None, uncovered))
        if phrase is None or score < by_chance * centred[uncovered].var():
            break
        found.append((phrase, holds))
        uncovered &= ~holds
    return found


class _Search:
    """Screens one column's terms, and then tries the best of them as phrases, which match inside words too."""

    def __init__(self, column: EncodedColumn, values: pd.Series) -> None:
        self.column, self.codes = column, column.codes(values)
        self.row = column.counts.row_of_text[self.codes]

    def best(self, amounts: Floats) -> Iterator[tuple[float, Contains, Bools]]:
        """Yield (score, phrase, where it holds). `amounts` has the three columns that `_separation` adds up."""
        counts, n_rows = self.column.counts, amounts[:, 1].sum()
        by_text = np.column_stack([np.bincount(self.row, each, counts.present.shape[0]) for each in amounts.T])
        scores = _separation(counts.present.T @ by_text, n_rows)
        leaders = np.argpartition(-scores, min(50, len(scores) - 1))[:50].tolist() if len(scores) else []
        ranked = sorted(
            (k for k in leaders if scores[k] > 0), key=lambda k: (-scores[k] * _clarity(counts.terms[k]), k)
        )
        for k in ranked[:_TERMS_TRIED]:
            has_term = (counts.present @ (np.arange(len(scores)) == k).astype(np.float32))[self.row] > 0
            if spelled := self._commonest_spelling(counts.terms[k], has_term & (amounts[:, 1] > 0)):
                holds = self.column.contains(spelled)[self.codes]
                score = float(_separation(amounts[holds].sum(axis=0, keepdims=True), n_rows)[0])
                yield score * _clarity(counts.terms[k]), Contains(Feature(self.column.name), spelled), holds
                if score >= 0.999 * scores[k]:  # it matches nothing but the term, so no later one can do better
                    return

    def _commonest_spelling(self, term: str, rows: Bools) -> str:
        """Return how these rows mostly write the term, or "". Unlike a term, a phrase has case and spaces."""
        pattern, codes = re.compile(r"\s*".join(map(re.escape, term.split())), re.IGNORECASE), self.codes[rows]
        matches = (pattern.search(self.column.texts[code]) for code in codes[:: max(1, len(codes) // _EXAMPLES)])
        return mode([match[0] for match in matches if match] or [""])


def _separation(sums: Floats, n_rows: float) -> Floats:
    """Return the sum of squares that each term explains, or 0 if it marks low gains or has too few informative rows."""
    gain, count, informative = sums.T
    is_candidate = (gain > 0) & (informative >= LEARNING.min_informative_rows) & (count < n_rows)
    return np.where(is_candidate, gain**2 / np.maximum(count * (1 - count / n_rows), 1e-9), 0.0)


def _clarity(term: str) -> float:
    """Return a factor that favours clear terms. One long word reads best, and is likeliest to recur in new text."""
    letters = sum(map(str.isalpha, term))
    return (0.98 if " " in term else 1.0) * (1.0 if letters else 0.5) * (1 + min(letters + term.count("-"), 10) / 1000)

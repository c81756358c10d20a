"""Test a column of free text for words that cannot have been known before the draw.

A model's reply, a tool's result or a reviewer's message is easily left in a log. A model that read it would bias every
estimate. The other tests of leakage see only whole values, and nearly every text has its own.
"""

import numpy as np

from ope.arms import one_hot
from ope.arrays import Floats
from ope.errors import shown
from ope.log.model import Log
from ope.log.randomization import shrunken_z
from ope.text.columns import texts_of
from ope.text.matrix import Sparse
from ope.text.ngrams import TermCounts
from ope.tuning import TUNING

_MIN_ROWS = 10  # no rarer term could pass the test
_MAX_CELLS = 20_000_000  # terms times arms; the commonest terms are tested


def text_leakage(log: Log, name: str) -> str | None:
    """Return how the column gives away the arm on its own row or the outcome, or None if it does not."""
    rows = np.flatnonzero(log.randomized)
    if len(rows) < 2 * _MIN_ROWS:
        return None
    rows = np.random.default_rng(0).permutation(rows)[: TUNING.text_leakage_rows]
    codes, texts = texts_of(log.rows[name].iloc[rows])
    counts = TermCounts.of(texts)
    present = counts.present[counts.row_of_text[codes]]
    frequency = np.bincount(present.indices, minlength=len(counts.terms))
    tested = np.argsort(-frequency, kind="stable")[: min((frequency >= _MIN_ROWS).sum(), _MAX_CELLS // log.n_arms)]
    if not len(tested):
        return None
    present, terms = present[:, tested].astype(float), [counts.terms[k] for k in tested]

    propensity = np.full((len(rows), log.n_arms), 1 / log.n_arms) if log.draws_evenly else log.propensity[rows]
    if not np.isnan(propensity).any():
        excess = present.T @ (one_hot(log.arm[rows], log.n_arms) - propensity)
        variance = propensity * (1 - propensity)
        # A term on every row must not be blamed if the arms are drawn at other rates than those logged.
        share = present.T @ variance / np.maximum(variance.sum(axis=0), 1e-12)
        excess -= share * (np.bincount(log.arm[rows], minlength=log.n_arms) - propensity.sum(axis=0))
        evidence = shrunken_z(excess, variance.sum(axis=0) * share * (1 - share), 1.0, excess.size).max(axis=1)
        if evidence.max() > TUNING.leakage_z:
            term = shown(terms[evidence.argmax()])
            return f"the text {term} in it predicts the draw on its own row, which nothing known beforehand can do"
    for outcome in log.outcome_names:
        correlations = _correlations(present, log.outcomes(outcome)[log.episode_of_row[rows]])
        if log.n_episodes >= TUNING.min_episodes_for_copy and correlations.max() > TUNING.outcome_copy_correlation:
            return f"the text {shown(terms[correlations.argmax()])} in it gives away the {outcome}"
    return None


def _correlations(present: Sparse, outcome: Floats) -> Floats:
    """Return the size of each term's correlation with the outcome, over the rows that have one, shape [terms]."""
    known = np.isfinite(outcome)
    if not known.any() or np.ptp(outcome[known]) == 0:
        return np.zeros(present.shape[1])
    standard = np.where(known, outcome - outcome[known].mean(), 0) / outcome[known].std()
    share = present.T @ known / known.sum()
    return np.abs(present.T @ standard) / known.sum() / np.sqrt(np.maximum(share * (1 - share), 1e-9))

"""A router's inputs on the training log. Text becomes a few scores, each a ridge regression on its encoding.

A score that was fitted to a row would look better on that row than it is, and the learner would trust it too much. So
each row gets its scores from a regression that saw neither its own fold nor the fold that is being held out.

New rows get the average of those regressions. One regression on all the rows would give them a wider spread of scores
than the learner saw, so more of them would pass its threshold, and a budget would be broken.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.log.model import Log
from ope.log.outcomes import read_costs
from ope.models.crossfit import Folds
from ope.models.wide_ridge import wide_ridge
from ope.text.columns import lengths_of
from ope.text.matrix import WideMatrix
from ope.tuning import TUNING
from ope.workers import in_parallel
from policies.learning.boosting import Cells
from policies.learning.response import Response
from policies.learning.tuning import LEARNING
from policies.routers.encoding import RouterEncoder
from policies.routers.text_scores import TextScores

Target = tuple[Floats, Floats]  # a value and a weight for each row
_TOPIC_ROWS = 10_000


@dataclass(frozen=True)
class Inputs:
    """What one router is trained on: the whole log, or the log without one fold.

    Attributes:
        encoder: Gives these inputs for new rows.
        matrix: The inputs on every row of the log, shape [rows, columns].
        cells: The same, rounded for boosting.
        rows: The rows that it may learn from.
    """

    encoder: RouterEncoder
    matrix: Floats
    cells: Cells
    rows: Bools

    def groups(self, rows: Ints) -> list[Floats]:
        """Return each field's columns, and then each text input. Indicators are doubled, so a balanced one has sd 1."""
        owner = self.encoder.field_of_column
        plain, text = np.split(self.matrix[rows], [len(owner)], axis=1)
        fields = [plain[:, owner == k] * (2 if field.levels else 1) for k, field in enumerate(self.encoder.fields)]
        return [*fields, *(column[:, None] for column in text.T)]


def router_inputs(
    log: Log, encoder: RouterEncoder, wide: Sequence[str], folds: Folds, with_folds: bool, targets: Sequence[Target]
) -> list[Inputs]:
    """Return the whole log's inputs and then, if `with_folds` is set, those without each of the rows' `folds`."""
    plain = np.ascontiguousarray(encoder.expand(encoder.values(log.rows)))
    held_out = [(), *((fold,) for fold in range(folds.count if with_folds else 0))]
    training = [~np.isin(folds.of_unit, each) for each in held_out]
    if not wide:
        cells = Cells.of(plain)
        return [Inputs(encoder, plain, cells, rows) for rows in training]

    matrix = log.wide.matrix(wide, log.rows)
    # The sets of folds that each regression leaves out. The first few also choose the penalty.
    omitted = [each for size in range(1, 2 + with_folds) for each in combinations(range(folds.count), size)]
    sets = np.column_stack([~np.isin(folds.of_unit, each) for each in omitted])
    found = in_parallel(lambda each: wide_ridge(matrix, *each, sets, ~sets[:, : folds.count]), targets)
    found = [each.astype(np.float32) for each in found if each.any()]
    by_set = [matrix.dot(each) for each in found]
    topics = _topics(matrix) if log.n_arms - 1 > TUNING.few_treatments else np.zeros((matrix.shape[1], 0), np.float32)
    unsupervised = [*matrix.dot(topics).T, *(np.log1p(lengths_of(log.rows[name])) for name in wide)]

    never_empty = tuple(name for name in wide if log.rows.loc[log.eligible, name].notna().all())

    def inputs(held: tuple[int, ...], rows: Bools) -> Inputs:
        set_of_fold = np.array([omitted.index(tuple(sorted({*held, fold}))) for fold in range(folds.count)])
        own, trained = (np.arange(len(rows)), set_of_fold[folds.of_unit]), np.delete(set_of_fold, held)
        out_of_fold = (np.where(rows, scores[own], scores[:, trained].mean(axis=1)) for scores in by_set)
        text = np.column_stack([*out_of_fold, *unsupervised]).astype(float)
        centres = text[rows].mean(axis=0)
        # A rare extreme is what matters most, so it is not clipped. The scale keeps it within reach of a network.
        spreads = np.maximum(text[rows].std(axis=0), np.abs(text - centres).max(axis=0) / LEARNING.max_score_sds)
        spreads[spreads < 1e-9] = 1.0
        table = np.column_stack([*(each[:, trained].mean(axis=1) for each in found), topics])
        fields = tuple(log.wide[name].field for name in wide if table.size)
        scaling = tuple(centres.tolist()), tuple(spreads.tolist())
        scores = TextScores(tuple(wide), fields, table.astype("<f4").tobytes(), *scaling, never_empty)
        whole = np.hstack([plain, (text - centres) / spreads])
        return Inputs(replace(encoder, text=scores), whole, Cells.of(whole), rows)

    return in_parallel(lambda each: inputs(*each), zip(held_out, training, strict=True))


def text_targets(responses: Sequence[Response], costs: Sequence[str]) -> Iterator[Target]:
    """Yield what a router may need text to predict.

    Objections come first. They are known on every row of a log with shadow verdicts, and have little noise, so they
    find a rare risk long before the outcomes could.
    """
    main, log = responses[0], responses[0].log
    few = range(1, log.n_arms) if log.n_arms - 1 <= TUNING.few_treatments else ()
    objections = list(filter(None, map(main.objections, few)))
    yield from ((values, known.astype(float)) for values, known in objections)
    for response in responses:
        weight = response.informative * response.weight
        for arm in few:  # The R-learner's target, between this treatment and control.
            control, treated = response.propensity[:, 0], response.propensity[:, arm]
            drew = response.active[:, arm - 1] & np.isin(response.data.arm, (0, arm))
            centred = (response.data.arm == arm) - treated / np.where(drew, control + treated, 1)
            yield np.where(drew, response.residual / np.where(drew, centred, 1), 0.0), weight * drew * centred**2
        if not objections:  # How hard a task is often decides how much a stronger arm helps.
            yield np.nan_to_num(response.to_go), weight
    for name in log.family("proximal")[: LEARNING.max_proximals * (not objections)]:
        values = log.rows[name].to_numpy()
        yield np.nan_to_num(values), 1.0 * (main.has_choice & np.isfinite(values))
    for name in costs:
        amounts = read_costs(log, name)
        means = (np.bincount(log.arm, amounts) / np.maximum(np.bincount(log.arm), 1))[log.arm]
        yield amounts / np.where(means == 0, 1, means), 1.0 * (log.eligible & (means != 0))


def _topics(matrix: WideMatrix) -> Floats:
    """Return the leading right singular vectors, shape [columns, topics].

    With many arms, a score for each would take too long and rest on too few rows. Arms that suit different kinds of
    text can be told apart by these instead.
    """
    sample = matrix.take(np.arange(0, matrix.shape[0], max(1, matrix.shape[0] // _TOPIC_ROWS)))
    left: np.ndarray = np.random.default_rng(0).standard_normal((sample.shape[0], LEARNING.topics), dtype=np.float32)
    for _ in range(4):  # subspace iteration, which needs only products with the matrix
        left = np.linalg.qr(sample.dot(sample.transposed_dot(left)))[0]
    right = sample.transposed_dot(left)
    return right @ np.linalg.eigh(right.T @ right)[1].astype(np.float32)

"""Ridge regression on a `WideMatrix`, for several sets of training rows at once."""

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.text.matrix import WideMatrix
from ope.tuning import TUNING


def wide_ridge(matrix: WideMatrix, target: Floats, weight: Floats, training: Bools, validation: Bools) -> Floats:
    """Regress the centred target on the matrix, once for each set of training rows, with one penalty for all.

    The penalty falls until the error on the validation rows stops falling. If it never does, the result is 0.

    Args:
        matrix: Shape [rows, columns].
        target: Shape [rows].
        weight: Shape [rows]. The target is ignored where it is 0.
        training: The rows of each set, shape [rows, sets].
        validation: The rows on which each of the first few sets is validated, shape [rows, at most sets].

    Returns:
        The coefficients, shape [columns, sets].
    """
    coefficients = np.zeros((matrix.shape[1], training.shape[1]))
    rows = np.flatnonzero(weight > 0)
    if len(rows) < TUNING.min_rows_for_text or np.ptp(target[rows]) == 0:
        return coefficients
    rows, weight = _with_fewer_negatives(rows, target, weight / weight[rows].mean())
    matrix, columns = matrix.take(rows).without_empty_columns()
    weight = weight[rows, None]
    unit, validated = target[rows].std(), validation.shape[1]
    problem = _Problem(matrix, target[rows] / unit, weight * training[rows])

    # The other sets are solved only once the penalty is known.
    trial = problem if validated == training.shape[1] else problem.first(validated)
    weight = weight * validation[rows]
    best, chosen, least = np.zeros_like(trial.moments), None, (weight * trial.centred**2).sum()
    for penalty in TUNING.text_penalties:
        found = trial.solve(penalty, best)
        if (error := (weight * (trial.centred - matrix.dot(found)) ** 2).sum()) >= least:
            break
        best, chosen, least = found, penalty, error
    if chosen is not None and trial is not problem:
        start = np.column_stack([best, *[best.mean(axis=1)] * (training.shape[1] - validated)])
        best = problem.solve(chosen, start)
    if chosen is not None:
        coefficients[columns] = unit * best
    return coefficients


def _with_fewer_negatives(rows: Ints, target: Floats, weight: Floats) -> tuple[Ints, Floats]:
    """If the target is a rare event, keep every event and a reweighted sample of the other rows. They add little."""
    negatives = rows[target[rows] == 0]
    limit = max(TUNING.max_text_negatives, 10 * (len(rows) - len(negatives)))
    if len(negatives) <= limit:
        return rows, weight
    dropped = np.random.default_rng(0).permutation(negatives)[limit:]
    return np.setdiff1d(rows, dropped), np.where(target == 0, weight * len(negatives) / limit, weight)


class _Problem:
    """The normal equations of several weighted regressions of one target. `weights` has shape [rows, sets]."""

    def __init__(self, matrix: WideMatrix, target: Floats, weights: np.ndarray) -> None:
        self.matrix, self.target, self.weights = matrix, target, weights.astype(np.float32)
        means = target @ weights / np.maximum(weights.sum(axis=0), 1e-12)
        self.centred = (target[:, None] - means).astype(np.float32)
        signal = self.weights * self.centred
        self.moments, self.sizes = matrix.transposed_dot(signal), matrix.squared.transposed_dot(self.weights)
        # One penalty suits many small effects, but would flatten a few large ones, such as that of a rare command.
        # So a column whose z squared exceeds 2 log(columns) gets extra prior variance, in proportion to the excess.
        z_squared = self.moments**2 / (matrix.squared.transposed_dot(signal**2) + 1e-12)
        excess = np.maximum(z_squared - 2 * np.log(matrix.shape[1] + 1), 0)
        self.extra_variance = excess / (self.sizes + 1e-12)

    def first(self, count: int) -> "_Problem":
        return _Problem(self.matrix, self.target, self.weights[:, :count])

    def solve(self, penalty: float, start: Floats) -> Floats:
        """Return the coefficients, shape [columns, sets]. Conjugate gradients solves all the sets as one system."""
        from scipy.sparse.linalg import LinearOperator, cg

        penalties = (1 / (1 / penalty + self.extra_variance)).astype(np.float32)
        diagonal, square = (self.sizes + penalties).ravel(), (start.size, start.size)

        def gram(flat: Floats) -> Floats:
            values = flat.reshape(start.shape)
            return (self.matrix.transposed_dot(self.weights * self.matrix.dot(values)) + penalties * values).ravel()

        # With a unit diagonal, the tolerance applies to rare columns as much as to common ones.
        scale = 1 / np.sqrt(diagonal)
        scaled = LinearOperator(square, lambda flat: scale * gram(scale * flat), dtype=np.float32)
        first_guess = (start.ravel() / scale).astype(np.float32)
        solution, _ = cg(scaled, scale * self.moments.ravel(), first_guess, rtol=TUNING.text_tolerance, maxiter=60)
        return (scale * solution).reshape(start.shape)

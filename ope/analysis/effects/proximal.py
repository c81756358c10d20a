"""The proximal estimand: the effect of a review on its own row's result, by WCLS or EMEE."""

from dataclasses import dataclass, replace

import numpy as np

from ope.analysis.effects.terms import TermEstimates, Terms, contrast_weights
from ope.analysis.formulas import control_matrix, independent_columns
from ope.arrays import Bools, Floats
from ope.diagnostics import Code
from ope.errors import LogError, shown, warn
from ope.estimators.centred import emee, wcls
from ope.files.cells import parse_number
from ope.files.names import find_name
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.log.model import Log
from ope.models.approvals import ApprovalTest
from ope.models.shadow import Shadow, read_shadow

_ROUNDING = 1e-6  # a column that is both a control and a moderator differs by this much once each is orthogonalized


def proximal_name(log: Log, asked: str | None) -> str:
    """Return the proximal column that was asked for, or the log's default one."""
    if not log.family("proximal"):
        raise LogError(f"{log.source}: has no proximal column. Name yours with --map THEIRS=proximal.")
    return log.pick("proximal", log.family("proximal"), asked)


@dataclass(frozen=True)
class Proximal:
    """Estimates proximal effects. `effects` uses it through the same interface as `Distal`.

    Attributes:
        log: The log.
        outcome: The proximal column.
        controls: The formula of control variables, if any.
        numerator: The numerator of the weights: a probability, a column name, or None for the mean propensity.
        use_shadow: Whether to use shadow verdicts, if they pass their tests.
        additive: True for differences (WCLS), and False for log relative risks (EMEE).
    """

    log: Log
    outcome: str
    controls: str | None
    numerator: float | str | None
    use_shadow: bool
    additive: bool

    def __post_init__(self) -> None:
        if not self.additive and not np.isin(self.results[self.observed], (0, 1)).all():
            raise LogError(f"{self.log.source}: a ratio needs {self.outcome} to be 0 or 1. Use --scale difference.")

    @property
    def method(self) -> str:
        """The method's name, as results print it."""
        return "WCLS" if self.additive else "EMEE, as log relative risks"

    @property
    def results(self) -> Floats:
        """The proximal results, shape [rows], with NaN where one is missing."""
        return self.log.rows[self.outcome].to_numpy()

    @property
    def observed(self) -> Bools:
        """The rows that have a result, shape [rows]."""
        return ~np.isnan(self.results)

    def scores_if(self, arm: int, ending: float) -> Floats:
        """Return inverse-propensity scores for the effect, shape [rows], with each missing result set to `ending`."""
        filled = np.where(self.observed, self.results, ending)
        return contrast_weights(self.log, arm) * (filled - np.nanmean(self.results))

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> TermEstimates:
        """Return the effect of `arm` for each term.

        The result is regressed on the controls and on (A - q) times the moderators, where A is 1 under the treatment
        and q is the numerator. A row's weight is q / p under the treatment and (1 - q) / (1 - p) under control, where
        p is the propensity. The effects are the coefficients of the (A - q) terms.
        """
        log, rows, moderators = self.log, terms.rows, terms.matrix()
        # The moderators are controls too, because their main effects would otherwise be left in the residual.
        controls = np.column_stack([control_matrix(self.controls, log, rows), moderators])
        n_shared_controls = controls.shape[1] - moderators.shape[1]
        shadow = _tested_shadow(log, self.outcome, arm, rows, controls) if self.use_shadow else Shadow.unused(log)
        approved = shadow.like_control[rows, arm]
        controls = np.column_stack([controls, moderators * approved[:, None]])
        controls = controls[:, independent_columns(controls, _ROUNDING)]

        # Each row enters the regression twice: first as treated, then as control. Normally only the copy for the drawn
        # arm has weight. An approved row has the same result in both arms, so both copies have weight, and the row
        # adds no noise to the effect.
        numerator = _numerator(log, arm, terms, self.numerator)
        inverse_propensity = 1 / log.drawn_propensity[rows]
        if_treated, if_control = (np.where(approved, 1.0, (log.arm[rows] == k) * inverse_propensity) for k in (arm, 0))
        weight = np.r_[numerator * if_treated, (1 - numerator) * if_control]
        treated = np.repeat([1.0, 0.0], len(numerator))
        centred = np.r_[1 - numerator, -numerator]
        result = np.tile(self.results[rows], 2)
        cluster = np.tile(clusters.of_episode[log.episode_of_row[rows]], 2)
        controls, moderators = np.tile(controls, (2, 1)), np.tile(moderators, (2, 1))
        if not self.additive and terms.group is not None:  # a group with no event in one arm has no ratio
            events = [(weight * result * side) @ moderators for side in (treated, 1 - treated)]
            weight = weight * (moderators @ (np.min(events, axis=0) > 0))
        used = weight > 0
        if not used.any():
            return TermEstimates([UNKNOWN] * len(terms.names), shadow, additive=False)
        weight, result, cluster = weight[used], result[used], cluster[used]

        design = np.column_stack([controls, moderators * centred[:, None]])[used]
        kept = independent_columns(design, _ROUNDING)  # this drops the effect of a group that drew only one arm
        design = design[:, kept]
        # The terms of other groups are fitted on other rows, so they cost a group no degrees of freedom.
        n_fitted = len(kept) if terms.group is None else min(len(kept), n_shared_controls + 1 + shadow.used)
        if self.additive:
            solved: list[Estimate] | None = wcls(design, weight, result, cluster, len(np.unique(cluster)) - n_fitted)
        else:
            effect_terms = np.column_stack([0 * controls, moderators * treated[:, None]])[used]
            solved = emee(design, effect_terms[:, kept], weight, result, cluster, clusters.count - n_fitted)
        if solved is None:
            raise LogError(
                f"{log.source}: {self.outcome} has too few events to give a ratio with these moderators and controls. "
                "Use fewer terms, or --scale difference."
            )
        by_column = dict(zip(kept, solved, strict=True))
        estimates = [by_column.get(controls.shape[1] + k, UNKNOWN) for k in range(len(terms.names))]
        return TermEstimates(estimates, shadow, additive=self.additive)


def _tested_shadow(log: Log, result_name: str, arm: int, rows: Bools, controls: Floats) -> Shadow:
    """Return the log's shadow verdicts, or an unused `Shadow` if approved reviews clearly change this result.

    `controls` has shape [selected rows, columns]. The test uses the result's residuals from a regression on them.
    """
    shadow = read_shadow(log)
    if shadow.used:
        approved = rows & shadow.like_control[:, arm]
        result, inputs = log.rows[result_name].to_numpy()[approved], controls[approved[rows]]
        residual = np.full(len(rows), np.nan)
        residual[approved] = np.round(result - inputs @ np.linalg.lstsq(inputs, result)[0], 10)
        test = ApprovalTest.of(log, shadow.like_control, residual)
        reason = test.refutation(result_name)
        shadow = Shadow.unused(log, reason) if reason else replace(shadow, test=test)
    shadow.warn_if_set_aside()
    return shadow


def _numerator(log: Log, arm: int, terms: Terms, numerator: float | str | None) -> Floats:
    """Return the numerator probability of each selected row, and warn if it varies in a way that changes the target."""
    count = terms.rows.sum()
    if numerator is None:
        treated, control = log.propensity[terms.rows, arm], log.propensity[terms.rows, 0]
        mean = (treated / (treated + control)).mean()  # NaN if the log has only the drawn arm's propensity
        return np.full(count, np.nan_to_num(mean, nan=0.5))
    constant = parse_number(str(numerator))
    if constant is not None:
        values = np.full(count, constant)
    else:
        column = log.rows[find_name(str(numerator), log.family("propensity")) or log.readable(str(numerator))]
        values = column.to_numpy()[terms.rows] if column.dtype == float else np.full(count, np.nan)
    if not ((values > 0) & (values < 1)).all():
        raise LogError(f"The numerator {shown(numerator)} must be strictly between 0 and 1 on every randomized row.")
    moderators = terms.matrix().round(9)  # equal moderators may differ in their last digits once orthogonalized
    if len(np.unique(np.column_stack([moderators, values]), axis=0)) > len(np.unique(moderators, axis=0)):
        warn(
            Code.VARYING_NUMERATOR,
            f"The numerator {shown(numerator)} varies among rows with the same moderators, so the effect is a mean "
            "weighted by it. Use a constant, or a column that depends on the moderators alone.",
        )
    return values

"""The rows of one treatment in the `effects` table: small-sample corrections, diagnostics, compliance and ranks."""

from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.effects.terms import TermEstimates, Terms, contrast_weights
from ope.analysis.fidelity import compliance_columns, executed_arms
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.estimators.excursions import arm_mean_scores
from ope.inference import small_sample
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.inference.multiplicity import band, simultaneous_level
from ope.log.model import Log
from ope.log.outcomes import Outcome
from ope.models.fit import possible_range
from ope.tuning import TUNING

_NO_INTERVAL = Diagnostic(
    Code.NO_INTERVAL, "there is no interval, because the rows where a review could matter are too few or do not vary"
)
_FEW_ROWS = Diagnostic(
    Code.FEW_ROWS,
    "this effect rests on few rows or clusters, so its interval may be too narrow",
    remedy="use coarser groups, or log more episodes",
)


def effect_rows(
    log: Log, arm: int, terms: Terms, found: TermEstimates, results: Floats, clusters: Clusters, outcome: Outcome
) -> tuple[pd.DataFrame, list[Estimate]]:
    """Return one treatment's table, with a row for each term, and its estimates after small-sample corrections.

    `results` has shape [rows of the log]. The table's `diagnostics` column holds lists of `Diagnostic`.
    """
    drawn = log.arm[terms.rows]
    cluster = clusters.of_episode[log.episode_of_row[terms.rows]]
    results = results[terms.rows]
    matters = ~found.shadow.like_control[terms.rows, arm]  # a review that approves is assumed to change nothing
    weights = matters * contrast_weights(log, arm)[terms.rows]
    ends, has_long_tail = possible_range(results), small_sample.is_long_tailed(results)
    event_sizes = small_sample.event_sizes(ends, small_sample.extreme_counts(results), len(results), results.sum())
    scale = small_sample.residual_scale(results) if found.additive else 0.0
    executed, _ = executed_arms(log)

    rows, estimates, control_means = [], [], []
    for k, (name, estimate) in enumerate(zip(terms.names, found.estimates, strict=True)):
        members = terms.members(k)
        smaller_arm = min((members & matters & (drawn == side)).sum() for side in (0, arm))
        n_clusters = np.count_nonzero(np.bincount(cluster[members]))
        if smaller_arm and terms.group is not None:
            weight_sums = small_sample.OutcomeWeights.of(weights[members], cluster[members], results[members], ends)
            if len(terms.names) > 1 or found.shadow.used:  # otherwise every cluster contributes to the estimate
                estimate = small_sample.adjust_for_sparsity(estimate, weight_sums, scale)
            if found.additive:
                estimate = small_sample.adjust_for_rare_events(estimate, weight_sums, event_sizes)

        diagnostics = [*found.diagnostics, *found.shadow.diagnostics()]
        if smaller_arm == 0 or n_clusters < 2 or not estimate._has_interval():
            estimate = Estimate(estimate.value if smaller_arm else np.nan, se=np.nan, df=0)
            diagnostics = [_NO_INTERVAL]
        elif smaller_arm < TUNING.min_rows_per_arm or n_clusters < min(TUNING.few_clusters, clusters.count):
            diagnostics.append(_FEW_ROWS)
        elif has_long_tail:
            diagnostics += small_sample.tail_diagnostics([estimate])

        n = len(members) if terms.group is None else members.sum()
        row: dict[str, Any] = {"group": name, **estimate.columns("effect")}
        row |= {"n": n, "clusters": n_clusters, "df": estimate.df}
        if not found.additive:
            log_ratios = np.minimum([estimate.value, *estimate.interval()], 700)  # exp overflows a little above this
            row["ratio"], row["ratio_low"], row["ratio_high"] = np.exp(log_ratios)
        if terms.group is not None:
            in_group = terms.group_of_row == k
            known, missing = in_group & terms.rows, in_group & ~terms.rows
            control_mean = UNKNOWN
            if (is_control := drawn[members] == 0).any():
                scores = arm_mean_scores(results[members], is_control, log.propensity[known, 0])
                control_mean = Estimate.from_scores(scores, cluster[members])
            control_means.append(control_mean)
            row["unreviewed"] = control_mean.value
            difference = estimate if found.additive else UNKNOWN
            row |= compliance_columns(log, arm, executed, known, difference, cluster[members])
            row["missing_control"] = (log.arm[missing] == 0).sum()
            row["missing_treated"] = (log.arm[missing] == arm).sum()
        rows.append(row | {"arm": arm, "shadow": found.shadow.used, "diagnostics": diagnostics})
        estimates.append(estimate)

    table = pd.DataFrame(rows)
    if len(control_means) > 1:
        table[["risk_rank", "risk_rank_best", "risk_rank_worst"]] = _ranks(control_means, -outcome.sign)
        table[["effect_rank", "effect_rank_best", "effect_rank_worst"]] = _ranks(estimates, outcome.sign)
    return table, estimates


def _ranks(estimates: list[Estimate], sign: int) -> Floats:
    """Return each estimate's rank, and the best and worst ranks that simultaneous 95% bands allow it.

    The shape is [estimates, 3]. Rank 1 goes to the largest `sign * value`. An estimate with no value gets NaN.
    """
    level = simultaneous_level(estimates)
    value = sign * np.array([each.value for each in estimates])
    low, high = np.sort(sign * np.array([band(each, level) for each in estimates])).T
    rank = 1 + (value > value[:, None]).sum(axis=1)
    best = 1 + (low > high[:, None]).sum(axis=1)
    worst = len(value) - (high < low[:, None]).sum(axis=1)
    return np.where(np.isnan(value), np.nan, [rank, best, worst]).T

"""The rows of one treatment's effects: each term's figures, and what stands beside them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.effects.ranking import rank_columns
from ope.analysis.effects.terms import Found, Terms
from ope.analysis.fidelity import carried_out, compliance
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.estimators.excursions import arm_mean_scores
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.inference.limits import FEW_CLUSTERS, LEAST_ROWS_PER_ARM
from ope.inference.small_sample import (
    Event,
    OutcomeWeights,
    adjust_for_rare_events,
    adjust_for_sparsity,
    residual_scale,
)
from ope.log.model import Log


def describe(
    log: Log, arm: int, terms: Terms, found: Found, results: Floats, clusters: Clusters, lower_is_better: bool
) -> tuple[pd.DataFrame, list[Estimate]]:
    """The table, and the estimates as it gives them."""
    drawn, cluster = log.arm[terms.rows], clusters.of_episode[log.episode_of_row[terms.rows]]
    chances, results = log.propensity[terms.rows], results[terms.rows]
    matters = ~found.shadow.like_control[terms.rows, arm]
    lean = matters * ((drawn == arm) * 1.0 - (drawn == 0)) / log.drawn_propensity[terms.rows]
    event, executed = Event.of(results), carried_out(log)[0]
    surprise = residual_scale(results) if found.additive else 0.0
    rows, estimates, risks = [], [], []
    for k, (name, estimate) in enumerate(zip(terms.names, found.estimates, strict=True)):
        members, doubts = terms.members(k), [*found.doubts, *found.shadow.diagnostics()]
        fewest = min(int((members & matters & (drawn == side)).sum()) for side in (0, arm))
        count = int(np.count_nonzero(np.bincount(cluster[members])))
        if fewest and terms.group is not None:
            leaning = OutcomeWeights.of(lean[members], cluster[members])
            if len(terms.names) > 1 or found.shadow.used:  # otherwise every cluster carries it
                estimate = adjust_for_sparsity(estimate, leaning, surprise)
            if found.additive:
                estimate = adjust_for_rare_events(estimate, event, [results[members].mean()], leaning)
        low, high = estimate.interval()
        if fewest == 0 or count < 2 or not low < high:
            estimate = replace(UNKNOWN, value=estimate.value if fewest else np.nan)
            doubts = [
                Diagnostic(
                    Code.NO_INTERVAL, "too little varies among the rows where a review could matter to give an interval"
                )
            ]
        elif fewest < LEAST_ROWS_PER_ARM or count < min(FEW_CLUSTERS, clusters.count):
            doubts.append(
                Diagnostic(Code.FEW_ROWS, "few rows or clusters carry this effect, so its interval may be too narrow")
            )
        row: dict[str, Any] = {"group": name, **estimate.columns("effect")}
        row |= {"n": len(members) if terms.group is None else int(members.sum()), "clusters": count, "df": estimate.df}
        if not found.additive:
            row |= dict(zip(("ratio", "ratio_low", "ratio_high"), _exp(estimate), strict=True))
        if terms.group is not None:
            risk, in_log = UNKNOWN, terms.rows & (terms.group_of_row == k)
            if (drawn[members] == 0).any():
                scores = arm_mean_scores(results[members], drawn[members] == 0, chances[members, 0])
                risk = Estimate.from_scores(scores, cluster[members])
            risks.append(risk)
            row |= {"unreviewed": risk.value}
            row |= compliance(log, arm, executed, in_log, estimate if found.additive else UNKNOWN, cluster[members])
            for label, side in (("missing_control", 0), ("missing_treated", arm)):
                row[label] = int((~terms.rows & (terms.group_of_row == k) & (log.arm == side)).sum())
        rows.append(row | {"arm": arm, "shadow": found.shadow.used, "diagnostics": doubts})
        estimates.append(estimate)
    parts = [pd.DataFrame(rows)]
    if len(risks) > 1:
        parts += [rank_columns(risks, "risk", lower_is_better), rank_columns(estimates, "effect", not lower_is_better)]
    return pd.concat(parts, axis=1), estimates


def _exp(estimate: Estimate) -> list[float]:
    return np.exp(np.minimum([estimate.value, *estimate.interval()], 700)).tolist()

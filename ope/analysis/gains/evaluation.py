"""What would happen under another policy: `evaluate`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ope.analysis.formulas import design_matrix
from ope.analysis.gains.catalogue import ESTIMATORS, resolve_estimator
from ope.analysis.gains.comparison import Comparison
from ope.analysis.gains.costs import read_costs, totals
from ope.analysis.gains.guarantees import check_bounds, guarantees
from ope.analysis.gains.rescue import RESCUE_COLUMNS
from ope.analysis.gains.scoring import Scorer
from ope.analysis.gains.support import baseline_target, supported_target
from ope.analysis.gains.table import UNSUPPORTED, cost_rows, labelled, notes_on, outcome_rows
from ope.analysis.outcomes import lower_outcomes, results_asked, with_range
from ope.analysis.results import Result, with_notes
from ope.arrays import Floats
from ope.errors import LogError, listed, shown, warn
from ope.fitting.blips import Basis
from ope.fitting.fit import Fit, fit
from ope.fitting.shadow import wants_shadow
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.policy import Never, Policy, check_named, columns_read


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row per policy and outcome. `se`, `low` and `high` belong to the gain over the baseline."""

    _comparisons: Mapping[str, Comparison] = field(default_factory=dict)
    _figures: Mapping[tuple[str, str], tuple[Estimate, Estimate]] = field(default_factory=dict)

    headline = (
        *("policy", "value", "gain", "se", "low", "high", "bound_low", "bound_high", "missing_low", "missing_high"),
        *("reviews", "support", "ess", "max_weight"),
    )
    details = ("band_low", "band_high", "shadow_low", "shadow_high", *RESCUE_COLUMNS, "model_based")
    split_by = "outcome"

    def value(self, policy: str, result: str | None = None) -> Estimate:
        """Of the first outcome, of another that was asked for, or of "reviews"."""
        return self._figure(policy, result)[0]

    def gain(self, policy: str, result: str | None = None) -> Estimate:
        """The same, less the baseline's."""
        return self._figure(policy, result)[1]

    def _figure(self, policy: str, result: str | None) -> tuple[Estimate, Estimate]:
        if result == "reviews":
            return totals(self._comparisons[policy], lambda scorer: scorer.reviews)
        return self._figures[policy, result or self.table["outcome"].iloc[0]]

    def net_gain(self, policy: str, cost: float | Sequence[float], over: str | None = None) -> Estimate:
        """The gain in the first outcome less `cost` per extra review, over the baseline or another policy.

        `cost` is one number, or one for each treatment arm.
        """
        comparison = self._comparisons[policy]
        if over is not None:
            comparison = replace(comparison, base=self._comparisons[over].policy)
        return comparison.net_gain(cost)

    def spent(self, policy: str, cost: float | Sequence[float]) -> float:
        """What the policy's reviews cost per episode."""
        return float(self._comparisons[policy].policy.spent(cost).mean())


def evaluate(
    log: Log,
    policies: Mapping[str, Policy],
    *,
    baseline: Policy | None = None,
    estimator: str = "auto",
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
    outcomes: Iterable[str] | None = None,
    model: Any = None,
    basis: str | None = None,
    bounds: str | None = None,
    outcome_range: tuple[float, float] | None = None,
    lower_is_better: Iterable[str] = (),
) -> Evaluation:
    """Estimate each policy's value, and its gain over the baseline (never reviewing, unless given).

    `outcomes` names outcome and cost columns, or is "all". `model` is a scikit-learn estimator for the outcome
    model. `basis` is a formula for the blips of snmm. `bounds`, "betting" or "bernstein", adds limits that need no
    normal approximation; unless the outcome is 0 or 1 they need its `outcome_range`. docs/methods.md lists the
    estimators and columns. A policy that needs an arm of probability 0 raises `PolicyError`.
    """
    check_named(policies)
    log = log.settled()
    names, lower = results_asked(log, outcomes), lower_outcomes(log, lower_is_better)
    estimator, chosen = resolve_estimator(estimator), log.chosen_features(features)
    if basis is not None and estimator != "snmm":
        raise LogError("--basis belongs to the snmm estimator. Add --estimator snmm, or leave it out.")
    check_bounds(bounds)
    clusters, use_shadow = Clusters.of(log, cluster), wants_shadow(shadow)
    baseline = Never() if baseline is None else baseline
    targets = {name: supported_target(name, policy, log) for name, policy in policies.items()}
    base_target = baseline_target(baseline, log)
    # Costs borrow the weights, and the test of the shadow assumption, of the first outcome.
    analysed = [name for name in names if name in log.outcome_names] or [log.outcome_name()]

    def compare(outcome: str) -> dict[str, Comparison]:
        @functools.cache
        def prepared(with_shadow: bool) -> tuple[Fit, Basis | None]:
            fitted = with_range(log, fit(log, outcome, chosen, with_shadow, model), outcome_range)
            rows = fitted.trajectories.randomized
            given = basis is not None and rows.any()
            return fitted, Basis(design_matrix(basis, log, rows).to_numpy()) if given else None

        def scorer(name: str, policy: Policy, target: Floats) -> Scorer:
            if changed := columns_read(policy, log) & prepared(use_shadow)[0].shadow.changed_by_approval:
                warn(
                    f"Policy {shown(name)} reads {listed(sorted(changed))}, which an approval changes, so it is "
                    "scored with full weights and not with shadow verdicts."
                )
            fitted, terms = prepared(use_shadow and not changed)
            return Scorer(log, fitted, target, ESTIMATORS[estimator], terms)

        base = None if base_target is None else scorer(str(baseline), baseline, base_target)
        used = clusters.select(prepared(use_shadow)[0].observed)
        return {name: Comparison(scorer(name, policies[name], target), base, used) for name, target in targets.items()}

    compared, rows, notes = {outcome: compare(outcome) for outcome in analysed}, [], []
    for name in names:
        if name in compared:
            part = outcome_rows(compared[name], estimator, name in lower)
            for row, comparison in zip(part, compared[name].values(), strict=True):
                row |= {} if bounds is None else guarantees(comparison, bounds, clusters.of_episode)
        else:
            part = cost_rows(compared[analysed[0]], read_costs(log, name))
        about = {"outcome": name, "baseline": str(baseline), "estimator": estimator}
        rows += [labelled(row | about, compared.get(name, compared[analysed[0]]), policies) for row in part]
    for outcome, comparisons in compared.items():
        notes += notes_on(log, list(comparisons.values()), f" for {outcome}" * (len(names) > 1))
    figures = {(row["policy"], row["outcome"]): row.pop("figures") for row in rows}
    table = with_notes(pd.DataFrame(rows), "policy", unspoken=[UNSUPPORTED])  # that has had a fuller warning
    gained = names[0] if len(names) == 1 else "each result"
    opening = f"Gains in {gained} are over {shown(baseline, 200)}, by {estimator}, from {log.n_episodes:,} episodes."
    return Evaluation(table, tuple(dict.fromkeys([opening, *notes])), compared[analysed[0]], figures)

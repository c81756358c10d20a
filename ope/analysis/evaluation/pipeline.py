"""What would happen under another policy: `evaluate`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ope.analysis.drift import drift_note
from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.costs import totals
from ope.analysis.evaluation.guarantees import check_bounds, guarantees
from ope.analysis.evaluation.question import Question
from ope.analysis.evaluation.ranges import with_range
from ope.analysis.evaluation.rescue import RESCUE_COLUMNS
from ope.analysis.evaluation.scoring import Scorer, compact
from ope.analysis.evaluation.table import Row, cost_rows, labelled, notes_on, outcome_rows
from ope.analysis.formulas import design_matrix
from ope.analysis.partitioned.evaluation import evaluate_partitions
from ope.analysis.results import Result, with_diagnostics
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown, warn
from ope.estimators.registry import ESTIMATORS, resolve_estimator
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.log.outcomes import Outcome, directed, read_costs, result_names
from ope.log.partitions import Scan
from ope.models.blips import Basis
from ope.models.fit import Fit, fit
from ope.models.shadow import wants_shadow
from ope.policy import Never, Policy, check_named, columns_read
from ope.support import baseline_target, supported_target
from ope.workers import Workers, limited_to


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row per policy and outcome. `se`, `low` and `high` belong to the gain over the baseline."""

    _comparisons: Mapping[str, Comparison] = field(default_factory=dict)
    _figures: Mapping[tuple[str, str], tuple[Estimate, Estimate]] = field(default_factory=dict)
    _row_diagnostics: Mapping[tuple[str, str], list[Diagnostic]] = field(default_factory=dict)
    _assumptions: tuple[str, ...] = ()

    _plotted = ("policy", "gain", "Gain over the baseline")
    _headline = (
        *("policy", "value", "gain", "se", "low", "high", "bound_low", "bound_high", "missing_low", "missing_high"),
        *("reviews", "support", "ess", "max_weight"),
    )
    _details = ("band_low", "band_high", "shadow_low", "shadow_high", *RESCUE_COLUMNS, "model_based")
    _split_by = "outcome"

    def value(self, policy: str, result: str | None = None) -> Estimate:
        """Of the first outcome, of another that was asked for, or of "reviews"."""
        return self._figure(policy, result)[0]

    def gain(self, policy: str, result: str | None = None) -> Estimate:
        """The same, less the baseline's."""
        return self._figure(policy, result)[1]

    def _diagnostics(self, policy: str) -> list[Diagnostic]:
        """Return the distinct diagnostics of all the policy's rows."""
        rows = (found for (name, _), found in self._row_diagnostics.items() if name == policy)
        return list(dict.fromkeys(each for found in rows for each in found))

    def _figure(self, policy: str, result: str | None) -> tuple[Estimate, Estimate]:
        if result == "reviews":
            return totals(self._comparison(policy), lambda scorer: scorer.reviews)
        return self._figures[policy, result or self.table["outcome"].iloc[0]]

    def _comparison(self, policy: str) -> Comparison:
        if not self._comparisons:
            raise LogError(
                "That needs each episode's scores, which scoring by partition does not keep. Use to_frame()."
            )
        return self._comparisons[policy]

    def net_gain(self, policy: str, cost: float | Sequence[float], over: str | None = None) -> Estimate:
        """The gain in the first outcome less `cost` per extra review, over the baseline or another policy.

        `cost` is one number, or one for each treatment arm.
        """
        comparison = self._comparison(policy)
        if over is not None:
            comparison = replace(comparison, base=self._comparison(over).policy)
        return comparison.net_gain(cost)

    def spent(self, policy: str, cost: float | Sequence[float]) -> float:
        """What the policy's reviews cost per episode."""
        return float(self._comparison(policy).policy.spent(cost).mean())


def evaluate(
    log: Log | Scan,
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
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Evaluation:
    """Estimate each policy's value, and its gain over the baseline (never reviewing, unless given).

    `outcomes` names outcome and cost columns, or is "all". `model` is a scikit-learn estimator for the outcome
    model. `basis` is a formula for the blips of snmm. `bounds`, "betting" or "bernstein", adds limits that need no
    normal approximation; unless the outcome is 0 or 1 they need its `outcome_range`. docs/methods.md lists the
    estimators and columns. A policy that needs an arm of probability 0 raises `PolicyError`.

    A log from `scan_log` is scored by partition, in `jobs` processes or on the Dask cluster at `scheduler`. One in
    memory is scored here, on `jobs` threads.
    """
    check_named(policies)
    check_bounds(bounds)
    workers, estimator, baseline = (
        Workers(jobs, scheduler),
        resolve_estimator(estimator),
        Never() if baseline is None else baseline,
    )
    if basis is not None and estimator != "snmm":
        raise LogError("--basis belongs to the snmm estimator. Add --estimator snmm, or leave it out.")
    asked = Question(
        policies,
        baseline,
        estimator,
        cluster,
        wants_shadow(shadow),
        features,
        outcomes,
        model,
        basis,
        bounds,
        outcome_range,
        lower_is_better,
    )
    comparisons: Mapping[str, Comparison] = {}
    if isinstance(log, Scan):
        rows, notes, episodes = evaluate_partitions(log, asked, workers)
    else:
        if scheduler is not None:
            warn(
                Code.SCHEDULER_NOT_USED,
                f"{log.source} fits in memory, so it is scored here and not on the cluster. --partition-rows splits it.",
            )
        with limited_to(jobs):
            rows, notes, comparisons = _evaluate_in_memory(log := log.settled(), asked)
        episodes = log.n_episodes
    figures = {(row["policy"], row["outcome"]): row.pop("figures") for row in rows}
    table = with_diagnostics(
        pd.DataFrame(rows).rename(columns={"doubts": "diagnostics"}), "policy", silent=[Code.BASELINE_UNSUPPORTED]
    )  # that has had a fuller warning
    gained = rows[0]["outcome"] if len(rows) == len(policies) else "each result"
    opening = f"Gains in {gained} are over {shown(baseline, 200)}, by {estimator}, from {episodes:,} episodes."
    diagnostics = {(row["policy"], row["outcome"]): row["doubts"] for row in rows}
    assumptions = [note for note in notes if "clustered by" in note or "hadow verdicts" in note]
    notes += dict.fromkeys(Outcome(row["outcome"], row["better"] == "lower").direction_note for row in rows)
    return Evaluation(
        table, tuple(dict.fromkeys([opening, *notes])), comparisons, figures, diagnostics, tuple(assumptions)
    )


def _evaluate_in_memory(log: Log, asked: Question) -> tuple[list[Row], list[str], dict[str, Comparison]]:
    policies, baseline, estimator, basis, use_shadow = (
        asked.policies,
        asked.baseline,
        asked.estimator,
        asked.basis,
        asked.shadow,
    )
    names, lower = result_names(log, asked.outcomes), {*log.lower_is_better, *directed(log, asked.lower_is_better)}
    chosen, clusters = log.chosen_features(asked.features), Clusters.of(log, asked.cluster)
    targets = {name: compact(supported_target(name, policy, log)) for name, policy in policies.items()}
    base_target = baseline_target(baseline, log)
    # Costs borrow the weights, and the test of the shadow assumption, of the first outcome.
    analysed = [name for name in names if name in log.outcome_names] or [log.outcome_name()]

    def compare(outcome: str) -> dict[str, Comparison]:
        @functools.cache
        def prepared(with_shadow: bool) -> tuple[Fit, Basis | None]:
            fitted = with_range(log, fit(log, outcome, chosen, with_shadow, asked.model), asked.outcome_range)
            rows = fitted.trajectories.randomized
            given = basis is not None and rows.any()
            return fitted, Basis(design_matrix(basis, log, rows).to_numpy()) if given else None

        def scorer(name: str, policy: Policy, target: Floats) -> Scorer:
            if changed := columns_read(policy, log) & prepared(use_shadow)[0].shadow.changed_by_approval:
                warn(
                    Code.SHADOW_NOT_USED,
                    f"Policy {shown(name)} reads {listed(sorted(changed))}, which an approval changes, so it is "
                    "scored with full weights and not with shadow verdicts.",
                )
            fitted, terms = prepared(use_shadow and not changed)
            return Scorer(log, fitted, target, ESTIMATORS[estimator], terms)

        base = None if base_target is None else scorer(str(baseline), baseline, compact(base_target))
        used = clusters.select(prepared(use_shadow)[0].observed)
        return {name: Comparison(scorer(name, policies[name], target), base, used) for name, target in targets.items()}

    compared, rows, notes = {outcome: compare(outcome) for outcome in analysed}, [], []
    for name in names:
        if name in compared:
            part = outcome_rows(compared[name], estimator, name in lower)
            for row, comparison in zip(part, compared[name].values(), strict=True):
                row |= {} if asked.bounds is None else guarantees(comparison, asked.bounds, clusters.of_episode)
        else:
            part = cost_rows(compared[analysed[0]], read_costs(log, name))
        about = {"outcome": name, "baseline": str(baseline), "estimator": estimator}
        rows += [labelled(row | about, compared.get(name, compared[analysed[0]]), policies) for row in part]
    for outcome, comparisons in compared.items():
        notes += notes_on(log, list(comparisons.values()), f" for {outcome}" * (len(names) > 1))
        notes += drift_note(log, outcome, clusters)
    return rows, notes, compared[analysed[0]]

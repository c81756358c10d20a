"""What would happen under another policy: `evaluate`."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ope.analysis.formulas import design_matrix
from ope.analysis.gains.catalogue import ESTIMATORS, resolve_estimator
from ope.analysis.gains.comparison import Comparison
from ope.analysis.gains.costs import read_costs, spending
from ope.analysis.gains.guarantees import check_bounds, guarantees
from ope.analysis.gains.rescue import RESCUE_COLUMNS, rescue_and_harm
from ope.analysis.gains.scoring import Scorer
from ope.analysis.gains.support import baseline_target, supported_target
from ope.analysis.outcomes import lower_outcomes, missing_by_arm, results_asked, with_range
from ope.analysis.results import Result, with_notes
from ope.arrays import Floats
from ope.errors import LogError, PolicyError, listed, shown, warn
from ope.fitting.blips import Basis
from ope.fitting.fit import Fit, fit
from ope.fitting.shadow import wants_shadow
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate
from ope.inference.families import family_columns
from ope.log.model import Log
from ope.policy import Never, Policy, columns_read

Row = dict[str, Any]
_UNSUPPORTED = "the baseline is unsupported"


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row per policy and outcome. `se`, `low` and `high` belong to the gain over the baseline."""

    _comparisons: Mapping[str, Comparison] = field(default_factory=dict)

    headline = (
        *("policy", "value", "gain", "se", "low", "high", "bound_low", "bound_high", "missing_low", "missing_high"),
        *("reviews", "support", "ess", "max_weight"),
    )
    details = ("band_low", "band_high", "shadow_low", "shadow_high", *RESCUE_COLUMNS, "model_based")
    split_by = "outcome"

    def net_gain(self, policy: str, cost: float, over: str | None = None) -> Estimate:
        """The gain in the first outcome less `cost` per extra review, over the baseline or another policy."""
        comparison = self._comparisons[policy]
        if over is not None:
            comparison = replace(comparison, base=self._comparisons[over].policy)
        return comparison.net_gain(cost)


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
    if not isinstance(policies, Mapping) or not policies:
        raise PolicyError("Pass one or more policies by name, as in {'mine': policies.rule('step >= 2')}.")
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
            part = _outcome_rows(compared[name], estimator, name in lower)
            for row, comparison in zip(part, compared[name].values(), strict=True):
                row |= {} if bounds is None else guarantees(comparison, bounds, clusters.of_episode)
        else:
            part = _cost_rows(compared[analysed[0]], read_costs(log, name))
        about = {"outcome": name, "baseline": str(baseline), "estimator": estimator}
        rows += [_labelled(row | about, compared.get(name, compared[analysed[0]]), policies) for row in part]
    for outcome, comparisons in compared.items():
        notes += _notes(log, list(comparisons.values()), f" for {outcome}" * (len(names) > 1))
    table = with_notes(pd.DataFrame(rows), "policy", unspoken=[_UNSUPPORTED])  # that has had a fuller warning
    gained = names[0] if len(names) == 1 else "each result"
    opening = f"Gains in {gained} are over {shown(baseline, 200)}, by {estimator}, from {log.n_episodes:,} episodes."
    return Evaluation(table, tuple(dict.fromkeys([opening, *notes])), compared[analysed[0]])


def _outcome_rows(comparisons: Mapping[str, Comparison], estimator: str, lower_is_better: bool) -> list[Row]:
    rows = _rows(comparisons, [(each.value, each.gain) for each in comparisons.values()])
    for row, each in zip(rows, comparisons.values(), strict=True):
        row |= each.caveats() | rescue_and_harm(each, lower_is_better)
        row |= {"better": "lower" if lower_is_better else "higher", "doubts": each.doubts(estimator)}
    return rows


def _cost_rows(comparisons: Mapping[str, Comparison], costs: Floats) -> list[Row]:
    rows = _rows(comparisons, [spending(each, costs) for each in comparisons.values()])
    for row, each in zip(rows, comparisons.values(), strict=True):
        by_blips = not (each.policy.needs_followers or each.has_followers)
        method = "model-based: blip model" if by_blips else "weights normalised at each position"
        row |= {"model_based": by_blips, "method": method, "better": "lower", "doubts": each.doubts_about_support()}
    return rows


def _rows(comparisons: Mapping[str, Comparison], figures: list[tuple[Estimate, Estimate]]) -> list[Row]:
    family = family_columns([gain for _, gain in figures])
    return [
        {"policy": name, **value.columns("value", "value_"), **gain.columns("gain"), **each.support(), "df": gain.df}
        | jointly
        for (name, each), (value, gain), jointly in zip(comparisons.items(), figures, family, strict=True)
    ]


def _labelled(row: Row, comparisons: Mapping[str, Comparison], policies: Mapping[str, Policy]) -> Row:
    comparison = comparisons[row["policy"]]
    fitted, trained_on = comparison.policy.fit, getattr(policies[row["policy"]], "trained_on", None)
    if trained_on is not None and trained_on == comparison.policy.log.fingerprint:  # only routers need the log hashed
        row["doubts"].append("the router was trained on this log, so its gain here is optimistic")
    row["doubts"] += [_UNSUPPORTED] * (comparison.base is None)
    return row | {
        "episodes": int(fitted.observed.sum()),
        "missing_outcomes": int((~fitted.observed).sum()),
        "cluster": comparison.clusters.by,
        "clusters": comparison.clusters.count,
        "features": ", ".join(fitted.features),
    }


def _notes(log: Log, comparisons: list[Comparison], scope: str) -> list[str]:
    fitted = max((each.policy.fit for each in comparisons), key=lambda each: each.shadow.used)
    methods = {each.policy.scored.method for each in comparisons}
    others = " (for the first policy; the method column has the rest)" * (len(methods) > 1)
    notes = [f"Method{scope}: {comparisons[0].policy.scored.method}{others}."]
    if any(each.model_based for each in comparisons):
        notes.append(
            "In a model-based row, a model stands in for episodes that follow the policy throughout. "
            "It can be biased if reviews interact strongly, so confirm the winner on fresh episodes."
        )
    notes += [comparisons[0].clusters.announce(), *fitted.shadow.notes(scope), fitted.inputs_note()]
    if missing := int((~fitted.observed).sum()):
        notes.append(
            f"{missing:,} of {log.n_episodes:,} episodes have a missing {fitted.outcome} and are left out "
            f"({missing_by_arm(log, ~fitted.observed)}). missing_low and missing_high give the gain had they ended "
            "as badly or as well for the policy as the outcome's range allows."
        )
        warn(notes[-1])
    return notes

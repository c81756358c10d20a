"""What would happen under another policy: `evaluate`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ope.analysis.comparison import Comparison
from ope.analysis.results import Result
from ope.analysis.scoring import MODEL_BASED, Scorer, resolve_estimator
from ope.analysis.support import explain_unsupported, suggest_baseline, unsupported_rows
from ope.arrays import Floats
from ope.errors import PolicyError, listed, shown, warn
from ope.fitting.fit import Fit, fit
from ope.fitting.shadow import wants_shadow
from ope.inference import Clusters, Estimate
from ope.log.model import Log
from ope.policy import Never, Policy, columns_read, target_probabilities


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row per policy and outcome. `se`, `low` and `high` belong to the gain over the baseline."""

    _comparisons: Mapping[str, Comparison] = field(default_factory=dict)

    headline = (
        "policy",
        "value",
        "gain",
        "se",
        "low",
        "high",
        "missing_low",
        "missing_high",
        "reviews",
        "ess",
        "max_weight",
    )
    split_by = "outcome"

    def net_gain(self, policy: str, cost: float, over: str | None = None) -> Estimate:
        """The gain in the first outcome less `cost` per extra review, over the baseline or another policy."""
        comparison = self._comparisons[policy]
        return (comparison if over is None else replace(comparison, base=self._comparisons[over].policy)).gain(cost)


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
) -> Evaluation:
    """Estimate each policy's value, and its gain over the baseline (never reviewing, unless given).

    `estimator` is dr, snmm, tis or sntis; auto means dr. `model` is a scikit-learn regressor for the
    outcome model, LightGBM by default. A policy that needs an arm of probability 0 raises `PolicyError`.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise PolicyError("Pass one or more policies by name, as in {'mine': policies.rule('step >= 2')}.")
    asked = [outcomes] if isinstance(outcomes, str) else list(outcomes or [])
    names = [log.outcome_name(name) for name in asked] or [log.outcome_name()]
    estimator, chosen = resolve_estimator(estimator), log.chosen_features(features)
    clusters, use_shadow = Clusters.of(log, cluster), wants_shadow(shadow)
    baseline = Never() if baseline is None else baseline
    targets = {name: _supported_target(name, policy, log) for name, policy in policies.items()}
    base_target = _baseline_target(baseline, log)

    def scorer(name: str, policy: Policy, target: Floats, shared: Fit) -> Scorer:
        changed = columns_read(policy, log) & shared.shadow.changed_by_approval
        if changed:
            warn(
                f"Policy {shown(name)} reads {listed(sorted(changed))}, which an approval changes, so it is scored "
                "with full weights and not with shadow verdicts."
            )
        return Scorer(log, fit(log, shared.outcome, chosen, False, model) if changed else shared, target, estimator)

    rows, notes, by_outcome = [], [], []
    for outcome in names:
        shared = fit(log, outcome, chosen, use_shadow, model)
        base = None if base_target is None else scorer(str(baseline), baseline, base_target, shared)
        used = clusters.select(shared.observed)
        comparisons = {
            name: Comparison(scorer(name, policies[name], target, shared), base, used)
            for name, target in targets.items()
        }
        by_outcome.append(comparisons)
        rows += _rows(log, policies, comparisons, str(baseline))
        notes += _notes(shared, used, estimator, str(baseline))
    return Evaluation(pd.DataFrame(rows), tuple(dict.fromkeys(notes)), by_outcome[0])


def _supported_target(name: str, policy: Policy, log: Log) -> Floats:
    target = target_probabilities(name, policy, log)
    if unsupported_rows(log, target).any():
        raise PolicyError(
            f"Policy {shown(name)} is unsupported: {explain_unsupported(log, target)} "
            "Make the policy agree with the forced arm on those rows."
            + (f" If it is the baseline, use {suggest_baseline(log)}." if str(policy) == "never" else "")
        )
    return target


def _baseline_target(baseline: Policy, log: Log) -> Floats | None:
    target = target_probabilities(str(baseline), baseline, log)
    if not unsupported_rows(log, target).any():
        return target
    warn(
        f"Gains are empty, because the baseline is unsupported: {explain_unsupported(log, target)} "
        f"Use a baseline that keeps the forced reviews, such as {suggest_baseline(log)}."
    )
    return None


def _rows(
    log: Log, policies: Mapping[str, Policy], comparisons: Mapping[str, Comparison], baseline: str
) -> list[dict[str, Any]]:
    rows, doubted = [], defaultdict(list)
    for name, comparison in comparisons.items():
        fitted, doubts = comparison.policy.fit, comparison.doubts()
        trained_on = getattr(policies[name], "trained_on", None)
        if trained_on is not None and trained_on == log.fingerprint:  # only routers need the log hashed
            doubts.append("the router was trained on this log, so its gain here is optimistic")
        for doubt in doubts:
            doubted[doubt].append(name)
        about = {
            "outcome": fitted.outcome,
            "baseline": baseline,
            "estimator": comparison.policy.estimator,
            "episodes": int(fitted.observed.sum()),
            "missing_outcomes": int((~fitted.observed).sum()),
            "cluster": comparison.clusters.by,
            "clusters": comparison.clusters.count,
            "features": ", ".join(fitted.features),
            "note": "; ".join(doubts + ["the baseline is unsupported"] * (comparison.base is None)),
        }
        rows.append({"policy": name, **comparison.figures(), **about})
    for doubt, names in doubted.items():
        warn(f"For {listed(names)}: {doubt}.")
    return rows


def _notes(fitted: Fit, clusters: Clusters, estimator: str, baseline: str) -> list[str]:
    observed, missing = int(fitted.observed.sum()), int((~fitted.observed).sum())
    notes = [f"Gains in {fitted.outcome} are over {shown(baseline, 200)}, by {estimator}, from {observed:,} episodes."]
    if estimator in MODEL_BASED:
        notes.append("They are model-based: they hold if the effect of a review is linear in the features.")
    notes += [clusters.announce(), fitted.shadow.note(), f"Features used: {', '.join(fitted.features) or 'none'}."]
    if missing:
        notes.append(
            f"{missing:,} of {observed + missing:,} episodes have a missing {fitted.outcome} and are left out. "
            "missing_low and missing_high give the gain had they ended as badly or as well for the policy as any seen."
        )
        warn(notes[-1])
    return notes

"""What would happen under another policy: `evaluate`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from ope.analysis.scoring import MODEL_BASED, Scorer, resolve_estimator
from ope.analysis.support import explain_unsupported, suggest_baseline, unsupported_rows
from ope.errors import PolicyError, listed, shown, warn
from ope.estimators.weighting import effective_sample_size
from ope.fitting.fit import fit
from ope.fitting.shadow import wants_shadow
from ope.inference import Clusters, Estimate
from ope.log.model import Log
from ope.policy import Never, Policy, columns_read, target_probabilities

LEAST_ESS = 100
_UNKNOWN = Estimate(np.nan, np.nan, 0)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """One row per policy and outcome. `se`, `low` and `high` belong to the gain over the baseline."""

    _scorers: Mapping[str, Scorer] = field(default_factory=dict)
    _baseline: Scorer | None = None
    _clusters: Clusters | None = None

    headline = ("policy", "value", "gain", "se", "low", "high", "reviews", "ess", "max_weight")

    def net_gain(self, policy: str, cost: float, over: str | None = None) -> Estimate:
        """The gain in the first outcome less `cost` per extra review, over the baseline or another policy."""
        ours, theirs = self._scorers[policy], self._baseline if over is None else self._scorers[over]
        if theirs is None or self._clusters is None:
            return _UNKNOWN
        return self._clusters.estimate(ours.scores - theirs.scores - cost * (ours.reviews - theirs.reviews))

    def summary(self) -> pd.DataFrame:
        several = self.table["outcome"].nunique() > 1
        return pd.concat([self.table[["outcome"]], super().summary()], axis=1) if several else super().summary()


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
    job = _Job(log, resolve_estimator(estimator), wants_shadow(shadow), log.chosen_features(features), model)
    clusters = Clusters.of(log, cluster)
    parts = [job.run(policies, Never() if baseline is None else baseline, name, clusters) for name in names]
    first = parts[0]
    return Evaluation(
        pd.concat([part.table for part in parts], ignore_index=True),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        first._scorers,
        first._baseline,
        first._clusters,
    )


@dataclass
class _Job:
    log: Log
    estimator: str
    shadow: bool
    features: tuple[str, ...]
    model: Any

    def run(self, policies: Mapping[str, Policy], baseline: Policy, outcome: str, clusters: Clusters) -> Evaluation:
        log = self.log
        targets = {name: target_probabilities(name, policy, log) for name, policy in policies.items()}
        for name, target in targets.items():
            if unsupported_rows(log, target).any():
                raise PolicyError(
                    f"Policy {shown(name)} is unsupported: {explain_unsupported(log, target)} "
                    "Make the policy agree with the forced arm on those rows."
                )
        base_target = target_probabilities(str(baseline), baseline, log)
        shared = fit(log, outcome, self.features, self.shadow, self.model)

        def scorer(name: str, policy: Policy, target: Any) -> Scorer:
            changed = columns_read(policy, log) & shared.shadow.changed_by_approval
            if not changed:
                return Scorer(log, shared, target, self.estimator)
            warn(
                f"Policy {shown(name)} reads {listed(sorted(changed))}, which an approval changes, so it is scored "
                "with full weights and not with shadow verdicts."
            )
            return Scorer(log, fit(log, outcome, self.features, False, self.model), target, self.estimator)

        scorers = {name: scorer(name, policies[name], target) for name, target in targets.items()}
        base = None
        if unsupported_rows(log, base_target).any():
            warn(
                f"Gains are empty, because the baseline is unsupported: {explain_unsupported(log, base_target)} "
                f"Use a baseline that keeps the forced reviews, such as {suggest_baseline(log)}."
            )
        else:
            base = scorer(str(baseline), baseline, base_target)

        clusters = clusters.select(shared.observed)
        missing = int((~shared.observed).sum())
        about = {
            "outcome": outcome,
            "baseline": str(baseline),
            "estimator": self.estimator,
            "episodes": int(shared.observed.sum()),
            "missing_outcomes": missing,
            "cluster": clusters.by,
            "clusters": clusters.count,
            "features": ", ".join(self.features),
        }
        rows = []
        for name, scored in scorers.items():
            row = {"policy": name, **_measure(scored, base, clusters), **about}
            rows.append(row | {"note": "; ".join(_doubts(row, policies[name], scored, base))})
        _warn_of_doubts(rows)
        notes = [
            f"Gains in {outcome} are over {shown(baseline, 200)}, by {self.estimator}, from {about['episodes']:,} episodes."
            + (
                " They are model-based: they hold if blips are linear in the features."
                * (self.estimator in MODEL_BASED)
            ),
            clusters.announce(),
            shared.shadow.note(),
            f"Features used: {', '.join(self.features) or 'none'}.",
        ]
        if missing:
            notes.append(
                f"{missing:,} of {log.n_episodes:,} episodes have no {outcome} and are left out. missing_low and "
                "missing_high give the gain had they ended as badly or as well for the policy as any seen."
            )
            warn(notes[-1])
        return Evaluation(pd.DataFrame(rows), tuple(notes), scorers, base, clusters)


def _measure(policy: Scorer, base: Scorer | None, clusters: Clusters) -> dict[str, Any]:
    gain = _UNKNOWN if base is None else clusters.estimate(policy.scores - base.scores)
    shadow_range = missing_range = (np.nan, np.nan)
    if base is not None:
        shadow_range = _shadow_range(gain, policy, base)
        if not policy.fit.observed.all():
            missing_range = _missing_range(policy, base)
    return {
        **clusters.estimate(policy.scores).columns("value", "value_"),
        **gain.columns("gain"),
        "ess": effective_sample_size(policy.weights),
        "reviews": float(policy.reviews.mean()),
        "max_weight": float(policy.weights.max()),
        "shadow": policy.fit.shadow.used,
        "shadow_low": shadow_range[0],
        "shadow_high": shadow_range[1],
        "missing_low": missing_range[0],
        "missing_high": missing_range[1],
    }


def _shadow_range(gain: Estimate, policy: Scorer, base: Scorer) -> tuple[float, float]:
    """The gain's interval, widened by what approvals might do without failing their test."""
    effect = policy.fit.shadow.approval_effect or base.fit.shadow.approval_effect
    if effect is None:
        return np.nan, np.nan
    shifts = np.multiply(effect.interval(), policy.approved_reviews - base.approved_reviews)
    low, high = gain.interval()
    return low + float(np.minimum(shifts.min(), 0)), high + float(np.maximum(shifts.max(), 0))


def _missing_range(policy: Scorer, base: Scorer) -> tuple[float, float]:
    worst, best = _outcome_range(policy)
    if policy.estimator in MODEL_BASED:  # no weights; an episode speaks for the side whose arms it drew
        data = policy.fit.trajectories
        lean = np.bincount(data.episode_of_row, data.drawn(policy.pooled - base.pooled) / data.chance_drawn)
    else:
        lean = policy.all_weights - base.all_weights
    endings = [np.where(lean > 0, worst, best), np.where(lean > 0, best, worst)]
    gains = [policy.value_if(ending) - base.value_if(ending) for ending in endings]
    return min(gains), max(gains)


def _outcome_range(policy: Scorer) -> tuple[float, float]:
    outcomes = policy.log.outcomes(policy.fit.outcome)
    worst, best = float(np.nanmin(outcomes)), float(np.nanmax(outcomes))
    return (0.0, 1.0) if {worst, best} <= {0.0, 1.0} else (worst, best)


def _doubts(row: Mapping[str, Any], policy: Policy, scored: Scorer, base: Scorer | None) -> list[str]:
    """Why this row's numbers should not be taken at face value."""
    worst, best = _outcome_range(scored)
    least_ess = min(effective_sample_size(side.weights) for side in (scored, base) if side is not None)
    slack = 1e-9 * max(abs(worst), abs(best))
    doubts = {
        "the baseline is unsupported, so there is no gain": base is None,
        f"fewer than {LEAST_ESS} effective episodes follow the policy or the baseline, so the interval may be too narrow": (
            least_ess < LEAST_ESS and scored.estimator not in MODEL_BASED
        ),
        f"the {scored.estimator} value lies outside the range of the outcome ({worst:g} to {best:g}) and is not clipped": (
            row["value"] < worst - slack or row["value"] > best + slack
        ),
        "the data show no variation in the outcome, so the interval says nothing": (
            np.ptp(scored.log.outcomes(scored.fit.outcome)[scored.fit.observed]) == 0
        ),
        "the missing outcomes could change the sign of the gain": (
            row["missing_low"] <= slack and row["missing_high"] >= -slack and row["missing_high"] > row["missing_low"]
        ),
        "the router was trained on this log, so its gain here is optimistic": (
            getattr(policy, "trained_on", None) == scored.log.fingerprint
        ),
    }
    return [doubt for doubt, applies in doubts.items() if applies]


def _warn_of_doubts(rows: list[dict[str, Any]]) -> None:
    policies_with: dict[str, list[str]] = {}
    for row in rows:
        for doubt in filter(None, row["note"].split("; ")):
            policies_with.setdefault(doubt, []).append(row["policy"])
    for doubt, names in policies_with.items():
        if not doubt.startswith("the baseline is unsupported"):  # already warned of, at length
            warn(f"For {listed(names)}: {doubt}.")

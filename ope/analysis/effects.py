"""Where a review helps or hurts: `effects`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.formulas import columns_named
from ope.analysis.proximal import proximal_effects
from ope.analysis.results import Result
from ope.analysis.terms import Terms, contrast_rows, terms_for
from ope.arrays import Bools, Floats
from ope.errors import LogError, listed, shown, warn
from ope.estimators.excursions import aipw_scores, projection_scores
from ope.estimators.weighting import dr_from_each_row
from ope.fitting.fit import Fit, fit, reward_to_go
from ope.fitting.shadow import Shadow, wants_shadow
from ope.inference import FEW_CLUSTERS, Clusters, Estimate
from ope.log.model import Log

LEAST_ROWS_PER_ARM = 20

_QUESTIONS = {
    "local": "reviewing now and then going on randomizing (cross-fitted AIPW)",
    "once": "reviewing now and never again (doubly robust)",
    "proximal": "reviewing now (WCLS)",
}


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """One row per group or moderator term, and per treatment. `n` counts randomized rows."""

    headline = ("group", "effect", "se", "low", "high", "n")
    split_by = "arm"


def effects(
    log: Log,
    by: str | None = None,
    *,
    estimand: str = "local",
    controls: str | None = None,
    moderators: str | None = None,
    numerator: float | str | None = None,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
    model: Any = None,
) -> Effects:
    """The effect of assigning one review, overall, by the groups of a column, or by a moderator formula.

    `controls` is a formula of features that only cut variance. `numerator`, for the proximal estimand,
    is a probability or a column, and defaults to the mean propensity.
    """
    if estimand not in _QUESTIONS:
        raise LogError(f"There is no estimand {shown(estimand)}. Choose from: {', '.join(_QUESTIONS)}.")
    if numerator is not None and estimand != "proximal":
        raise LogError("--numerator belongs to the proximal estimand. Add --estimand proximal, or leave it out.")
    log.require_one_phase()
    clusters = Clusters.of(log, cluster)
    if estimand == "proximal":
        if not log.family("proximal"):
            raise LogError(f"{log.source}: has no proximal column. Name yours with --map THEIRS=proximal.")
        name = log.pick("proximal", log.family("proximal"), outcome)
        observed = log.rows[name].notna().to_numpy()
        if controls is None and features is not None:
            controls = " + ".join(f"`{feature}`" for feature in log.chosen_features(features))
        used = tuple(sorted(columns_named(controls, log) | columns_named(moderators, log)))
    else:
        name = log.outcome_name(outcome)
        used = log.chosen_features(features if controls is None else columns_named(controls, log))
        fitted = distal_fit(log, name, estimand, used, wants_shadow(shadow), model)
        observed = fitted.observed[log.episode_of_row]

    rows = []
    for arm in range(1, log.n_arms):
        terms = terms_for(log, contrast_rows(log, arm) & observed, by, moderators)
        if estimand == "proximal":
            estimates, verdicts = proximal_effects(
                log, name, arm, terms, controls, numerator, clusters, wants_shadow(shadow)
            )
        else:
            estimates, verdicts = _distal_effects(log, fitted, estimand, arm, terms, clusters), fitted.shadow
        rows += _describe(log, arm, terms, estimates, verdicts, clusters)

    forced, missing = int((log.eligible & ~log.randomized).sum()), int((log.randomized & ~observed).sum())
    clusters = clusters.select(np.bincount(log.episode_of_row, log.randomized & observed) > 0)
    table = pd.DataFrame(rows).assign(
        estimand=estimand,
        outcome=name,
        forced_rows=forced,
        missing_rows=missing,
        cluster=clusters.by,
        features=", ".join(used),
    )
    notes = [
        f"Effects on {name} of {_QUESTIONS[estimand]}, by assignment.",
        clusters.announce(),
        verdicts.note(),
    ]
    notes.append(f"Features used: {', '.join(used) or 'none'}.")
    if forced:
        notes.append(f"{forced:,} rows with a forced arm are left out.")
    if missing:
        notes.append(f"{missing:,} randomized rows have a missing {name} and are left out.")
        warn(notes[-1])
    for doubt, groups in table[table["note"] != ""].groupby("note")["group"]:
        warn(f"For {listed(groups.unique())}: {doubt}.")
    return Effects(table, tuple(notes))


def distal_fit(log: Log, outcome: str, estimand: str, features: tuple[str, ...], shadow: bool, model: Any) -> Fit:
    if estimand == "once" and (log.propensity[:, 0] == 0).any():
        raise LogError(
            f"{log.source}: has mandatory reviews, so it cannot say what follows from never reviewing again. "
            "Use --estimand local, or mark those rows ineligible."
        )
    fitted = fit(log, outcome, features, shadow, model)
    if estimand == "local" and "propensity" in fitted.shadow.changed_by_approval:
        warn(f"{log.source}: an approval changes later propensities, so local effects do not use shadow verdicts.")
        return fit(log, outcome, features, False, model)
    return fitted


def row_scores(fitted: Fit, estimand: str, arm: int) -> Floats:
    """Per row, an out-of-fold doubly robust score for the effect of `arm` there."""
    data = fitted.trajectories
    if estimand == "local":
        return aipw_scores(data, reward_to_go(data), arm)
    never = np.tile(np.eye(data.logged.shape[1])[0], (len(data.arm), 1))
    later = np.roll(dr_from_each_row(data, never), -1)
    later[data.offsets[1:] - 1] = 0
    return aipw_scores(data, data.reward + later, arm)


def _distal_effects(log: Log, fitted: Fit, estimand: str, arm: int, terms: Terms, clusters: Clusters) -> list[Estimate]:
    scores = row_scores(fitted, estimand, arm)[terms.rows]
    cluster = clusters.of_episode[log.episode_of_row[terms.rows]]
    if terms.group is not None:
        members = [terms.group == k for k in range(len(terms.names))]
        return [Estimate.from_scores(scores[rows], cluster[rows]) for rows in members]
    estimates = [Estimate.from_scores(column, cluster) for column in projection_scores(scores, terms.matrix()).T]
    return [Estimate(e.value, e.se, max(e.df + 1 - len(estimates), 0)) for e in estimates]


def _describe(
    log: Log, arm: int, terms: Terms, estimates: list[Estimate], shadow: Shadow, clusters: Clusters
) -> list[dict[str, Any]]:
    matters: Bools = ~shadow.like_control[terms.rows, arm]
    drawn, cluster = log.arm[terms.rows], clusters.of_episode[log.episode_of_row[terms.rows]]
    rows = []
    for k, (name, estimate) in enumerate(zip(terms.names, estimates, strict=True)):
        members = terms.members(k)
        fewest = min(int((members & matters & (drawn == side)).sum()) for side in (0, arm))
        count = len(np.unique(cluster[members]))
        note = ""
        if fewest == 0 or estimate.se == 0:
            estimate = Estimate(estimate.value if fewest else np.nan, np.nan, 0)
            note = "there is no variation in the arms that mattered or in the result, so there is no interval"
        elif fewest < LEAST_ROWS_PER_ARM or count < min(FEW_CLUSTERS, clusters.count):
            note = "few rows or clusters carry this effect, so its interval may be too narrow"
        size = len(members) if terms.group is None else int(members.sum())
        sizes = {"n": size, "clusters": count, "df": estimate.df, "p_value": estimate.p_value}
        rows.append(
            {
                "group": name,
                **estimate.columns("effect"),
                **sizes,
                "arm": arm,
                "shadow": shadow.used,
                "note": note,
            }
        )
    return rows

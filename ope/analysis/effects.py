"""Where a review helps or hurts: `effects`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.distal import Distal
from ope.analysis.formulas import columns_named
from ope.analysis.proximal import Proximal
from ope.analysis.results import Result
from ope.analysis.terms import Terms, contrast_rows, terms_for
from ope.arrays import Floats
from ope.errors import LogError, listed, shown, warn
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

    headline = ("group", "effect", "se", "low", "high", "missing_low", "missing_high", "n")
    decimals = 5  # one review's effect is often small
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
    clusters, use_shadow = Clusters.of(log, cluster), wants_shadow(shadow)
    method: Distal | Proximal
    if estimand == "proximal":
        method = Proximal.of(log, outcome, controls, features, numerator, use_shadow)
    else:
        chosen = log.chosen_features(features if controls is None else columns_named(controls, log))
        method = Distal.of(log, estimand, log.outcome_name(outcome), chosen, use_shadow, model)

    rows = []
    for arm in range(1, log.n_arms):
        terms = terms_for(log, contrast_rows(log, arm), method.observed, by, moderators)
        estimates, verdicts = method.estimate(arm, terms, clusters)
        bounds = method.missing_bounds(arm, terms) if isinstance(method, Distal) else None
        rows += _describe(log, arm, terms, estimates, bounds, verdicts, clusters)

    used = ", ".join(sorted({*method.features, *columns_named(moderators, log)}))
    forced, missing = int((log.eligible & ~log.randomized).sum()), int((log.randomized & ~method.observed).sum())
    clusters = clusters.select(np.bincount(log.episode_of_row, log.randomized & method.observed) > 0)
    table = pd.DataFrame(rows).assign(
        estimand=estimand,
        outcome=method.outcome,
        forced_rows=forced,
        missing_rows=missing,
        cluster=clusters.by,
        features=used,
    )
    notes = [f"Effects on {method.outcome} of {_QUESTIONS[estimand]}, by assignment.", clusters.announce()]
    notes += [verdicts.note(), f"Features used: {used or 'none'}."]
    if forced:
        notes.append(f"{forced:,} rows with a forced arm are left out.")
    if missing:
        notes.append(f"{missing:,} randomized rows have a missing {method.outcome} and are left out.")
        warn(notes[-1])
    for doubt, groups in table[table["note"] != ""].groupby("note")["group"]:
        warn(f"For {listed(groups.unique())}: {doubt}.")
    return Effects(table, tuple(notes))


def _describe(
    log: Log,
    arm: int,
    terms: Terms,
    estimates: list[Estimate],
    bounds: Floats | None,
    shadow: Shadow,
    clusters: Clusters,
) -> list[dict[str, Any]]:
    matters = ~shadow.like_control[terms.rows, arm]
    drawn, cluster = log.arm[terms.rows], clusters.of_episode[log.episode_of_row[terms.rows]]
    rows = []
    for k, (name, estimate) in enumerate(zip(terms.names, estimates, strict=True)):
        members = terms.members(k)
        fewest = min(int((members & matters & (drawn == side)).sum()) for side in (0, arm))
        count = len(np.unique(cluster[members]))
        note = ""
        if fewest == 0 or count < 2 or not estimate.se > 0:
            estimate = Estimate(estimate.value if fewest else np.nan, np.nan, 0)
            note = "too little varies among the rows where a review could matter to give an interval"
        elif fewest < LEAST_ROWS_PER_ARM or count < min(FEW_CLUSTERS, clusters.count):
            note = "few rows or clusters carry this effect, so its interval may be too narrow"
        rows.append(
            {
                "group": name,
                **estimate.columns("effect"),
                "n": len(members) if terms.group is None else int(members.sum()),
                "clusters": count,
                "df": estimate.df,
                "p_value": estimate.p_value,
                "missing_low": np.nan if bounds is None else bounds[k, 0],
                "missing_high": np.nan if bounds is None else bounds[k, 1],
                "arm": arm,
                "shadow": shadow.used,
                "note": note,
            }
        )
    return rows

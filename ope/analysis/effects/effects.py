"""Where a review helps or hurts: `effects`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.effects.distal import Distal, least_squares
from ope.analysis.effects.proximal import Proximal
from ope.analysis.effects.table import describe
from ope.analysis.effects.terms import Terms, contrast_rows, terms_for
from ope.analysis.formulas import columns_named
from ope.analysis.results import Result, with_diagnostics
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import LogError, shown, warn
from ope.inference.clusters import Clusters
from ope.inference.multiplicity import multiplicity_columns
from ope.log.model import Log
from ope.log.outcomes import directed
from ope.models.fit import possible_range
from ope.models.shadow import wants_shadow

_QUESTIONS = {
    "local": "reviewing now and then going on randomizing",
    "once": "reviewing now and never again",
    "proximal": "reviewing now",
}
_RANKING = [f"{kind}_rank{end}" for kind in ("risk", "effect") for end in ("", "_best", "_worst")]


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """One row per group or moderator term, and per treatment. `n` counts randomized rows."""

    _plotted = ("group", "effect", "Effect of one review")
    _headline = (
        *("group", "effect", "se", "low", "high", "ratio", "ratio_low", "ratio_high"),
        *("missing_low", "missing_high", "n", "fidelity", "complier_effect"),
    )
    _decimals = 5  # one review's effect is often small
    _split_by = "arm"

    def _says_something(self, column: str) -> bool:
        all_carried_out = "fidelity" not in self.table or not (self.table["fidelity"] < 1 - 1e-9).any()
        return super()._says_something(column) and not (column in ("fidelity", "complier_effect") and all_carried_out)

    def ranking(self) -> pd.DataFrame:
        """The groups from riskiest to safest, by their mean result `unreviewed`, with their ranks by effect."""
        if "risk_rank" not in self.table:
            raise LogError("A ranking needs two or more groups. Name a column with --by.")
        columns = ["group", "unreviewed", *_RANKING[:3], "effect", *_RANKING[3:], "arm"]
        return self.table.sort_values(["arm", "risk_rank"], kind="stable")[columns].reset_index(drop=True)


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
    scale: str = "difference",
    lower_is_better: Iterable[str] = (),
) -> Effects:
    """The effect of assigning one review, overall, by the groups of a column, or by a moderator formula.

    `controls` is a formula of features that only cut variance; without it, a cross-fitted `model` does that.
    For the proximal estimand, `numerator` is a probability or a column (by default the mean propensity), and
    `scale="ratio"` gives log relative risks of a 0/1 result.
    """
    if estimand not in _QUESTIONS:
        raise LogError(f"There is no estimand {shown(estimand)}. Choose from: {', '.join(_QUESTIONS)}.")
    if scale not in ("difference", "ratio"):
        raise LogError(f"scale is {shown(scale)}, but must be 'difference' or 'ratio'.")
    if estimand != "proximal" and (numerator is not None or scale == "ratio"):
        option = "--scale ratio" if numerator is None else "--numerator"
        raise LogError(f"{option} belongs to the proximal estimand. Add --estimand proximal, or leave it out.")
    log = log.settled()
    log.require_one_phase()
    clusters, use_shadow, lower = (
        Clusters.of(log, cluster),
        wants_shadow(shadow),
        {*log.lower_is_better, *directed(log, lower_is_better)},
    )
    method: Distal | Proximal
    if estimand == "proximal":
        method = Proximal.of(log, outcome, controls, features, numerator, use_shadow, scale == "difference")
    else:
        outcome = log.outcome_name(outcome)
        chosen = log.chosen_features(features if controls is None else columns_named(controls, log))
        if estimand == "local" and controls is not None and model is None and log.randomized.any():
            model = least_squares(log, controls)
        method = Distal.of(log, estimand, outcome, chosen, use_shadow, model)

    parts, estimates = [], []
    for arm in range(1, log.n_arms):
        terms = terms_for(log, contrast_rows(log, arm), method.observed, by, moderators)
        found = method.estimate(arm, terms, clusters)
        part, figures = describe(log, arm, terms, found, method.results, clusters, method.outcome in lower)
        part[["missing_low", "missing_high"]] = np.nan
        if found.additive and (contrast_rows(log, arm) & ~method.observed).any():
            everyone = terms_for(log, contrast_rows(log, arm), np.ones(len(log.arm), dtype=bool), by, moderators)
            part[["missing_low", "missing_high"]] = _missing_bounds(method, arm, everyone, part)
        parts.append(part)
        estimates += figures

    used = ", ".join(sorted({*method.features, *columns_named(moderators, log)}))
    forced, missing = int((log.eligible & ~log.randomized).sum()), int((log.randomized & ~method.observed).sum())
    clusters = clusters.select(np.bincount(log.episode_of_row, log.randomized & method.observed) > 0)
    table = pd.concat(
        [pd.concat(parts, ignore_index=True), pd.DataFrame(multiplicity_columns(estimates))], axis=1
    ).assign(
        estimand=estimand,
        method=method.method,
        outcome=method.outcome,
        forced_rows=forced,
        missing_rows=missing,
        cluster=clusters.by,
        features=used,
    )
    notes = [f"Effects on {method.outcome} of {_QUESTIONS[estimand]} ({method.method}), by assignment."]
    earlier = method.fit.earlier_results_note() if isinstance(method, Distal) else ""
    notes += [clusters.announce(), *found.shadow.notes(), f"Features used: {used or 'none'}.{earlier}"]
    if forced:
        notes.append(f"{forced:,} rows with a forced arm are left out.")
    if missing:
        counts = np.bincount(log.arm[log.randomized & ~method.observed], minlength=log.n_arms)
        by_arm = ", ".join(f"{count:,} in arm {arm}" for arm, count in enumerate(counts))
        notes.append(f"{missing:,} randomized rows have a missing {method.outcome} and are left out ({by_arm}).")
        warn(Code.MISSING_OUTCOMES, notes[-1])
    return Effects(with_diagnostics(table, "group"), tuple(notes))


def _missing_bounds(method: Distal | Proximal, arm: int, everyone: Terms, part: pd.DataFrame) -> Floats:
    """[term, 2]: the effects had each missing result been the worst, or the best, for its row's review."""
    ends = method.fit.outcome_range if isinstance(method, Distal) else possible_range(method.results)
    extremes = everyone.extremes(*(method.scores_if(arm, end)[everyone.rows] for end in ends))
    bounds = pd.DataFrame(extremes, index=pd.Index(everyone.names, dtype=object)).reindex(part["group"]).to_numpy()
    if isinstance(method, Distal):
        return bounds
    # These scores use no controls, so only their distance from the same scores on the known rows is carried over.
    known = everyone.without(~method.observed)
    plain = pd.Series(known.coefficients(method.scores_if(arm, 0.0)[known.rows]), pd.Index(known.names, dtype=object))
    return bounds + np.nan_to_num(part["effect"].to_numpy() - plain.reindex(part["group"]).to_numpy())[:, None]

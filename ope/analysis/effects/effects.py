"""`effects`, which estimates where one review helps or hurts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.effects.distal import Distal, least_squares
from ope.analysis.effects.proximal import Proximal, proximal_name
from ope.analysis.effects.table import effect_rows
from ope.analysis.effects.terms import Terms, contrast_rows, terms_for
from ope.analysis.formulas import columns_named
from ope.analysis.results import Result, with_diagnostics
from ope.arrays import Floats
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown, warn
from ope.inference.clusters import Clusters, cluster_diagnostics
from ope.inference.multiplicity import multiplicity_columns
from ope.log.model import Log
from ope.log.outcomes import Outcome
from ope.models.fit import possible_range
from ope.models.shadow import shadow_notes, wants_shadow

_ESTIMANDS = {
    "local": "reviewing now and then going on randomizing",
    "once": "reviewing now and never again",
    "proximal": "reviewing now",
}
_RANKING_COLUMNS = (
    *("group", "unreviewed", "risk_rank", "risk_rank_best", "risk_rank_worst"),
    *("effect", "effect_rank", "effect_rank_best", "effect_rank_worst", "arm"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """The result of `effects`: one row for each treatment and each group or moderator term.

    Attributes:
        table: `group` names the group or term, and `arm` the treatment. `effect` is the estimate, with its standard
            error `se` and its 95% interval from `low` to `high`. It keeps the outcome's own sign, and `better` says
            whether higher or lower is an improvement. `n` counts the randomized rows used. `trusted` says whether
            the interval can be relied on, `diagnostics` lists the codes of anything that limits it, and `note`
            explains them. docs/results.md describes the other columns.
        notes: Sentences that give the method, the outcome's direction, the assumptions and any rows left out.

    Examples:
        >>> import ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": range(400), "assigned": [0, 1] * 200, "proximal": [0, 1, 1, 1] * 100})
        >>> result = ope.effects(ope.read_log(rows.assign(propensity=0.5)), estimand="proximal")
        >>> result.to_frame()[["group", "effect", "low", "high", "better", "trusted"]].round(2)
          group  effect   low  high  better  trusted
        0   all     0.5  0.42  0.57  higher     True
    """

    _plotted = ("group", "effect", "Effect of one review")
    _headline = (
        *("group", "effect", "se", "low", "high", "ratio", "ratio_low", "ratio_high"),
        *("missing_low", "missing_high", "n", "fidelity", "complier_effect"),
    )
    _decimals = 5  # one review's effect is often small
    _split_by = "arm"

    def _says_something(self, column: str) -> bool:
        if column in ("fidelity", "complier_effect"):  # these matter only if some assigned review did not run
            return super()._says_something(column) and (self.table["fidelity"] < 1 - 1e-9).any()
        return super()._says_something(column)

    def ranking(self) -> pd.DataFrame:
        """Rank the groups by risk and by effect. The riskiest group is not always the one that a review helps most.

        Returns:
            The groups of each treatment, from riskiest to safest. `unreviewed` is a group's mean result under
            control. `risk_rank` is 1 where that is worst, and `effect_rank` is 1 where a review helps most. Each rank
            comes with the `_best` and `_worst` ranks that simultaneous 95% bands allow.

        Raises:
            LogError: If the effects were not split into two or more groups with `by`.
        """
        if "risk_rank" not in self.table:
            raise LogError("A ranking needs two or more groups. Name a column with --by.")
        return self.table[list(_RANKING_COLUMNS)].sort_values(["arm", "risk_rank"], kind="stable", ignore_index=True)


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
    """Estimate the effect of assigning one review: overall, by group, or as a linear function of moderators.

    Effects are by assignment (intention to treat), and are means over the log's randomized rows. They do not add up to
    a policy's gain, because one review changes what the next is worth. Use `evaluate` for a policy.

    Args:
        log: The log, from `read_log`.
        by: A feature, or "step", "task" or "phase". Each of its values gets an effect. A number with more than 30
            distinct values is split into quartiles.
        estimand: "local" is the effect on the episode's outcome when the logging policy makes all later decisions.
            "once" is the effect on that outcome when no later row is reviewed. "proximal" is the effect on the row's
            own proximal result.
        controls: A formula of features that are used only to reduce variance, such as "risk + tool". With "local", it
            replaces the cross-fitted outcome model by least squares.
        moderators: A formula such as "risk + tool * write". The effect is modelled as linear in its terms, and each
            term gets a row. It cannot be combined with `by`.
        numerator: For "proximal" only. The numerator of the weights, as a probability or the name of a column. The
            default is the mean propensity.
        outcome: The outcome or proximal column to use. The default is the primary one.
        cluster: "task", "episode" or another column, such as a user: the unit that is treated as independent. The
            default is "task" if the log has two or more tasks.
        shadow: "auto" uses the log's shadow verdicts if they pass their tests, and "off" ignores them.
        features: The features that reduce variance when there are no `controls`. The default is all of them, or none
            for "proximal".
        model: A scikit-learn regressor to cross-fit in place of the default outcome model. "proximal" uses none.
        scale: "difference", or "ratio" for the log relative risk of a proximal result that is 0 or 1.
        lower_is_better: Results for which lower is better, in addition to those that the log declares. This sets the
            `better` column and the ranks. It does not change the sign of an effect.

    Returns:
        An `Effects`, with one row for each treatment and each group or moderator term.

    Raises:
        LogError: If an argument is invalid, or the log has no randomized row with a result.

    Examples:
        Here a review adds 1 to the outcome on writes, and does nothing on reads.

        >>> import numpy as np, ope, pandas as pd
        >>> rng = np.random.default_rng(0)
        >>> write, assigned = rng.integers(2, size=(2, 1000))
        >>> rows = pd.DataFrame({"episode": range(1000), "write": write, "assigned": assigned, "propensity": 0.5})
        >>> log = ope.read_log(rows.assign(outcome=write * assigned + rng.normal(0, 0.1, 1000)))
        >>> result = ope.effects(log, by="write").to_frame()
        >>> [round(effect) for effect in result["effect"]]
        [0, 1]
    """
    _check_options(estimand, scale, numerator)
    log = log.settled()
    log.require_one_phase()
    has_regimes, log = log.regimes is not None, _randomized_part(log)
    clusters = Clusters.of(log, cluster)
    use_shadow = wants_shadow(shadow)
    name = proximal_name(log, outcome) if estimand == "proximal" else log.outcome_name(outcome)
    target = Outcome.of(log, name, lower_is_better)

    method: Distal | Proximal
    if estimand == "proximal":
        if controls is None and features is not None:
            controls = " + ".join(f"`{feature}`" for feature in log.chosen_features(features))
        chosen = tuple(columns_named(controls, log))
        method = Proximal(log, name, controls, numerator, use_shadow, additive=scale == "difference")
    else:
        chosen = log.chosen_features(features if controls is None else columns_named(controls, log))
        if estimand == "local" and controls is not None and model is None and log.randomized.any():
            model = least_squares(log, controls)
        method = Distal.of(log, estimand, name, chosen, use_shadow, model)

    used_clusters = clusters.select(np.bincount(log.episode_of_row, log.randomized & method.observed) > 0)
    parts, estimates = [], []
    never_drawn = [arm for arm in range(1, log.n_arms) if not (contrast_rows(log, arm) & method.observed).any()]
    never_drawn = never_drawn if len(never_drawn) < log.n_arms - 1 else []  # with none at all, there is an error below
    for arm in sorted(set(range(1, log.n_arms)) - set(never_drawn)):
        contrast = contrast_rows(log, arm)
        terms = terms_for(log, contrast, method.observed, by, moderators)
        found = terms.estimate(partial(method.estimate, arm, clusters=clusters))
        part, adjusted = effect_rows(log, arm, terms, found, method.results, clusters, target)
        part[["missing_low", "missing_high"]] = np.nan
        if found.additive and (contrast & ~method.observed).any():
            with_missing = terms_for(log, contrast, contrast, by, moderators)
            part[["missing_low", "missing_high"]] = _missing_bounds(method, arm, with_missing, part)
        parts.append(part)
        estimates += adjusted

    used_features = ", ".join(sorted({*chosen, *columns_named(moderators, log)}))
    forced = int((log.eligible & ~log.randomized).sum())
    missing = np.bincount(log.arm[log.randomized & ~method.observed], minlength=log.n_arms)
    table = pd.concat(parts, ignore_index=True).join(pd.DataFrame(multiplicity_columns(estimates)))
    table = table.assign(
        estimand=estimand,
        method=method.method,
        outcome=name,
        better=target.better,
        forced_rows=forced,
        missing_rows=missing.sum(),
        cluster=clusters.by,
        features=used_features,
        arm=[log.arms[arm] for arm in table["arm"]],
        **log.arms.control_column,
    )
    of_the_log = [*cluster_diagnostics(clusters.by, used_clusters.count), *clusters.design_diagnostics(log)]
    table["diagnostics"] = [[*row.diagnostics, *of_the_log, *_missing_diagnostics(row)] for row in table.itertuples()]

    earlier_results = method.fit.nuisances.proximal_note() if isinstance(method, Distal) else ""
    notes = [
        f"Effects on {name} of {_ESTIMANDS[estimand]} ({method.method}), by assignment.",
        *log.arms.control_notes,
        target.direction_note,
        used_clusters.announce(),
        *shadow_notes(found.shadow.used, found.shadow.test),
        f"Features used: {used_features or 'none'}.{earlier_results}",
    ]
    if has_regimes:
        notes.append(f"Only the {log.n_episodes:,} episodes of stochastic regimes are used, each under its own regime.")
    if never_drawn:
        names = listed(log.arms[arm] for arm in never_drawn)
        notes.append(f"These arms were never randomized against the control, and have no effect to show: {names}.")
    if forced:
        notes.append(f"{forced:,} rows with a forced arm are left out.")
    if missing.any():
        by_arm = log.arms.counted(missing, "in")
        notes.append(f"{missing.sum():,} randomized rows have a missing {name} and are left out ({by_arm}).")
        warn(Code.MISSING_OUTCOMES, notes[-1])
    return Effects(with_diagnostics(table, "group"), tuple(notes))


def _check_options(estimand: str, scale: str, numerator: float | str | None) -> None:
    if estimand not in _ESTIMANDS:
        raise LogError(f"There is no estimand {shown(estimand)}. Choose from: {', '.join(_ESTIMANDS)}.")
    if scale not in ("difference", "ratio"):
        raise LogError(f"scale is {shown(scale)}, but must be 'difference' or 'ratio'.")
    if estimand != "proximal" and (numerator is not None or scale == "ratio"):
        option = "--scale ratio" if numerator is None else "--numerator"
        raise LogError(f"{option} belongs to the proximal estimand. Add --estimand proximal, or leave it out.")


def _randomized_part(log: Log) -> Log:
    """Return the episodes whose calls were randomized. In a log with regimes, only the stochastic ones have any."""
    if not (randomized := log.within_regimes()).n_episodes:
        raise LogError(
            f"{log.source}: every regime is deterministic, so no single review was randomized and there is no effect "
            "to estimate. Compare whole policies with evaluate, or run a design whose `explore` is above 0."
        )
    return randomized


def _missing_diagnostics(row: Any) -> list[Diagnostic]:
    """Return a diagnostic if the bounds that the row's missing results allow include 0."""
    rounding = 1e-9 * (row.missing_high - row.missing_low)  # an end that is exactly 0 may be computed as 1e-17
    if rounding > 0 and row.missing_low <= rounding and row.missing_high >= -rounding:
        return [Diagnostic(Code.MISSING_OUTCOME_BIAS, "the missing outcomes could change the sign of the effect")]
    return []


def _missing_bounds(method: Distal | Proximal, arm: int, terms: Terms, part: pd.DataFrame) -> Floats:
    """Return the lowest and highest effect that the missing results allow, shape [rows of `part`, 2].

    Each missing result is set to whichever end of the result's range moves the effect furthest. `terms` must include
    the rows whose result is missing. `part` is the treatment's table, which was estimated without those rows.
    """
    names = pd.Index(terms.names, dtype=object)
    extremes = terms.extremes(*(method.scores_if(arm, end)[terms.rows] for end in possible_range(method.results)))
    bounds = pd.DataFrame(extremes, names).reindex(part["group"]).to_numpy()
    if isinstance(method, Distal):
        return bounds
    # Proximal bounds come from plain inverse-propensity scores, but the effect comes from WCLS with controls. Shift
    # the bounds by the difference between those two estimates on the rows with a result.
    known = terms.without(~method.observed)
    plain = pd.Series(known.coefficients(method.scores_if(arm, 0.0)[known.rows]), names).reindex(part["group"])
    return bounds + np.nan_to_num(part["effect"].to_numpy() - plain.to_numpy())[:, None]

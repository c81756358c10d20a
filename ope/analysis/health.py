"""`check`, which reports whether a trial ran as designed."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ope.analysis.fidelity import executed_arms
from ope.analysis.results import Result
from ope.arrays import Floats, episode_sums
from ope.display.plots import plot_estimates
from ope.display.tables import format_cell
from ope.log.model import Log
from ope.log.randomization import Draws, signals, treatment_draws
from ope.log.regimes import REGIME
from ope.models.shadow import read_shadow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Health(Result):
    """The result of `check`: how a trial ran.

    Attributes:
        table: One row for the whole log. Besides its sizes, it has these main columns. `assignment_rate` is the share
            of eligible rows that drew a treatment, `mean_propensity` is the share that was expected, and
            `assignment_z` compares draws with propensities in standard errors. `max_imbalance` and `max_imbalance_z`
            are the largest values in `balance`. `fidelity` is the share of assignments that were carried out.
            `missing_outcomes` counts episodes. `shadow_coverage` is the share of randomized rows with a shadow verdict.
        notes: Sentences that say how balance, fidelity and missing outcomes were measured.
        arms: One row for each arm, with its `rows`, `rate`, mean `propensity`, `fidelity` and missing outcomes.
        balance: One row for each feature, with the treatment `arm` that differs most from control on it. `difference`
            is in standard deviations of the feature's ranks or of an indicator of one value, and `z` is in standard
            errors. If the propensities are right, `z` is rarely beyond 3.
        regimes: For a log with regimes, one row for each, with its `episodes`, its `share` of them, and its mean
            `reviews` per episode. Propensities in the other tables are then those of the regimes' mixture.

    Examples:
        >>> import ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": range(100), "assigned": [0, 0, 0, 1] * 25, "propensity": 0.25})
        >>> ope.check(ope.read_log(rows.assign(outcome=1))).arms[["arm", "rows", "rate", "propensity"]]
           arm  rows  rate  propensity
        0    0    75  0.75        0.75
        1    1    25  0.25        0.25
    """

    arms: pd.DataFrame = field(default_factory=pd.DataFrame)
    balance: pd.DataFrame = field(default_factory=pd.DataFrame)
    regimes: pd.DataFrame = field(default_factory=pd.DataFrame)

    def _summaries(self) -> list[pd.DataFrame]:
        (row,) = self.table.to_dict("records")
        lines = [
            (name.replace("_", " "), format_cell(value) or "-")
            for name, value in row.items()
            if not name.startswith("missing_outcomes_arm")  # `arms` shows these
        ]
        tables = pd.DataFrame(lines, columns=["log", ""]), self.regimes, self.arms, self.balance
        return [table for table in tables if len(table)]

    def plot(self) -> "Figure":
        """Plot each feature's imbalance between the arms, in standard errors.

        Returns:
            A matplotlib figure of the `z` column of `balance`.
        """
        rows = pd.DataFrame({"name": self.balance["feature"], "value": self.balance["z"], "trusted": True})
        return plot_estimates(rows, "Imbalance, in standard errors")


def check(log: Log) -> Health:
    """Report whether a trial ran as designed. Run this before any other analysis.

    It compares the arms drawn with the logged propensities, and tests each feature for balance between the arms. It
    also counts the reviews that were not carried out and the missing outcomes, and warns if the log's shadow verdicts
    cannot be used.

    Args:
        log: The log, from `read_log`.

    Returns:
        A `Health`, with one row for the log and with tables by arm and by feature.

    Examples:
        >>> import ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": range(100), "assigned": [0, 1] * 50, "outcome": [None] + [1] * 99})
        >>> health = ope.check(ope.read_log(rows.assign(propensity=0.5)))
        >>> health.to_frame()[["episodes", "assignment_rate", "assignment_z", "missing_outcomes"]]
           episodes  assignment_rate  assignment_z  missing_outcomes
        0       100              0.5           0.0                 1
    """
    draws = treatment_draws(log)
    executed, fidelity_note = executed_arms(log)
    as_assigned = np.where(np.isnan(executed), np.nan, executed == log.arm)
    missing, missing_note = _missing_outcomes(log)
    arms = pd.DataFrame([_arm_row(log, arm, as_assigned, missing) for arm in range(log.n_arms)])
    # A mixture of regimes is often all but certain of the arm, and the weights of such rows would drown the others.
    uncertain = (Draws.of(log, arm, each.variance > 0.01) for arm, each in enumerate(draws, start=1))
    balance = _balance(log, draws if log.regimes is None else list(uncertain))
    read_shadow(log).warn_if_set_aside()
    has_verdict = log.rows[log.family("shadow_verdict")].notna().to_numpy()
    row = {
        "episodes": log.n_episodes,
        "rows": len(log.rows),
        "tasks": log.rows["task"].nunique() if "task" in log.rows else 0,
        "phases": log.rows["phase"].nunique() if "phase" in log.rows else 1,
        "arms": log.n_arms,
        **log.arms.control_column,
        **({"regimes": len(log.regimes.names)} if log.regimes else {}),
        "eligible_share": log.eligible.mean(),
        "forced_rows": log.forced.sum(),
        "assignment_rate": _mean(log.arm[log.eligible] > 0),
        "mean_propensity": _mean(1 - log.propensity[log.eligible, 0], skipna=False),
        "assignment_z": max((each.z(np.ones(len(log.rows))) for each in draws), key=abs),
        "max_imbalance": balance["difference"].abs().max(),
        "max_imbalance_z": balance["z"].abs().max(),
        "fidelity": _mean(as_assigned[log.eligible]),
        "missing_outcomes": int(missing[log.offsets[:-1]].sum()) if log.outcome_names else None,
        **{f"missing_outcomes_arm_{arm}": count for arm, count in enumerate(arms["missing_outcomes"])},
        "shadow_coverage": _mean(has_verdict[log.eligible & ~log.forced]) if has_verdict.size else 0.0,
        "features": ", ".join(log.features),
        "left_out": ", ".join(log.left_out),
        **log.status,
    }
    balance_note = (
        "Balance is the weighted difference between a treatment and control, in standard deviations of the "
        "feature's ranks or commonest values. If the propensities are right, z is rarely beyond 3."
    )
    return Health(pd.DataFrame([row]), (balance_note, fidelity_note, missing_note), arms, balance, _regimes(log))


def _mean(values: np.ndarray, skipna: bool = True) -> float:
    """Return the mean, or NaN if there are no values. Unlike numpy, pandas gives no warning for that."""
    return pd.Series(values.ravel(), dtype=float).mean(skipna=skipna)


def _missing_outcomes(log: Log) -> tuple[Floats, str]:
    """Return an indicator, shape [rows], that a row's episode lacks the primary outcome, and a note about that."""
    if not log.outcome_names:
        note = "The log has no terminal outcome, so only proximal effects can be estimated."
        return np.full(len(log.rows), np.nan), note
    name = log.outcome_names[0]
    note = (
        f"An episode with no {name} is counted under each arm that it drew. "
        "Estimates leave such episodes out, and evaluate bounds their influence."
    )
    return np.isnan(log.outcomes(name))[log.episode_of_row].astype(float), note


def _regimes(log: Log) -> pd.DataFrame:
    """Return `Health.regimes`."""
    if (regimes := log.regimes) is None:
        return pd.DataFrame()
    reviews = pd.Series(episode_sums((log.arm > 0).astype(float), log.offsets)).groupby(regimes.of_episode)
    table = pd.DataFrame({"regime": regimes.names, "episodes": 0, "share": regimes.shares})
    return table.assign(episodes=reviews.size().reindex(table.index, fill_value=0), reviews=reviews.mean())


def _arm_row(log: Log, arm: int, as_assigned: Floats, missing: Floats) -> dict[str, Any]:
    """Return one row of `Health.arms`. Both arrays are indicators of shape [rows], with NaN for unknown."""
    drawn = log.eligible & (log.arm == arm)
    return {
        "arm": log.arms[arm],
        "rows": drawn.sum(),
        "rate": _mean(drawn[log.eligible]),
        "propensity": _mean(log.propensity[log.eligible, arm], skipna=False),
        "fidelity": _mean(as_assigned[drawn]),
        "missing_outcomes": len(np.unique(log.episode_of_row[drawn & (missing == 1)])) if log.outcome_names else None,
        "missing_share": _mean(missing[drawn]),
    }


def _balance(log: Log, draws: list[Draws]) -> pd.DataFrame:
    """Return `Health.balance`: for each feature, the signal and the treatment with the largest |z|.

    The difference is the mean of x (A - p) / (p (1 - p)) for a standardized signal x. That is the inverse-propensity
    weighted mean of x under the treatment, minus the same under control.
    """
    rows = []
    for name in ("step", *log.features, *(name for name in log.left_out if not (log.regimes and name == REGIME))):
        contrasts = []
        for label, signal in signals(log.rows[name]):
            for arm, each in enumerate(draws, start=1):
                values = signal[each.rows]
                if values.size and np.ptp(values) > 0:
                    weighted = np.zeros(len(signal))
                    weighted[each.rows] = (values - values.mean()) / values.std() / each.variance[each.rows]
                    difference = (weighted * each.centred)[each.rows].mean()
                    contrasts.append((f"{name} {label}".strip(), log.arms[arm], difference, each.z(weighted)))
        rows += sorted(contrasts, key=lambda contrast: abs(contrast[3]))[-1:]
    return pd.DataFrame(rows, columns=["feature", "arm", "difference", "z"]).astype({"difference": float, "z": float})

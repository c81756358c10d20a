"""Whether a trial ran as designed: `check`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ope.analysis.fidelity import carried_out
from ope.analysis.results import Result
from ope.arrays import Floats
from ope.display.plots import estimates
from ope.display.tables import cell
from ope.log.model import Log
from ope.log.randomization import Draws, signals
from ope.models.shadow import read_shadow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Health(Result):
    """One row for the log. `arms` and `balance` break it down by arm and by feature."""

    arms: pd.DataFrame = field(default_factory=pd.DataFrame)
    balance: pd.DataFrame = field(default_factory=pd.DataFrame)

    def _summaries(self) -> list[pd.DataFrame]:
        (row,) = self.table.to_dict("records")
        figures = {
            k.replace("_", " "): cell(v) or "-" for k, v in row.items() if not k.startswith("missing_outcomes_arm")
        }
        tables = [pd.DataFrame({"log": figures.keys(), "": figures.values()}), self.arms, self.balance]
        return [table for table in tables if len(table)]

    def plot(self) -> "Figure":
        """How far each feature is from even between the arms."""
        return estimates(
            self.balance.rename(columns={"feature": "name", "z": "value"}), "Imbalance, in standard errors"
        )


def check(log: Log) -> Health:
    """Sizes, draws against propensities, covariate balance, fidelity, and missing outcomes by arm."""
    coins = {arm: Draws.of(log, arm) for arm in range(1, log.n_arms)}
    executed, fidelity_note = carried_out(log)
    delivered = np.where(np.isnan(executed), np.nan, executed == log.arm)
    missing, missing_note = _missing(log)
    arms = pd.DataFrame([_arm_row(log, arm, delivered, missing) for arm in range(log.n_arms)])
    balance = _balance(log, coins)
    read_shadow(log).warn_if_set_aside()
    flipped = log.randomized
    with_verdict = [log.rows[name].notna()[flipped].to_numpy(dtype=float) for name in log.family("shadow_verdict")]
    row = {
        "episodes": log.n_episodes,
        "rows": len(log.rows),
        "tasks": log.rows["task"].nunique() if "task" in log.rows else 0,
        "phases": log.rows["phase"].nunique() if "phase" in log.rows else 1,
        "arms": log.n_arms,
        "eligible_share": float(log.eligible.mean()),
        "forced_rows": int((log.eligible & ~flipped).sum()),
        "assignment_rate": _mean((log.arm > 0)[log.eligible].astype(float)),
        "mean_propensity": _mean(1 - log.propensity[log.eligible, 0], skip_gaps=False),
        "assignment_z": max((coin.z(np.ones(len(flipped))) for coin in coins.values()), key=abs),
        "max_imbalance": float(balance["difference"].abs().max()),
        "max_imbalance_z": float(balance["z"].abs().max()),
        "fidelity": _mean(delivered[log.eligible]),
        "missing_outcomes": int(np.nansum(missing[log.offsets[:-1]])) if log.outcome_names else None,
        **{f"missing_outcomes_arm_{arm}": count for arm, count in enumerate(arms["missing_outcomes"].tolist())},
        "shadow_coverage": _mean(np.concatenate(with_verdict)) if with_verdict else 0.0,
        "features": ", ".join(log.features),
        "left_out": ", ".join(log.left_out),
        **log.status,
    }
    notes = (
        "Balance is the weighted difference between a treatment and control, in standard deviations of the "
        "feature's ranks or commonest values. Chance alone rarely gives a z beyond 3.",
        fidelity_note,
        missing_note,
    )
    return Health(pd.DataFrame([row]), notes, arms, balance)


def _mean(values: Floats, skip_gaps: bool = True) -> float:
    values = values[~np.isnan(values)] if skip_gaps else values
    return float(values.mean()) if values.size else np.nan


def _missing(log: Log) -> tuple[Floats, str]:
    if not log.outcome_names:
        return np.full(
            len(log.rows), np.nan
        ), "The log has no terminal outcome, so only proximal effects can be estimated."
    name = log.outcome_names[0]
    note = (
        f"An episode with no {name} is counted under each arm that it drew. "
        "Estimates leave such episodes out, and evaluate bounds their influence."
    )
    return np.isnan(log.outcomes(name))[log.episode_of_row].astype(float), note


def _arm_row(log: Log, arm: int, delivered: Floats, missing: Floats) -> dict[str, Any]:
    drawn = log.eligible & (log.arm == arm)
    return {
        "arm": arm,
        "rows": int(drawn.sum()),
        "rate": _mean(drawn[log.eligible].astype(float)),
        "propensity": _mean(log.propensity[log.eligible, arm], skip_gaps=False),
        "fidelity": _mean(delivered[drawn]),
        "missing_outcomes": len(np.unique(log.episode_of_row[drawn & (missing == 1)])) if log.outcome_names else None,
        "missing_share": _mean(missing[drawn]),
    }


def _balance(log: Log, coins: dict[int, Draws]) -> pd.DataFrame:
    """For each feature, the value and treatment that are least balanced."""
    rows = []
    for name in ("step", *log.features, *log.left_out):
        contrasts = []
        for label, signal in signals(log.rows[name]):
            for arm, coin in coins.items():
                if coin.rows.any() and np.ptp(signal[coin.rows]) > 0:
                    standard = (signal - signal[coin.rows].mean()) / signal[coin.rows].std()
                    weighted = np.divide(standard, coin.variance, out=np.zeros(len(signal)), where=coin.rows)
                    difference = float((weighted * coin.surprise)[coin.rows].mean())
                    contrasts.append((f"{name} {label}".strip(), arm, difference, coin.z(weighted)))
        rows += sorted(contrasts, key=lambda contrast: abs(contrast[3]))[-1:]
    return pd.DataFrame(rows, columns=["feature", "arm", "difference", "z"]).astype({"difference": float, "z": float})

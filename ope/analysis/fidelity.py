"""Whether assigned reviews were carried out, and the effect of those that were."""

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.estimators.excursions import arm_mean_scores
from ope.files.cells import as_numbers
from ope.inference.estimate import UNKNOWN, Estimate, ratio
from ope.log.model import Log

_UNDELIVERED = ("timeout", "error", "crash", "cancelled")
_LEAST_UPTAKE_Z = 6  # below this, a ratio's interval cannot be trusted


def carried_out(log: Log) -> tuple[Floats, str]:
    """Per row, the arm that was really carried out, or NaN if the log does not say; and how that is known."""
    if "executed" in log.rows:
        executed = as_numbers(log.rows["executed"]).values
        on_control = executed[log.eligible & (log.arm == 0) & ~np.isnan(executed)]
        # Some logs mean "the call ran" by this column; there control rows are mostly 1, not 0.
        if on_control.size and on_control.mean() < 0.5:
            return executed, "Fidelity is the share of eligible rows whose executed arm is the assigned one."
    if "verdict" in log.rows:
        reviewed = (log.rows["verdict"].notna() & ~log.rows["verdict"].isin(_UNDELIVERED)).to_numpy()
        arms = np.where(log.arm > 0, log.arm * reviewed, np.nan)
        return arms, "Fidelity is the share of assigned reviews that gave a verdict."
    return np.full(len(log.rows), np.nan), "Fidelity is unknown: the log has no verdict, and no executed arm."


def compliance(log: Log, arm: int, executed: Floats, rows: Bools, effect: Estimate, cluster: Ints) -> dict[str, float]:
    """The share of these rows' assigned reviews that ran, and the effect where being assigned one makes it run.

    That is the effect by assignment over the rise in reviews run. It assumes that a review which fails to run changes
    nothing, and that assignment never prevents one.
    """
    drawn, executed = log.arm[rows], executed[rows]
    ran = np.where(np.isnan(executed), np.where(drawn == 0, 0.0, np.nan), executed == arm)
    fidelity, complier = np.nan, UNKNOWN
    if np.isfinite(ran[drawn == arm]).any() and (drawn == 0).any():
        treated, control = (arm_mean_scores(ran, drawn == k, log.propensity[rows, k]) for k in (arm, 0))
        fidelity, uptake = float(treated.mean()), Estimate.from_scores(treated - control, cluster)
        if uptake.value > _LEAST_UPTAKE_Z * uptake.se and not np.isnan(effect.se):
            complier = ratio(effect, uptake)
    return {"fidelity": fidelity, **complier.columns("complier_effect", "complier_")}

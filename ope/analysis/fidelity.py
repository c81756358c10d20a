"""Fidelity, the share of assigned reviews that were carried out, and the effect of those that were."""

import numpy as np

from ope.arrays import Bools, Floats, Ints
from ope.estimators.excursions import arm_mean_scores
from ope.files.cells import as_numbers
from ope.inference.estimate import UNKNOWN, Estimate, ratio
from ope.log.model import Log
from ope.tuning import TUNING

_FAILED_VERDICTS = ("timeout", "error", "crash", "cancelled")


def executed_arms(log: Log) -> tuple[Floats, str]:
    """Return the arm that was carried out on each row, and a sentence that says how that is known.

    The arms have shape [rows], and are NaN where the log does not say.
    """
    if "executed" in log.rows:
        executed = as_numbers(log.rows["executed"]).values
        on_control = executed[log.eligible & (log.arm == 0) & ~np.isnan(executed)]
        # In some logs this column means "the tool call ran", and is not an arm. Their control rows are mostly 1.
        if on_control.size and on_control.mean() < 0.5:
            return executed, "Fidelity is the share of eligible rows whose executed arm is the assigned one."
    if "verdict" in log.rows:
        reviewed = (log.rows["verdict"].notna() & ~log.rows["verdict"].isin(_FAILED_VERDICTS)).to_numpy()
        arms = np.where(log.arm > 0, log.arm * reviewed, np.nan)
        return arms, "Fidelity is the share of assigned reviews that gave a verdict."
    return np.full(len(log.rows), np.nan), "Fidelity is unknown: the log has no verdict, and no executed arm."


def compliance_columns(
    log: Log, arm: int, executed: Floats, rows: Bools, effect: Estimate, cluster: Ints
) -> dict[str, float]:
    """Return one group's `fidelity` and its `complier_effect`, with the latter's standard error and interval.

    The complier effect is the effect of a review on the rows where assigning one makes it run. It is the effect of
    assignment divided by the uptake, which is how much assignment raises the probability that the review runs. This
    assumes that a review which fails to run changes nothing, and that assignment never prevents a review.

    Args:
        log: The log.
        arm: The treatment.
        executed: The result of `executed_arms`, shape [rows].
        rows: The group's rows, as a mask of shape [rows].
        effect: The effect of assignment in the group.
        cluster: The cluster number of each of the group's rows.
    """
    drawn, executed = log.arm[rows], executed[rows]
    ran = np.where(np.isnan(executed), np.where(drawn == 0, 0.0, np.nan), executed == arm)
    fidelity, complier = np.nan, UNKNOWN
    if np.isfinite(ran[drawn == arm]).any() and (drawn == 0).any():
        treated, control = (arm_mean_scores(ran, drawn == k, log.propensity[rows, k]) for k in (arm, 0))
        fidelity = float(treated.mean())
        uptake = Estimate.from_scores(treated - control, cluster)
        # A ratio's interval is unreliable unless its denominator is far from 0.
        if uptake.value > TUNING.min_uptake_z * uptake.se and not np.isnan(effect.se):
            complier = ratio(effect, uptake)
    return {"fidelity": fidelity, **complier.columns("complier_effect", "complier_")}

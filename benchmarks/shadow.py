"""The power of the shadow test, where approvals do change the outcome."""

import warnings

import pandas as pd
from joblib import Parallel, delayed

import ope
import policies
from tests.trial_worlds import ledger, ledger_gain_of_always

EFFECTS = (-0.01, -0.02, -0.03, -0.04, -0.05)


def one_trial(effect: float, seed: int) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        log = ope.read_log(ledger(2280, seed, tasks=228, approval_effect=effect))
        row = ope.evaluate(log, {"always": policies.rule("always")}).table.iloc[0]
    truth, (low, high) = (
        ledger_gain_of_always(effect),
        row[["shadow_low", "shadow_high"] if row["shadow"] else ["low", "high"]],
    )
    return {
        "effect of one approval": f"{effect:+.2f}",
        "warned": not row["shadow"] or bool({"approval_effect", "shadow_imbalance"} & {*row["diagnostics"]}),
        "full weights used": not row["shadow"],
        "interval covers": row["low"] <= truth <= row["high"],
        "sensitivity range covers": low <= truth <= high,
    }


def power(repeats: int = 100) -> pd.DataFrame:
    results = pd.DataFrame(Parallel(n_jobs=-1)(delayed(one_trial)(e, seed) for e in EFFECTS for seed in range(repeats)))
    return results.groupby("effect of one approval", sort=False).mean().reset_index()

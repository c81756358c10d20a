"""Whether a log holds the arms that a policy needs."""

import keyword

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.diagnostics import Code
from ope.errors import PolicyError, listed, shown, warn
from ope.log.model import Log
from ope.policy import Policy, target_probabilities

_MAX_VALUES = 8


def unsupported_rows(log: Log, target: Floats) -> Bools:
    return ((target > 0) & (log.propensity == 0)).any(axis=1)


def is_supported(log: Log, target: Floats) -> bool:
    return not (target.ravel().take(log.impossible_draws) > 0).any()


def describe_rows(log: Log, rows: Bools) -> tuple[str | None, bool]:
    """The one-feature rule that singles these rows out best, and whether it matches no other eligible row."""
    options = []
    for name, column in log.eligible_covariates.items():
        inside = column[rows[log.eligible]]
        if inside.isna().any() or inside.empty:
            continue
        label = str(name) if str(name).isidentifier() and not keyword.iskeyword(str(name)) else f"`{name}`"
        is_text = isinstance(column.dtype, pd.CategoricalDtype)
        values = sorted(inside.unique().tolist())
        if len(values) <= _MAX_VALUES:
            options.append((int(column.isin(values).sum()), not is_text, f"{label} in {values!r}"))
        if not is_text:
            options.append((int((column >= values[0]).sum()), True, f"{label} >= {values[0]!r}"))
            options.append((int((column <= values[-1]).sum()), True, f"{label} <= {values[-1]!r}"))
    matched, _, rule = min(options, default=(0, False, None))
    return (rule, matched == rows.sum()) if matched < log.eligible.sum() else (None, False)


def explain_unsupported(log: Log, target: Floats) -> str:
    rows = unsupported_rows(log, target)
    arm = int(np.argmax((target > 0)[rows][0] & (log.propensity[rows][0] == 0)))
    episodes = log.rows["episode"][rows].unique()
    where, _ = describe_rows(log, rows)
    act = "skip a mandatory review" if arm == 0 else f"use arm {arm}, which had probability 0,"
    return (
        f"it would {act} on {rows.sum():,} rows{f' (where {where})' if where else ''} in {len(episodes):,} "
        f"episodes ({listed(episodes, limit=5)}), and {log.source} cannot say what would follow."
    )


def suggest_baseline(log: Log) -> str:
    rule, exact = describe_rows(log, log.propensity[:, 0] == 0)
    return f'--baseline "{rule}"' if exact else "--baseline logged"


def supported_target(name: str, policy: Policy, log: Log) -> Floats:
    target = target_probabilities(name, policy, log)
    if not is_supported(log, target):
        raise PolicyError(
            f"Policy {shown(name)} is unsupported: {explain_unsupported(log, target)} "
            "Make the policy agree with the forced arm on those rows."
            + (f" If it is the baseline, use {suggest_baseline(log)}." if str(policy) == "never" else "")
        )
    return target


def baseline_target(baseline: Policy, log: Log) -> Floats | None:
    target = target_probabilities(str(baseline), baseline, log)
    if is_supported(log, target):
        return target
    warn_of_unsupported_baseline(explain_unsupported(log, target), log)
    return None


def warn_of_unsupported_baseline(reason: str, log: Log) -> None:
    warn(
        Code.BASELINE_UNSUPPORTED,
        f"Gains are empty, because the baseline is unsupported: {reason} "
        f"Use a baseline that keeps the forced reviews, such as {suggest_baseline(log)}.",
    )

"""Support, also called positivity: a log can evaluate a policy only if it could have drawn every arm that it uses."""

import keyword

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.diagnostics import Code
from ope.errors import PolicyError, listed, shown, warn
from ope.log.model import Log
from ope.log.targets import target_probabilities
from ope.policy import Policy

_MAX_LISTED_VALUES = 8


def unsupported_rows(log: Log, target: Floats) -> Bools:
    """Return the rows, shape [rows], on which `target` (shape [rows, arms]) may use an impossible arm."""
    return np.asarray(((target > 0) & ~log.possible).any(axis=1))


def is_supported(log: Log, target: Floats) -> bool:
    """Return whether there are no `unsupported_rows`. This is faster, as it reads only the arms of propensity 0.

    With regimes, support is a matter of whole episodes, and `evaluate` reports a lack of it in the policy's row.
    """
    return log.regimes is not None or not (target.ravel().take(log.impossible_draws) > 0).any()


def describe_rows(log: Log, rows: Bools) -> tuple[str | None, bool]:
    """Describe some eligible rows by a rule on one feature, for use in a message.

    Returns:
        (rule, exact). Of the rules that match all of `rows`, this one matches the fewest other eligible rows. It is
        None if every such rule matches all the eligible rows. `exact` says whether it matches no other row.
    """
    options = []  # (rows matched, whether the feature is a number, rule), so that text wins a tie
    for name, column in log.eligible_covariates.items():
        inside = column[rows[log.eligible]]
        if inside.isna().any() or inside.empty:
            continue
        label = str(name) if str(name).isidentifier() and not keyword.iskeyword(str(name)) else f"`{name}`"
        is_text = isinstance(column.dtype, pd.CategoricalDtype)
        values = sorted(inside.unique().tolist())
        if len(values) <= _MAX_LISTED_VALUES:
            options.append((column.isin(values).sum(), not is_text, f"{label} in {values!r}"))
        if not is_text:
            options.append(((column >= values[0]).sum(), True, f"{label} >= {values[0]!r}"))
            options.append(((column <= values[-1]).sum(), True, f"{label} <= {values[-1]!r}"))
    matched, _, rule = min(options, default=(0, False, None))
    return (rule, matched == rows.sum()) if matched < log.eligible.sum() else (None, False)


def explain_unsupported(log: Log, target: Floats) -> str:
    """Return a sentence that says where a policy is unsupported. It starts with "it would", to follow a colon."""
    rows = unsupported_rows(log, target)
    arm = int(np.argmax((target > 0)[rows][0] & ~log.possible[rows][0]))
    episodes = log.rows["episode"][rows].unique()
    where, _ = describe_rows(log, rows)
    act = "skip a mandatory review" if arm == 0 else f"use {log.arms.label(arm)}, which had probability 0,"
    return (
        f"it would {act} on {rows.sum():,} rows{f' (where {where})' if where else ''} in {len(episodes):,} "
        f"episodes ({listed(episodes, limit=5)}), and {log.source} cannot say what would follow."
    )


def _suggest_baseline(log: Log) -> str:
    """Return a --baseline option that keeps the log's mandatory reviews."""
    rule, exact = describe_rows(log, ~log.possible[:, 0])
    return f'--baseline "{rule}"' if exact else "--baseline logged"


def supported_target(name: str, policy: Policy, log: Log) -> Floats:
    """Return the policy's probabilities, shape [rows, arms]. Raises a `PolicyError` if the policy is unsupported."""
    target = target_probabilities(name, policy, log)
    if not is_supported(log, target):
        raise PolicyError(
            f"Policy {shown(name)} is unsupported: {explain_unsupported(log, target)} "
            "Make the policy agree with the forced arm on those rows."
            + (f" If it is the baseline, use {_suggest_baseline(log)}." if str(policy) == "never" else "")
        )
    return target


def baseline_target(baseline: Policy, log: Log) -> Floats | None:
    """Return the baseline's probabilities, shape [rows, arms]. If it is unsupported, warn and return None."""
    target = target_probabilities(str(baseline), baseline, log)
    if is_supported(log, target):
        return target
    warn(
        Code.BASELINE_UNSUPPORTED,
        f"Gains are empty, because the baseline is unsupported: {explain_unsupported(log, target)} "
        f"Use a baseline that keeps the forced reviews, such as {_suggest_baseline(log)}.",
    )
    return None

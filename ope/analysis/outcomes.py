"""Which results an analysis is about, and what the user has declared of them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ope.arrays import Bools, Floats
from ope.errors import LogError
from ope.files.names import as_names, find_name
from ope.fitting.fit import Fit
from ope.log.model import Log


def results_asked(log: Log, asked: Iterable[str] | None) -> list[str]:
    """Outcome and cost columns, by name, with or without their prefix. "all" stands for every one."""
    primary, costs = log.outcome_name, [name for name in log.family("cost") if name != "cost"]
    names = []
    for name in as_names(asked):
        if find_name(name, log.outcome_names) or find_name(f"outcome_{name}", log.outcome_names):
            names.append(primary(name))
        elif name == "all":
            names += [*(log.outcome_names or [primary()]), *costs]
        else:
            names.append(find_name(f"cost_{name}", costs) or log.pick("outcome", [*log.outcome_names, *costs], name))
    return list(dict.fromkeys(names)) or [primary()]


def lower_outcomes(log: Log, declared: Iterable[str]) -> set[str]:
    known = [*log.outcome_names, *log.family("proximal")]
    return {find_name(f"proximal_{name}", known) or log.pick("outcome", known, name) for name in as_names(declared)}


def with_range(log: Log, fitted: Fit, declared: tuple[float, float] | None) -> Fit:
    if declared is None:
        return fitted
    return replace(fitted, declared_range=checked_range(log.source, fitted.outcome, fitted.totals, declared))


def checked_range(
    source: str, outcome: str, seen: Floats, declared: tuple[float, float] | None
) -> tuple[float, float] | None:
    if declared is None:
        return None
    low, high = map(float, declared)
    least, most = np.nanmin(seen), np.nanmax(seen)
    if not -np.inf < low <= least <= most <= high < np.inf or low == high:
        raise LogError(
            f"{source}: {outcome} runs from {least:g} to {most:g}, which the range {low:g} to {high:g} "
            "does not hold. Give the least and the greatest value that it could take."
        )
    return low, high


def missing_by_arm(log: Log, missing: Bools) -> list[int]:
    """How many of the marked episodes drew each arm."""
    rows = missing[log.episode_of_row] & log.eligible
    return [len(np.unique(log.episode_of_row[rows & (log.arm == arm)])) for arm in range(log.n_arms)]

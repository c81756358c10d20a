"""The results that an analysis is about: outcomes, with their directions, and costs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import LogError, warn
from ope.files.names import as_names, find_name
from ope.log.model import Log


@dataclass(frozen=True)
class Outcome:
    """A result and its direction.

    Values and gains always keep the result's own sign. Code that asks whether a gain is good multiplies it by `sign`.
    """

    name: str
    lower_is_better: bool = False

    @classmethod
    def of(cls, log: Log, name: str, lower_is_better: Iterable[str] = ()) -> "Outcome":
        """Return the result in the column `name`, with the direction that the log or `lower_is_better` declares."""
        return cls(name, name in cost_names(log) or name in {*log.lower_is_better, *directed(log, lower_is_better)})

    @property
    def sign(self) -> int:
        """1 if a positive gain is an improvement, and -1 if a negative one is."""
        return -1 if self.lower_is_better else 1

    @property
    def better(self) -> str:
        """The direction as results print it: "lower" or "higher"."""
        return "lower" if self.lower_is_better else "higher"

    @property
    def direction_note(self) -> str:
        """The sentence that tells a reader the direction, and whether it was only assumed."""
        if self.lower_is_better:
            return f"Lower {self.name} is better, so a negative gain is an improvement."
        return f"Higher {self.name} is assumed to be better. If it is not, add --lower-is-better {self.name}."


def cost_names(log: Log) -> list[str]:
    """Return the log's cost_NAME columns."""
    return [name for name in log.family("cost") if name != "cost"]


def directed(log: Log, names: Iterable[str]) -> set[str]:
    """Return the columns that a `lower_is_better` argument names, with or without their prefixes."""
    known = [*log.outcome_names, *log.family("proximal"), *cost_names(log)]

    def column(name: str) -> str:
        spellings = (name, f"outcome_{name}", f"proximal_{name}", f"cost_{name}")
        found = next(filter(None, (find_name(spelling, known) for spelling in spellings)), None)
        is_reward = find_name(name, ["reward"]) and "reward" in log.rows and "outcome" not in log.rows
        return found or ("outcome" if is_reward else log.pick("outcome", known, name))

    return {column(name) for name in as_names(names)}


def result_names(log: Log, asked: Iterable[str] | None) -> list[str]:
    """Return the outcome and cost columns that were asked for. "all" names every one, and None the primary outcome."""
    costs, names = cost_names(log), []
    for name in as_names(asked):
        if find_name(name, log.outcome_names) or find_name(f"outcome_{name}", log.outcome_names):
            names.append(log.outcome_name(name))
        elif name == "all":
            names += [*(log.outcome_names or [log.outcome_name()]), *costs]
        else:
            names.append(find_name(f"cost_{name}", costs) or log.pick("outcome", [*log.outcome_names, *costs], name))
    return list(dict.fromkeys(names)) or [log.outcome_name()]


def read_costs(log: Log, name: str) -> Floats:
    """Return a cost column with its empty cells filled in, shape [rows].

    If no control row has a cost, an empty cell on a control row is 0. Any other gets the mean of its arm.
    """
    costs, control = log.rows[name].to_numpy(), log.arm == 0
    if not np.nan_to_num(costs[control]).any():
        costs = np.where(control, 0.0, costs)
    for arm in np.unique(log.arm[np.isnan(costs)]):
        drew = log.arm == arm
        label = log.arms.label(arm)
        if np.isnan(costs[drew]).all():
            raise LogError(f"{log.source}: {name} is empty on every row of {label}. Fill it in; 0 is not assumed.")
        empty = np.isnan(costs[drew]).sum()
        warn(Code.MISSING_COSTS, f"{empty:,} rows of {label} have no {name}, and are given that arm's mean.")
        costs = np.where(drew & np.isnan(costs), np.nanmean(costs[drew]), costs)
    return costs

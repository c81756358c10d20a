"""What `ope` needs of a policy, and how one is put to a log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.errors import LogError, PolicyError, shown
from ope.log.model import Log


@runtime_checkable
class Policy(Protocol):
    """Chooses an arm from a row's features and step.

    A policy may also have `features`, the names that it reads. Without that it is taken to read them all.
    One whose `remembers` is true also gets an `episode` column, and every eligible row of each episode so far, in
    order. Its answer for a row must not depend on later ones.
    """

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """The chance of each arm, shape [rows, arms]. Arms left off the end have chance 0."""
        ...


class Never:
    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return np.tile([1.0, 0.0], (len(features), 1))

    def __str__(self) -> str:
        return "never"


class Logged:
    """The log's own coin."""

    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        raise PolicyError("'logged' is the coin of a log, so it cannot decide new rows. Use a rule or a router.")

    def __str__(self) -> str:
        return "logged"


@dataclass(frozen=True)
class Tabulated:
    """Chances that were worked out beforehand, for the eligible rows of one log."""

    chances: Floats
    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return self.chances


def check_named(policies: Mapping[str, Policy]) -> None:
    if not isinstance(policies, Mapping) or not policies:
        raise PolicyError("Pass one or more policies by name, as in {'mine': policies.rule('step >= 2')}.")


def checked_probabilities(policy: Policy, features: pd.DataFrame, arms: int) -> Floats:
    """The policy's answer, widened to `arms` columns."""
    chances = np.asarray(policy.probabilities(features), dtype=float)
    if chances.ndim != 2 or len(chances) != len(features):
        raise PolicyError(
            f"probabilities() returned shape {chances.shape} for {len(features)} rows. Return [rows, arms]."
        )
    if not ((chances >= 0).all() and (np.abs(chances @ np.ones(chances.shape[1]) - 1) < 1e-6).all()):
        raise PolicyError("probabilities() must return rows that are not negative and add up to 1.")
    if chances[:, arms:].any():
        raise PolicyError(f"it chooses an arm above {arms - 1}, which does not exist here. Keep it to those arms.")
    return (
        chances
        if chances.shape[1] == arms
        else np.pad(chances[:, :arms], [(0, 0), (0, max(0, arms - chances.shape[1]))])
    )


def remembers(policy: Policy) -> bool:
    return bool(getattr(policy, "remembers", False))


def shown_to(policy: Policy, log: Log) -> pd.DataFrame:
    """The eligible rows, as a copy that the policy may change."""
    rows = log.eligible_covariates
    return rows.assign(episode=log.episode_of_row[log.eligible]) if remembers(policy) else rows.copy(deep=False)


def columns_read(policy: Policy, log: Log) -> set[str]:
    if isinstance(policy, Logged):
        return {"propensity"}
    names = getattr(policy, "features", None)
    return set(log.covariates.columns) if names is None else {log.readable(name) for name in names}


def target_probabilities(name: str, policy: Policy, log: Log) -> Floats:
    """[row, arm] chances under the policy; on an ineligible row it has no say."""
    if not isinstance(policy, Policy):
        raise PolicyError(
            f"Policy {shown(name)} is a {type(policy).__name__}, which has no probabilities() method. "
            "Make a policy from text with policies.rule(...)."
        )
    if isinstance(policy, Logged):
        return log.propensity.copy()
    try:
        columns_read(policy, log)
        chances = checked_probabilities(policy, shown_to(policy, log), log.n_arms)
    except LogError as cause:
        raise PolicyError(f"Policy {shown(name)}: {cause}") from None
    if len(chances) == len(log.rows):
        return np.array(chances, order="C")
    # An ineligible row takes the sure arm 0 that is put first.
    return np.vstack([np.eye(1, log.n_arms), chances]).take(np.cumsum(log.eligible) * log.eligible, axis=0)

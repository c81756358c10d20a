"""The `Policy` protocol, the built-in policies, and the check of a policy's answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from ope.arms import Arm, Arms
from ope.arrays import Floats
from ope.errors import PolicyError

ROUNDING = 1e-12  # a probability this close to 0 or to 1 differs from it only by floating-point error


@runtime_checkable
class Policy(Protocol):
    """Anything that gives the probability of each arm from a row's features and step.

    Any object with a `probabilities` method is a policy, and it need not inherit from this class. Rules and routers
    from the `policies` package are policies. The attributes are optional.

    Attributes:
        features: The names of the columns that the policy reads. Without it, the policy is assumed to read them all.
        remembers: If true, the policy also gets an `episode` column, and it gets every eligible row of each episode
            so far, in order. Its answer for a row must not depend on later rows.
        arms: The name of the arm in each column of `probabilities`. They are matched by name to the arms of a log or
            a trial. Without it, the columns are taken in the log's own order.

    Examples:
        >>> import numpy as np, ope, pandas as pd
        >>> class ReviewWrites:
        ...     features = ("write",)
        ...
        ...     def probabilities(self, features):
        ...         review = features["write"].to_numpy(dtype=float)
        ...         return np.column_stack([1 - review, review])
        >>> isinstance(ReviewWrites(), ope.Policy)
        True
        >>> ReviewWrites().probabilities(pd.DataFrame({"write": [0, 1]})).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return the probability of each arm on each row.

        Args:
            features: One row for each eligible decision, with `step` and the features known before the draw.

        Returns:
            Probabilities of shape [rows, arms], with control in column 0. Each row must add up to 1. If there are
            fewer columns than arms, the remaining arms have probability 0.
        """
        ...


class Never:
    """The policy that never reviews. It is the default baseline."""

    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return np.tile([1.0, 0.0], (len(features), 1))

    def __str__(self) -> str:
        return "never"


class Logged:
    """A marker for the logging policy of whichever log is being evaluated. It cannot decide new rows."""

    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        raise PolicyError("'logged' is a log's logging policy, so it cannot decide new rows. Use a rule or a router.")

    def __str__(self) -> str:
        return "logged"


@dataclass(frozen=True)
class Tabulated:
    """A policy for one log only, given as a table of probabilities with shape [eligible rows, arms]."""

    table: Floats
    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return self.table


def check_named(policies: Mapping[str, Policy]) -> None:
    """Raise a `PolicyError` unless this is a mapping with at least one policy."""
    if not isinstance(policies, Mapping) or not policies:
        raise PolicyError("Pass one or more policies by name, as in {'mine': policies.rule('step >= 2')}.")


def checked_probabilities(policy: Policy, features: pd.DataFrame, arms: Arms | int) -> Floats:
    """Call the policy, validate its answer, and return it with exactly one column for each arm, shape [rows, arms]."""
    arms = arms if isinstance(arms, Arms) else Arms.numbered(arms)
    answer = np.asarray(policy.probabilities(features), dtype=float)
    if answer.ndim != 2 or len(answer) != len(features):
        raise PolicyError(
            f"probabilities() returned shape {answer.shape} for {len(features)} rows. Return [rows, arms]."
        )
    columns = answer.shape[1]
    totals = answer @ np.ones(columns)
    if -ROUNDING < (least := answer.min(initial=0)) < 0:
        answer, least = np.maximum(answer, 0), 0
    if not (least >= 0 and totals.min(initial=1) > 1 - 1e-6 and totals.max(initial=1) < 1 + 1e-6):
        raise PolicyError("probabilities() must return rows that are not negative and add up to 1.")
    if (names := arm_names(policy, arms)) is not None:
        return _by_name(answer, names, arms)
    if answer[:, len(arms) :].any():
        raise PolicyError(f"it chooses an arm above {len(arms) - 1}, which does not exist here. Keep it to those arms.")
    if columns == len(arms):
        return answer
    return np.pad(answer[:, : len(arms)], [(0, 0), (0, max(0, len(arms) - columns))])


def arm_names(policy: Policy, arms: Arms) -> Sequence[Arm] | None:
    """Return the names of the policy's columns, or None if they are to be taken in the order of `arms`."""
    names = getattr(policy, "arms", None)
    if isinstance(names, Arms):
        return names if names.named else None
    # A user's class may have had an attribute of this name for its own purposes, so it counts only among named arms.
    is_names = arms.named and isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
    return names if is_names else None


def check_arms(policy: Policy, arms: Arms) -> None:
    """Raise a `PolicyError` if a rule names an unknown arm, even in a case that no row reaches."""
    if callable(numbered := getattr(policy, "numbered", None)) and isinstance(getattr(policy, "arms", None), Arms):
        numbered(arms)


def _by_name(answer: Floats, names: Sequence[Arm], arms: Arms) -> Floats:
    """Return the answer with its columns in the order of `arms`. An arm that it never chooses need not exist."""
    if len(names) != answer.shape[1]:
        raise PolicyError(f"it lists {len(names)} arms, but probabilities() returned {answer.shape[1]} columns.")
    if tuple(names) == arms:
        return answer
    ordered = np.zeros((len(answer), len(arms)))
    for column in np.flatnonzero(answer.any(axis=0)).tolist():
        ordered[:, arms.position(names[column])] += answer[:, column]
    return ordered


def remembers(policy: Policy) -> bool:
    """Return whether the policy needs the earlier rows of each episode."""
    return bool(getattr(policy, "remembers", False))

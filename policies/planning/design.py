"""The logging coin under which a set of candidates is told from the baseline most precisely."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools, Floats, Ints
from ope.errors import InputError, PolicyError, shown
from ope.models.shadow import Shadow, read_shadow
from ope.models.trajectories import merge_equivalent_arms
from ope.policy import Policy
from policies.planning.coin import Coin
from policies.routers.router import as_rule
from policies.rules.conditions import Condition, Constant, joined, negation
from policies.rules.rule import Rule

_MOST_PATTERNS, _GRID = 200, 0.05
_WORTHWHILE = 1.1  # a smaller saving does not repay a coin that is harder to read
_CARRY_OF_AUTO = 0.5  # of the way from a blip model to full weights; it is about this with shadow verdicts


class VarianceModel:
    """The variance of each candidate's gain under any coin, up to a factor, on the pilot's own paths.

    Rows at which every policy acts alike form a *pattern*. With g = sum over arms of u v / p - 1 at each decision,
    the corrections of policies u and v covary as (product of (1 + c^2 g) - 1) / c^2, where c is the share of the
    weights that the estimator carries.
    """

    def __init__(
        self, pilot: ope.Log, candidates: Sequence[Policy], baseline: Policy, estimator: str, shadow: bool
    ) -> None:
        self.rules = [_required_rule(policy) for policy in (baseline, *candidates)]
        self.features, self.n_arms = pilot.eligible_covariates, pilot.n_arms
        if max(rule.n_arms for rule in self.rules) > self.n_arms:
            raise PolicyError(f"A candidate picks an arm that {pilot.source} does not have. Keep to its arms.")
        arms = np.column_stack([rule.arms(self.features) for rule in self.rules])
        self.patterns, self.pattern_of_row = np.unique(arms, axis=0, return_inverse=True)
        if len(self.patterns) > _MOST_PATTERNS:
            raise InputError(f"The candidates split rows over {_MOST_PATTERNS} ways. Plan for fewer of them.")
        approving = (read_shadow(pilot) if shadow else Shadow.unused(pilot)).like_control[pilot.eligible]
        cells, cell_of_row = np.unique(np.column_stack([self.pattern_of_row, approving]), axis=0, return_inverse=True)
        self._pattern, self._approving = cells[:, 0], cells[:, 1:].astype(bool)
        counts = np.zeros((pilot.n_episodes, len(cells)))
        np.add.at(counts, (pilot.episode_of_row[pilot.eligible], cell_of_row), 1)
        self._counts, repeats = np.unique(counts, axis=0, return_counts=True)
        self._shares, self.rows_per_episode = repeats / repeats.sum(), np.bincount(self.pattern_of_row) / len(counts)
        self._targets = np.stack(
            [
                merge_equivalent_arms(np.eye(self.n_arms)[each[self._pattern]], self._approving)
                for each in self.patterns.T
            ]
        )
        self._carry = _CARRY_OF_AUTO if estimator in ("auto", "snmm") else 1.0

    def variances(self, chances: Floats) -> Floats:
        """By candidate, for chances by [pattern, arm]."""
        pooled = merge_equivalent_arms(chances[self._pattern], self._approving)
        over = np.divide(self._targets, pooled, out=np.zeros_like(self._targets), where=pooled > 0)

        def moments(g: Floats) -> Floats:
            factors = np.log(np.maximum(1 + self._carry**2 * g, 1e-300))
            return self._shares @ np.exp(np.minimum(self._counts @ factors.T, 600)) / self._carry**2

        own, shared = (
            moments((over * self._targets).sum(axis=2) - 1),
            moments((over * self._targets[0]).sum(axis=2) - 1),
        )
        return (own + own[0] - 2 * shared)[1:]

    def mean_chances(self, by_row: Floats) -> Floats:
        return pd.DataFrame(by_row).groupby(self.pattern_of_row).mean().to_numpy()

    def best_coin(self, floor: float) -> Coin:
        """It minimises the candidates' total variance, and gives every arm at least `floor` everywhere."""
        from scipy.optimize import minimize
        from scipy.special import softmax

        if not 0 < floor <= 1 / self.n_arms:
            raise InputError(f"floor is {floor}, but must be above 0 and at most {1 / self.n_arms:.3g}.")

        def chances(logits: Floats) -> Floats:
            return floor + (1 - self.n_arms * floor) * softmax(logits.reshape(-1, self.n_arms), axis=1)

        start = np.zeros(len(self.patterns) * self.n_arms)
        found = minimize(
            lambda x: np.log(self.variances(chances(x)).sum() + 1e-300),
            start,
            method="L-BFGS-B",
            bounds=[(-4, 4)] * len(start),
            options={"maxiter": 60},
        )
        even = chances(start)
        if self.variances(even).sum() < _WORTHWHILE * self.variances(chances(found.x)).sum():
            return Coin((Constant(True),), (tuple(even[0].round(9).tolist()),))
        treated = np.maximum(np.round(chances(found.x)[:, 1:] / _GRID) * _GRID, floor)
        treated[np.arange(len(treated)), treated.argmax(axis=1)] -= np.maximum(treated.sum(axis=1) - (1 - floor), 0)
        rounded = np.column_stack([1 - treated.sum(axis=1), treated]).round(9)
        distinct, group = np.unique(rounded, axis=0, return_inverse=True)
        return self._written(distinct, group)

    def _written(self, chances: Floats, group: Ints) -> Coin:
        """The commonest group comes last, and so needs no condition."""
        order = np.argsort(np.bincount(group, self.rows_per_episode), kind="stable")
        open_rows, conditions = np.ones(len(self.features), dtype=bool), []
        for each in order[:-1]:
            inside, ways = group[self.pattern_of_row] == each, []
            for pattern in np.flatnonzero(group == each):
                if (open_rows & (self.pattern_of_row == pattern)).any():
                    ways.append(self._condition(self.patterns[pattern], open_rows & ~inside))
                    open_rows &= ~ways[-1].holds(self.features)
            conditions.append(joined("or", *ways))
        return Coin((*conditions, Constant(True)), tuple(map(tuple, chances[order].tolist())))

    def _condition(self, pattern: Ints, barred: Bools) -> Condition:
        """That each rule gives its arm of the pattern, less the parts not needed to keep out the barred rows."""
        parts = {part: part.holds(self.features[barred]) for part in map(_gives, self.rules, pattern)}
        for part in sorted(parts, key=lambda part: -len(str(part))):
            if not np.all(
                [np.ones(barred.sum(), dtype=bool), *(v for k, v in parts.items() if k != part)], axis=0
            ).any():
                del parts[part]
        return joined("and", *parts)


def _gives(rule: Rule, arm: int) -> Condition:
    ways = []
    unmet: list[Condition] = []
    for condition, its_arm in (*rule.cases, (Constant(True), 0)):
        ways += [joined("and", *unmet, condition)] * int(its_arm == arm)
        unmet.append(negation(condition))
    return joined("or", *ways)


def _required_rule(policy: Policy) -> Rule:
    if (rule := as_rule(policy)) is None:
        raise PolicyError(
            f"A coin can be designed only for rules and trees, which {shown(policy)} is not. Leave it out."
        )
    return rule

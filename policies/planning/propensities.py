"""Designing the logging policy that estimates a set of candidates' gains most precisely."""

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools, Floats, Ints
from ope.errors import InputError, PolicyError, shown
from ope.models.shadow import Shadow, read_shadow, wants_shadow
from ope.models.trajectories import merge_equivalent_arms
from ope.policy import Policy
from policies.planning.logging_policy import LoggingPolicy
from policies.planning.plan import Plan
from policies.routers.router import as_rule
from policies.rules.conditions import ALWAYS, Condition, joined
from policies.rules.rule import Rule

_MAX_PATTERNS = 200
_GRID = 0.05  # propensities are rounded to multiples of this
_MIN_VARIANCE_RATIO = 1.1  # a smaller saving over uniform propensities does not justify a more complex design
_TRACE_OF_AUTO = 0.5  # roughly the trace parameter, lambda, that `auto` chooses when there are shadow verdicts


class VarianceModel:
    """Predicts the variance of each candidate's gain under any logging policy, up to a constant factor.

    It assumes that episodes meet the same decisions as in the pilot. Rows form a *pattern* if each policy takes the
    same arm on all of them, and a design gives one set of propensities to each pattern.

    For policies u and v and propensities p, let g be (the sum over arms of u v / p) - 1 at each decision. The two
    policies' weighted corrections then have covariance (the product over decisions of (1 + c^2 g) - 1) / c^2, where c
    is the estimator's trace parameter, lambda.
    """

    def __init__(self, pilot: ope.Log, plan: Plan) -> None:
        self.arms, self._names = pilot.arms, pilot.arm_names
        self.rules = [
            _require_rule(policy).numbered(pilot.arms) for policy in (plan.baseline, *plan.candidates.values())
        ]
        self.features, self.n_arms = pilot.eligible_covariates, pilot.n_arms
        if max(rule.n_arms for rule in self.rules) > self.n_arms:
            raise PolicyError(f"A candidate picks an arm that {pilot.source} does not have. Use only the pilot's arms.")
        arms = np.column_stack([rule.choose(self.features) for rule in self.rules])
        self.patterns, self.pattern_of_row = np.unique(arms, axis=0, return_inverse=True)
        if len(self.patterns) > _MAX_PATTERNS:
            raise InputError(f"The candidates divide the rows into over {_MAX_PATTERNS} groups. Use fewer candidates.")
        self.rows_per_episode = np.bincount(self.pattern_of_row) / pilot.n_episodes
        # A cell is a pattern together with the set of arms that would approve.
        shadow = read_shadow(pilot) if wants_shadow(plan.terms.shadow) else Shadow.unused(pilot)
        approving = shadow.like_control[pilot.eligible]
        cells, cell_of_row = np.unique(np.column_stack([self.pattern_of_row, approving]), axis=0, return_inverse=True)
        self._pattern, self._approving = cells[:, 0], cells[:, 1:].astype(bool)
        counts = np.zeros((pilot.n_episodes, len(cells)))
        np.add.at(counts, (pilot.episode_of_row[pilot.eligible], cell_of_row), 1)
        self._counts, repeats = np.unique(counts, axis=0, return_counts=True)
        self._shares = repeats / repeats.sum()
        one_hot = np.eye(self.n_arms)[self.patterns[self._pattern].T]  # [policies, cells, arms]
        self._targets = np.stack([merge_equivalent_arms(each, self._approving) for each in one_hot])
        self._trace = _TRACE_OF_AUTO if plan.terms.estimator in ("auto", "snmm") else 1.0

    def variances(self, propensities: Floats) -> Floats:
        """Return the variance of each candidate's gain, shape [candidates], for propensities [patterns, arms]."""
        merged = merge_equivalent_arms(propensities[self._pattern], self._approving)
        ratios = np.divide(self._targets, merged, out=np.zeros_like(self._targets), where=merged > 0)

        def second_moments(others: Floats) -> Floats:
            g = (ratios * others).sum(axis=2) - 1
            factors = np.log(np.maximum(1 + self._trace**2 * g, 1e-300))
            return self._shares @ np.exp(np.minimum(self._counts @ factors.T, 600)) / self._trace**2

        own, with_baseline = second_moments(self._targets), second_moments(self._targets[0])
        return (own + own[0] - 2 * with_baseline)[1:]

    def mean_by_pattern(self, propensities: Floats) -> Floats:
        """Average propensities of shape [rows, arms] within each pattern. Returns shape [patterns, arms]."""
        return pd.DataFrame(propensities).groupby(self.pattern_of_row).mean().to_numpy()

    def best_design(self, floor: float) -> LoggingPolicy:
        """Return the logging policy that minimises the total variance, with every propensity at least `floor`."""
        from scipy.optimize import minimize
        from scipy.special import softmax

        if not 0 < floor <= 1 / self.n_arms:
            raise InputError(f"floor is {floor}, but must be above 0 and at most {1 / self.n_arms:.3g}.")

        def propensities(logits: Floats) -> Floats:
            return floor + (1 - self.n_arms * floor) * softmax(logits.reshape(-1, self.n_arms), axis=1)

        start = np.zeros(len(self.patterns) * self.n_arms)
        optimum = minimize(
            lambda logits: np.log(self.variances(propensities(logits)).sum() + 1e-300),
            start,
            method="L-BFGS-B",
            bounds=[(-4, 4)] * len(start),
            options={"maxiter": 60},
        )
        uniform, best = propensities(start), propensities(optimum.x)
        if self.variances(uniform).sum() < _MIN_VARIANCE_RATIO * self.variances(best).sum():
            return LoggingPolicy((ALWAYS,), (tuple(uniform[0].round(9).tolist()),), self._names)
        treated = np.maximum(np.round(best[:, 1:] / _GRID) * _GRID, floor)
        # Rounding must not push control below the floor, so any excess comes off the likeliest treatment.
        treated[np.arange(len(treated)), treated.argmax(axis=1)] -= np.maximum(treated.sum(axis=1) - (1 - floor), 0)
        rounded = np.column_stack([1 - treated.sum(axis=1), treated]).round(9)
        return self._as_policy(*np.unique(rounded, axis=0, return_inverse=True))

    def _as_policy(self, propensities: Floats, group: Ints) -> LoggingPolicy:
        """Write a condition for each group of patterns. The commonest group comes last, and so needs none.

        `propensities` has shape [groups, arms], and `group` has shape [patterns].
        """
        order = np.argsort(np.bincount(group, self.rows_per_episode), kind="stable")
        unmatched, conditions = np.ones(len(self.features), dtype=bool), []
        for each in order[:-1]:
            inside, alternatives = group[self.pattern_of_row] == each, []
            for pattern in np.flatnonzero(group == each):
                if (unmatched & (self.pattern_of_row == pattern)).any():
                    alternatives.append(self._condition(self.patterns[pattern], unmatched & ~inside))
                    unmatched &= ~alternatives[-1].holds(self.features)
            conditions.append(joined("or", *alternatives))
        return LoggingPolicy((*conditions, ALWAYS), tuple(map(tuple, propensities[order].tolist())), self._names)

    def _condition(self, pattern: Ints, excluded: Bools) -> Condition:
        """Return a short condition that holds on the pattern's rows, and on none of the `excluded` rows.

        It starts by requiring each rule to take its arm of the pattern, and drops the parts that are not needed.
        """
        rows = self.features[excluded]
        parts = {part: part.holds(rows) for part in map(Rule.where, self.rules, pattern)}
        for part in sorted(parts, key=lambda part: -len(str(part))):
            others = [holds for other, holds in parts.items() if other != part]
            if not np.all([ALWAYS.holds(rows), *others], axis=0).any():
                del parts[part]
        return joined("and", *parts)


def _require_rule(policy: Policy) -> Rule:
    if (rule := as_rule(policy)) is None:
        raise PolicyError(
            f"A logging policy can be designed only for rules and trees, and {shown(policy)} is neither. Leave it out."
        )
    return rule

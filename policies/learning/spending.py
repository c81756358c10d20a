"""What each arm would spend at each decision: one review, its price, or a logged cost."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Floats, at_arm
from ope.errors import gathered_warnings
from ope.estimators.interface import EstimatorInput
from ope.estimators.totals import budget_scores, cost_amount
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.log.outcomes import read_costs
from ope.models.arm_effects import ArmEffects
from ope.models.fit import Fit
from policies.learning.inputs import Inputs
from policies.routers.models import best_arms
from policies.utility import REVIEWS


@dataclass(frozen=True)
class Spending:
    """The expected amount of one quantity under each arm.

    Attributes:
        log: The log.
        means: Each arm's mean amount per eligible decision, shape [arms].
        logged: The logged amounts, shape [rows], or None if every decision spends exactly `means`.
        by_row: The expected amounts, shape [rows, arms], or None if they do not depend on the features.
    """

    log: Log
    means: Floats
    logged: Floats | None = None
    by_row: Floats | None = None

    @classmethod
    def of(cls, log: Log, name: str, inputs: Inputs) -> "Spending":
        """Model a cost column, or count reviews.

        A cost is taken to be the arm's mean times a factor of the decision, such as the length of its prompt. Each arm
        may then depart from that.
        """
        if name == REVIEWS:
            return cls(log, np.r_[0.0, np.ones(log.n_arms - 1)])
        with gathered_warnings(pass_on=False):  # `train` has given them
            logged = read_costs(log, name)
        rows, arm = log.eligible, log.arm[log.eligible]
        counts = np.bincount(arm, minlength=log.n_arms)
        # An arm that was never drawn is taken to be as dear as any, so that no budget relies on it.
        means = np.where(counts > 0, np.bincount(arm, logged[rows], log.n_arms) / np.maximum(counts, 1), logged.max())
        priced = rows & (means[log.arm] != 0)
        relative = np.where(priced, logged / np.where(priced, means[log.arm], 1), 1.0)
        if np.ptp(relative[priced] if priced.any() else 1) < 1e-9:
            return cls(log, means, logged)
        factor = inputs.cells.quick_fit(relative, 1.0 * priced)
        residual = (relative - factor)[priced]
        own = ArmEffects.fit(inputs.matrix[priced], log.arm[priced], log.n_arms, residual, np.ones(len(residual)))
        by_row = np.maximum(factor[:, None] + own.predict(inputs.matrix), 0) * means
        return cls(log, by_row[rows].mean(axis=0), logged, by_row)

    @property
    def extra(self) -> Floats:
        """Each treatment's mean amount over the control's, shape [treatments]."""
        return self.means[1:] - self.means[0]

    @cached_property
    def variation(self) -> Floats | float:
        """How far that difference is from `extra` on each row, shape [rows, treatments], or 0 if it is constant."""
        return 0.0 if self.by_row is None else self.by_row[:, 1:] - self.by_row[:, :1] - self.extra

    @cached_property
    def under_control(self) -> Floats:
        """The amount on each row if the control is taken, shape [rows]."""
        control = self.means[0] if self.by_row is None else self.by_row[:, 0]
        return np.where(self.log.eligible, control, 0.0 if self.logged is None else self.logged)

    @cached_property
    def _on_eligible(self) -> Floats:
        rows = self.log.eligible
        return np.broadcast_to(self.means, (rows.sum(), len(self.means))) if self.by_row is None else self.by_row[rows]

    def on_logged_decisions(self, arms: np.ndarray) -> float:
        """Return the mean per episode, if the eligible decisions had taken these arms and nothing else had changed."""
        chosen = self.means[arms] if self.by_row is None else at_arm(self._on_eligible, arms)
        return float(chosen.sum() + self.under_control[~self.log.eligible].sum()) / self.log.n_episodes

    @property
    def least(self) -> float:
        """`on_logged_decisions` under the router that takes the arm with the lowest mean wherever it has a choice."""
        allowed = self.log.possible[self.log.eligible]
        return self.on_logged_decisions(best_arms(np.broadcast_to(-self.extra, allowed[:, 1:].shape), allowed))

    def once_deployed(self, fit: Fit, probabilities: Floats) -> Estimate:
        """Estimate the mean per episode under a policy, whose `probabilities` have shape [rows, arms].

        An arm changes which decisions follow it, so `on_logged_decisions` is not enough.
        """
        inputs = EstimatorInput(self.log, fit, probabilities)
        if self.logged is None:
            amount = probabilities @ self.means * self.log.eligible
        else:
            amount = np.where(self.log.eligible, cost_amount(inputs, self.logged, self.by_row), self.logged)
        scores = budget_scores(inputs, amount)
        return Estimate.from_scores(scores, np.arange(len(scores)))

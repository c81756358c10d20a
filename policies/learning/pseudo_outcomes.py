"""Pseudo-outcomes, the targets that learners fit: estimates of each treatment's gain at every decision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arms import one_hot
from ope.arrays import Floats, Ints, at_arm, product_before, sum_after
from ope.models.crossfit import Folds
from ope.models.regressors import ridge
from ope.models.trajectories import merge_equivalent_arms
from policies.learning.inputs import Inputs
from policies.learning.predictors import decisions_of
from policies.learning.response import Response
from policies.learning.smoothing import Decisions, smooth
from policies.learning.tuning import LEARNING
from policies.routers.models import best_arms


@dataclass(frozen=True)
class Charges:
    """What taking an arm costs, in the units of the response.

    Attributes:
        thresholds: Takes gains of shape [rows, treatments], and returns each treatment's mean charge over the
            control's. That includes any budget's Lagrange multiplier, which depends on the gains.
        variation: How far that charge is from its mean on each row, shape [rows, treatments], or 0.
        under_control: The charge on each row if the control is taken, shape [rows], or 0.
    """

    thresholds: Callable[[Floats], Floats]
    variation: Floats | float = 0.0
    under_control: Floats | float = 0.0


@dataclass(frozen=True)
class PseudoOutcomes:
    """Estimates of each treatment's gain over control. The arrays have a row for every row of the log.

    Attributes:
        scores: Doubly robust scores, shape [rows, treatments].
        smoothed: A regression's fit to them, which has far less noise, shape [rows, treatments].
        blips: That regression's out-of-fold predictions, if a further round needs them, and otherwise `smoothed`.
        weight: How much each row counts, shape [rows].
    """

    scores: Floats
    smoothed: Floats
    blips: Floats
    weight: Floats


@dataclass(frozen=True)
class PolicyIteration:
    """Builds one router's pseudo-outcomes.

    The first ones estimate a review's advantage when the logging policy makes all later decisions. Each round of policy
    iteration re-estimates it under the current greedy router. To do so, it removes the fitted effects (blips) of the
    later logged arms, and adds those of the router's choices (Murphy, 2003). This needs no Markov state, but it adds
    noise, so a round is kept only if it clearly improves the router's choices.
    """

    response: Response
    inputs: Inputs
    charges: Charges
    arm_features: Floats
    folds: Folds  # by row

    def run(self, most_rounds: int) -> tuple[PseudoOutcomes, int]:
        """Return the pseudo-outcomes after the rounds that help, and the number of those rounds."""
        current = self.first(more_rounds=most_rounds > 0)
        if not most_rounds or self.response.forks:
            return current, 0
        choices, thresholds = self._greedy(current)
        kept, kept_rounds = current, 0
        for rounds in range(1, most_rounds + 1):
            new = self._next(current, choices, thresholds)
            new_choices, thresholds = self._greedy(new)
            net = np.pad(new.scores - self.charges.variation - thresholds, [(0, 0), (1, 0)])
            improvement = new.weight * (at_arm(net, new_choices) - at_arm(net, choices))
            if improvement.sum() > LEARNING.improvement_z * np.linalg.norm(improvement):
                kept, kept_rounds = new, rounds
            # The effects of later decisions reach earlier ones by about one step in each round. So a round that
            # changes no choice does not end the search, unless the round before it changed none either.
            elif improvement.any() or rounds > kept_rounds + 1:
                break
            current, choices = new, new_choices
        return kept, kept_rounds

    def after(self, rounds: int) -> PseudoOutcomes:
        """Return the pseudo-outcomes after exactly this many rounds."""
        current = self.first(more_rounds=rounds > 0)
        for _ in range(rounds):
            current = self._next(current, *self._greedy(current))
        return current

    def first(self, more_rounds: bool) -> PseudoOutcomes:
        """Return the pseudo-outcomes under the logging policy, or for branches, with no later review."""
        losses = np.zeros(len(self._used))
        if forks := self.response.forks:
            losses = forks.later_effects(self.response.data, self.inputs.matrix, self.inputs.rows)
        return self._estimate(losses, 1.0 * self._used, more_rounds)

    def gains(self, current: PseudoOutcomes) -> Floats:
        """Return the gains as a function of the features alone, less their varying charges, shape [rows, arms - 1]."""
        if self.response.verdicts.columns.empty and self._used[self.response.log.eligible & self.inputs.rows].all():
            return current.smoothed - self.charges.variation
        return self.inputs.cells.quick_fit_columns(current.smoothed, current.weight) - self.charges.variation

    @cached_property
    def _used(self) -> np.ndarray:
        return self.response.randomized & self.inputs.rows

    @cached_property
    def _decisions(self) -> tuple[Ints, Decisions]:
        return decisions_of(self.response, self.inputs, self.arm_features, self.folds)

    def _greedy(self, current: PseudoOutcomes) -> tuple[Ints, Floats]:
        """Return the greedy router's arms, shape [rows], and the thresholds that it used."""
        gains = self.gains(current)
        thresholds = self.charges.thresholds(gains)
        return best_arms(gains - thresholds, self.response.log.possible), thresholds

    def _next(self, current: PseudoOutcomes, choices: Ints, thresholds: Floats) -> PseudoOutcomes:
        """Return the pseudo-outcomes if the later decisions took these arms."""
        log, data = self.response.log, self.response.data
        blips = np.pad(current.blips, [(0, 0), (1, 0)])
        charges = np.pad(np.broadcast_to(thresholds + self.charges.variation, current.blips.shape), [(0, 0), (1, 0)])
        # Following the router gives up the logged arm's blip, gains its own, and pays for its arm.
        losses = at_arm(blips, log.arm) - at_arm(blips, choices) + at_arm(charges, choices)
        like_control = self.response.like_control & (data.logged == 0)
        ratio = data.ratios(merge_equivalent_arms(one_hot(choices, log.n_arms), like_control))
        traces = product_before(1 + LEARNING.trace * (ratio - 1), log.offsets)
        return self._estimate(losses, self._used * np.minimum(traces, LEARNING.max_weight), True)

    def _estimate(self, losses: Floats, weight: Floats, needs_blips: bool) -> PseudoOutcomes:
        """Return the pseudo-outcomes of the reward to go, less the `losses` and the control's charges on later rows."""
        response, (rows, decisions) = self.response, self._decisions
        later = sum_after(losses + self.charges.under_control, response.log.offsets)
        later = response.forks.paired(later, response.data.arm) if response.forks else self._residualize(later, rows)
        smoothed = blips = np.zeros(response.active.shape)
        smoothed[rows], held_out = smooth(decisions, (response.residual - later)[rows], needs_blips)
        if needs_blips:
            blips = np.zeros(response.active.shape)
            blips[rows] = held_out
        return PseudoOutcomes(response.scores(later) * self._used[:, None], smoothed, blips, weight)

    def _residualize(self, values: Floats, rows: Ints) -> Floats:
        """Subtract what the features predict, shape [rows]. That part is the same in every arm, and only adds noise."""
        if not values[rows].any():
            return values
        design = np.column_stack([np.ones(len(values)), self.inputs.matrix])
        return values - design @ ridge(design[rows], values[rows], 1.0)

"""From a log to the training sets of one call of `train` or `frontier`."""

from collections.abc import Callable, Sequence

import numpy as np

from ope.arrays import Floats
from ope.errors import gathered_warnings
from ope.log.outcomes import read_costs
from ope.models.crossfit import Folds
from ope.workers import in_parallel
from policies.learning.cross_fitting import CrossFitting
from policies.learning.features import fit_encoder
from policies.learning.inputs import router_inputs, text_targets
from policies.learning.pseudo_outcomes import Charges, PolicyIteration, PseudoOutcomes
from policies.learning.response import Response
from policies.learning.spending import Spending
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.utility import REVIEWS


class Preparation:
    """The inputs and the models of cost that all the training sets share.

    In every list of training sets, the whole log's comes first. With `with_folds`, one without each fold follows.

    Attributes:
        spending: The model of each quantity that the objective or a budget counts, by name.
        costs: Each treatment's mean charge over the control's, in the units of the objective, shape [treatments].
    """

    def __init__(
        self,
        setup: CrossFitting,
        with_folds: bool,
        budgeted: Sequence[str] = (),
        capped: Sequence[str] = (),
    ):
        """`budgeted` names the quantities that have a budget, and `capped` the outcomes that have a limit."""
        log, objective = setup.log, setup.objective
        self._setup, self._cost_weights = setup, objective.cost_weights(log)
        self._main = setup.response(objective.outcome_weights(log))
        self._capped = {name: setup.response({name: 1.0}) for name in capped}
        quantities = list(dict.fromkeys([*self._cost_weights, *budgeted]))
        columns = [name for name in quantities if name != REVIEWS]
        for name in columns:
            read_costs(log, name)  # to refuse or warn of empty cells, once

        # A few blocks are split anyway, because these folds only tune the smoothing, which needs several.
        enough_blocks = log.block_of_episode.max() + 1 >= LEARNING.min_clusters
        groups = log.block_of_episode if enough_blocks else np.arange(log.n_episodes)
        self._inner_folds = Folds.assign(LEARNING.smoothing_folds, groups).take(log.episode_of_row)
        folds = setup.folds if with_folds or enough_blocks else Folds.assign(LEARNING.folds, groups)
        names, wide = setup.router_features, log.wide.among(setup.router_features)
        encoder = fit_encoder(log.rows.loc[self._main.randomized, names], log.wide)
        with gathered_warnings(pass_on=False):
            targets = list(text_targets([self._main, *self._capped.values()], columns)) if wide else []
        self._inputs = router_inputs(log, encoder, wide, folds.take(log.episode_of_row), with_folds, targets)

        self._features = log.eligible_covariates.reset_index(drop=True)
        self.spending = {name: Spending.of(log, name, self._inputs[0]) for name in quantities}
        self._charged = [(Spending(log, objective.prices), 1.0)]
        self._charged += [(self.spending[name], weight) for name, weight in self._cost_weights.items()]
        self.costs: Floats = np.sum([weight * each.extra for each, weight in self._charged], axis=0)

    def training_sets(
        self, iterations: int, thresholds: Callable[[Floats], Floats] | None = None
    ) -> tuple[list[TrainingSet], Callable[[], Floats]]:
        """Return the objective's training sets, and a function that gives the whole log's `PolicyIteration.gains`.

        `thresholds` is as in `Charges`, and by default gives `costs`. The whole log decides how many rounds of policy
        iteration help, and each fold makes as many.
        """
        charges = Charges(
            thresholds or (lambda _: self.costs),
            sum(weight * each.variation for each, weight in self._charged),
            sum(weight * each.under_control for each, weight in self._charged),
        )
        log, (whole, *by_fold) = self._setup.log, self._builders(self._main, charges)
        has_later_decisions = np.bincount(log.episode_of_row, log.eligible).max() > 1

        def first(builder: PolicyIteration) -> tuple[PseudoOutcomes, int]:
            return builder.run(iterations if builder is whole and has_later_decisions else 0)

        # Usually no round helps, so the folds start at once on that assumption.
        found, (rounds, *_) = zip(*in_parallel(first, [whole, *by_fold]), strict=True)
        if rounds:
            found = found[0], *in_parallel(lambda each: each.after(rounds), by_fold)
        sets = in_parallel(lambda pair: self._training_set(*pair), zip([whole, *by_fold], found, strict=True))
        return [each.less(self.on_eligible(charges.variation)) for each in sets], lambda: whole.gains(found[0])

    def capped_sets(self, outcome: str) -> list[TrainingSet]:
        """Return the training sets of an outcome that has a limit, in its own sign."""
        builders = self._builders(self._capped[outcome], Charges(lambda _: self.costs))
        return in_parallel(lambda each: self._training_set(each, each.after(0)), builders)

    def on_eligible(self, charges: Floats | float) -> Floats | float:
        """Cut charges of shape [rows, treatments] down to the rows of a training set. A number stays as it is."""
        return charges[self._setup.log.eligible] if isinstance(charges, np.ndarray) else float(charges)

    def _builders(self, response: Response, charges: Charges) -> list[PolicyIteration]:
        shared = charges, self._setup.arm_features, self._inner_folds
        return [PolicyIteration(response, inputs, *shared) for inputs in self._inputs]

    def _training_set(self, builder: PolicyIteration, found: PseudoOutcomes) -> TrainingSet:
        log, response, inputs = self._setup.log, builder.response, builder.inputs
        rows = slice(None) if log.eligible.all() else log.eligible
        return TrainingSet(
            features=self._features,
            wide=log.wide,
            encoder=inputs.encoder,
            inputs=inputs.matrix[rows],
            cells=inputs.cells.take(rows),
            arms=log.arms,
            mask=self._setup.mask,
            allowed=log.possible[rows],
            episode=log.episode_of_row[rows],
            fold=self._inner_folds.of_unit[rows],
            weight=found.weight[rows],
            informative=(response.informative & inputs.rows)[rows],
            scores=found.scores[rows],
            smoothed=found.smoothed[rows],
        )

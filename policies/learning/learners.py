"""The four learners, by name."""

from dataclasses import dataclass
from functools import partial

from ope.arrays import Floats, Ints
from ope.errors import InputError, choices, needing, shown
from policies.learning.boosting import principal_components
from policies.learning.training_set import FittedLearner, Learner, TrainingSet
from policies.learning.tree import TreeSearch
from policies.learning.tuning import LEARNING
from policies.routers.models import Boosters, Network, RegressionModel, best_arms

NAMES = ("tree", "lightgbm", "torch", "recurrent")


def learner_named(name: str, depth: int, seed: int) -> Learner:
    """Return the learner, or raise `InputError` for a bad name or depth. Only the two networks import torch."""
    if name not in NAMES:
        raise InputError(f"There is no learner {shown(name)}. {choices(str(name), NAMES)}")
    if depth not in (1, 2, 3):
        raise InputError(f"depth is {depth}, but must be 1, 2 or 3.")
    if name in ("tree", "lightgbm"):
        return partial(TreeSearch, depth=int(depth)) if name == "tree" else _fit_lightgbm
    with needing("torch"):
        import torch  # noqa: F401  # so that a missing extra is reported even if `networks` was imported earlier

        from policies.learning.networks import train_network

    def fit_network(data: TrainingSet) -> FittedLearner:
        network = train_network(data, name == "recurrent", seed)
        return _FittedRegression(network, data, network.gains(data.inputs, data.episode))

    return fit_network


def _fit_lightgbm(data: TrainingSet) -> FittedLearner:
    unit = float(data.smoothed[data.weight > 0].std()) or 1.0
    components, loadings = principal_components(data.smoothed / unit, data.weight)
    # With shadow verdicts the smoothed gains also depend on each row's own verdict, which is noise to a router.
    validation = None if data.informative[data.weight > 0].all() else data.fold == 0
    texts = tuple(
        data.cells.fit(each, data.weight, LEARNING.router_rounds, validation).to_text() for each in components.T
    )
    boosters = Boosters(texts, unit, () if loadings is None else tuple(map(tuple, loadings.round(7).tolist())))
    return _FittedRegression(boosters, data, boosters.gains(data.cells.inputs, data.episode)[data.cells.of_row])


@dataclass(frozen=True)
class _FittedRegression:
    """The `FittedLearner` of any learner that predicts each treatment's gain. `gains` are those on its training set."""

    regressor: Boosters | Network
    data: TrainingSet
    gains: Floats

    def arms(self, thresholds: Floats) -> Ints:
        return best_arms(self.gains - thresholds, self.data.allowed)

    def model(self, thresholds: Floats, lower_thresholds: Floats, share: float) -> RegressionModel:
        upper, lower, data = tuple(thresholds.tolist()), tuple(lower_thresholds.tolist()), self.data
        return RegressionModel(
            self.regressor, data.encoder, data.mask, upper, lower, share, data.arms, ranks_treatments=True
        )

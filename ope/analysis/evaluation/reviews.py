"""How many reviews a policy would make, for meeting a budget."""

from ope.analysis.evaluation.scoring import Scorer
from ope.arrays import Floats, episode_sums, sum_after
from ope.estimators.blend import why_no_blips
from ope.estimators.registry import ESTIMATORS
from ope.log.model import Log
from ope.models.fit import Fit


def review_scores(log: Log, fit: Fit, target: Floats) -> Floats:
    """Return scores for the policy's reviews per episode, shape [episodes with an outcome]."""
    scorer = Scorer(log, fit, target, ESTIMATORS["auto"])
    data, amount = scorer.data, 1 - target[scorer.rows, 0]
    if why_no_blips(data.decisions) is None:
        to_go = sum_after(amount, data.offsets)[data.randomized]
        return scorer.blip_model().scores_of_another(episode_sums(amount, data.offsets), to_go, scorer.scored.carry)
    return scorer.reviews

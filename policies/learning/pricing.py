"""The price at which a learner asks for no more reviews than it may have."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.analysis.evaluation.reviews import review_scores
from ope.arrays import Floats
from ope.inference.estimate import Estimate
from policies.learning.course import Course
from policies.learning.lesson import Learned, Lesson
from policies.learning.teacher import Charge
from policies.routers.models import Model, mixed

_HALVINGS, _CORRECTIONS = 20, 4
_NEAR_ENOUGH = 0.002
_TOLERANCE, _ONE_SIDED_Z = 0.05, 1.645


@dataclass(frozen=True)
class Setting:
    learned: Learned
    charges: Floats
    lower_charges: Floats
    share: float = 0.0

    @cached_property
    def chances(self) -> Floats:
        """On the log's eligible rows."""
        arms = self.learned.arms(self.charges)
        generous = self.learned.arms(self.lower_charges) if self.share else arms
        return mixed(arms, generous, self.share, len(self.charges) + 1)

    def rate(self, prices: Floats | float = 1.0) -> float:
        """Per logged decision."""
        return float((self.chances[:, 1:] * prices).sum(axis=1).mean())

    def model(self) -> Model:
        return self.learned.model(self.charges, self.lower_charges, self.share)


def at_rate(learned: Learned, lesson: Lesson, costs: Floats, rate: float, prices: Floats | float = 1.0) -> Setting:
    """Adds the least toll, in proportion to `prices`, that brings the reviews of logged decisions down to `rate`."""

    def tolled(toll: float) -> Setting:
        return Setting(learned, costs + toll * prices, costs + toll * prices)

    tolls = [0.0, 4 * (float(np.abs(lesson.scores).max()) or 1.0) / float(np.min(prices))]
    generous, lean = map(tolled, tolls)
    if generous.rate(prices) <= rate:
        return generous
    for _ in range(_HALVINGS):
        middle = tolled(toll := sum(tolls) / 2)
        if middle.rate(prices) > rate:
            generous, tolls[0] = middle, toll
        else:
            lean, tolls[1] = middle, toll
    short, gap = rate - lean.rate(prices), generous.rate(prices) - lean.rate(prices)
    if short <= _NEAR_ENOUGH * rate:
        return lean
    return Setting(learned, lean.charges, generous.charges, round(short / gap, 4))


def within_budget(course: Course, learned: Learned, lesson: Lesson, costs: Floats, budget: float) -> Setting:
    """A review changes which decisions follow, so reviews are counted along the router's own paths."""
    setting = Setting(learned, costs, costs)
    for _ in range(_CORRECTIONS):
        reviews = deployed_reviews(course, setting.chances)
        # Where the log is too small to know them well, aim low enough to pass the tolerance only one time in twenty.
        relative_error = np.nan_to_num(reviews.se / max(reviews.value, 1e-12))
        aim = budget * min(1.0, (1 + _TOLERANCE) / (1 + _ONE_SIDED_Z * relative_error))
        if reviews.value <= 0 or abs(reviews.value - aim) <= _NEAR_ENOUGH * aim:
            break
        setting = at_rate(learned, lesson, costs, setting.rate() * aim / reviews.value)
    return setting


def deployed_reviews(course: Course, chances: Floats) -> Estimate:
    """By the blip model where there is one, since few episodes may follow the router."""
    log, target = course.log, course.log.propensity.copy()
    target[log.eligible] = chances
    scores = review_scores(log, course.fit(course.outcome), target)
    return Estimate.from_scores(scores, np.arange(len(scores)))


def rough_charge(course: Course, costs: Floats, budget: float | None) -> Charge:
    """For looking ahead while scores are made, before there is a router to price."""
    log = course.log

    def charge(gains: Floats) -> Floats:
        if budget is None:
            return costs
        margins = (gains - costs).max(axis=1)[log.eligible]
        return costs + max(0.0, float(np.quantile(margins, max(0.0, 1 - budget * log.n_episodes / len(margins)))))

    return charge

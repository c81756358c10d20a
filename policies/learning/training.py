"""From a log to a router, with an honest estimate of what it gains."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

import ope
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, LogError, warn
from ope.inference.clusters import Clusters
from ope.prices import cost_by_treatment
from policies.learning.caps import Cap, caps_from, harm_breach
from policies.learning.course import FOLDS, Course, side_by_side, widened
from policies.learning.holdout import held_out_episodes, split
from policies.learning.importance import importance
from policies.learning.learners import learner_named
from policies.learning.lesson import Learned, Learner, Lesson
from policies.learning.pricing import Setting, at_rate, rough_charge, within_budget
from policies.routers.freshness import Marks
from policies.routers.models import Priced
from policies.routers.router import HeldOut, Router

ITERATIONS = 8
_NAME, _SAVED = "the router", "as saved"
_WATCHED_FROM = 0.02  # importance
_ATTEMPTS, _FIRST_PRESSURE, _MORE_PRESSURE, _FEWER_REVIEWS = 10, 0.25, 2.0, 0.6


def train(
    log: ope.Log,
    learner: str = "tree",
    *,
    cost: float | Sequence[float] = 0.0,
    budget: float | None = None,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    most_harm: float | None = None,
    depth: int = 2,
    iterations: int = ITERATIONS,
    holdout: float | None = None,
    seed: int = 0,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
) -> Router:
    """Learn where a review is worth its `cost`, in outcome units: one number, or one for each treatment arm.

    `learner` is "tree" (of at most `depth`), "lightgbm", "torch" or "recurrent". `budget` limits the mean reviews per
    episode. `at_least` and `at_most` limit the means of other outcomes, by name, and `most_harm` the bound on the
    share of episodes harmed. `iterations` is the most rounds of policy iteration.

    The router learns from the whole log, and its gain is cross-fitted. With a `holdout`, that share of the clusters
    is kept from training and gives the gain; at 0 there is none. docs/policies.md has the method.
    """
    for name, value in {"budget": budget, "most_harm": most_harm, "iterations": iterations, "seed": seed}.items():
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} is {value}, but must be 0 or more.")
    course = Course.of(log.settled(), outcome, features, cluster, shadow)
    caps = caps_from(log, at_least, at_most)
    return router_from(course, learner, cost, holdout, seed, budget, caps, most_harm, depth, iterations)[0]


def router_from(
    whole: Course,
    learner: str,
    cost: float | Sequence[float],
    holdout: float | None,
    seed: int,
    budget: float | None = None,
    caps: Sequence[Cap] = (),
    most_harm: float | None = None,
    depth: int = 2,
    iterations: int = ITERATIONS,
) -> tuple[Router, ope.Log | None]:
    """And any held-out part of the log, whose fitted models a caller can then use again."""
    log, course, unseen = whole.log, whole, None
    costs, learn = cost_by_treatment(cost, log.n_arms), learner_named(learner, depth, seed)
    if holdout:
        training, unseen = held_apart(whole, holdout, seed)
        course = replace(whole, log=training, clusters=Clusters.of(training, whole.clusters.by))
    lesson, setting, judged = _Aim(course, learn, costs, budget, caps, most_harm).met(iterations, holdout is None)

    model = setting.model()
    shares = importance(model, lesson)
    if isinstance(model, Priced):
        model = replace(model, watched=tuple(name for name, share in shares.items() if share >= _WATCHED_FROM))
    held_out = None
    if unseen is not None:
        held_out = _reported(whole.evaluate(unseen, {_NAME: model}), cost, "held out")
    elif holdout is None and judged is not None:
        held_out = _reported(judged, cost, "cross-fitted")
        for each in judged._diagnostics(_NAME) if held_out.note else []:
            if each.code != Code.MODEL_BASED:
                warn(each.code, f"For {_NAME}: {each}.")
        course.clusters.announce()
    router = Router(
        model,
        course.schema,
        learner=learner,
        cost=float(costs[0]) if np.ptp(costs) == 0 else tuple(costs.tolist()),
        budget=budget,
        outcome=course.outcome,
        trained_on=log.fingerprint,
        training_episodes=course.log.n_episodes,
        importance=shares,
        held_out=held_out,
        _seen=Marks.of(log, course.outcome, model.features),
    )
    return router, unseen


def held_apart(course: Course, holdout: float, seed: int) -> tuple[ope.Log, ope.Log]:
    """The part of the log that `train` learns from, and the part that it holds out."""
    held = held_out_episodes(course.log, course.clusters, holdout, seed)
    return split(course.log, held, [course.outcome], course.features, course.shadow)


@dataclass(frozen=True)
class _Aim:
    course: Course
    learn: Learner
    costs: Floats
    budget: float | None
    caps: Sequence[Cap]
    most_harm: float | None

    def met(self, iterations: int, judge: bool) -> tuple[Lesson, Setting, ope.Evaluation | None]:
        """An outcome that breaks its cap weighs more in the next attempt, and too much harm cuts the reviews."""
        course, budget, folds = self.course, self.budget, judge or bool(self.caps) or self.most_harm is not None
        self._check_forced()
        charge = rough_charge(course, self.costs, budget)
        plain = course.lessons(course.outcome, charge, iterations, folds)
        capped = {cap: course.lessons(cap.outcome, charge, 0, folds) for cap in self.caps}
        pressure, learned = dict.fromkeys(self.caps, 0.0), list[Learned]()
        for attempt in range(_ATTEMPTS):
            lessons = plain
            for cap, others in capped.items():
                lessons = [
                    ours.plus(theirs, cap.side * pressure[cap]) for ours, theirs in zip(lessons, others, strict=True)
                ]
            learned = learned or side_by_side(self.learn, lessons)
            if budget is None:
                settings = [Setting(each, self.costs, self.costs) for each in learned]
            else:
                settings = [within_budget(course, learned[0], lessons[0], self.costs, budget)]
                rate = settings[0].rate() if (settings[0].charges > self.costs).any() else math.inf
                settings += [at_rate(each, lessons[0], self.costs, rate) for each in learned[1:]]
            if not folds:
                return lessons[0], settings[0], None
            chances = {_NAME: [each.chances for each in settings[1:]], _SAVED: [settings[0].chances] * FOLDS}
            result = course.cross_fitted(chances, [cap.outcome for cap in self.caps])
            broken = {cap: why for cap in self.caps if (why := cap.breach(result, _NAME))}
            harm = harm_breach(course.log, result, self.most_harm)
            if not broken and not harm:
                return lessons[0], settings[0], result
            for cap in broken:
                pressure[cap], learned = _MORE_PRESSURE * pressure[cap] or _FIRST_PRESSURE * self._scale(cap), []
            if harm:
                budget = _FEWER_REVIEWS * result.value(_NAME, "reviews").value * (attempt < _ATTEMPTS - 2)
        raise LogError(
            f"{course.log.source}: no router is shown to keep the limits. For the last one tried, "
            f"{' and '.join([*broken.values(), *filter(None, [harm])])}. Loosen them, or log more episodes."
        )

    def _scale(self, cap: Cap) -> float:
        """Puts the capped outcome in units of the main one."""
        ours, theirs = (np.ptp(self.course.fit(name).outcome_range) for name in (self.course.outcome, cap.outcome))
        return float((ours or 1.0) / (theirs or 1.0))

    def _check_forced(self) -> None:
        log = self.course.log
        forced = (log.propensity[:, 0] == 0).sum() / log.n_episodes
        if self.budget is not None and forced > self.budget:
            raise LogError(
                f"{log.source}: has {forced:.3g} mandatory reviews per episode, which a router must keep, and the "
                f"budget is {self.budget:g}. Raise it."
            )


def _reported(result: ope.Evaluation, cost: float | Sequence[float], method: str) -> HeldOut:
    is_baseline = method == "cross-fitted" and not result.gain(_SAVED, "reviews").value and result.gain(_SAVED).se == 0
    name = _SAVED if is_baseline else _NAME
    row, gain, net = (
        result.to_frame().set_index("policy").loc[[name]].iloc[0],
        result.gain(name),
        result.net_gain(name, cost),
    )
    if method == "cross-fitted":
        gain, net = (
            _no_surer(widened(gain), result.gain(_SAVED)),
            _no_surer(widened(net), result.net_gain(_SAVED, cost)),
        )
    figures = [gain.value, gain.se, *gain.interval(), row["reviews"], net.value, *net.interval()]
    known = [float(figure) if math.isfinite(figure) else None for figure in figures]
    return HeldOut(row["baseline"], method, int(row["episodes"]), row["note"], *known)


def _no_surer(cross_fitted: ope.Estimate, saved: ope.Estimate) -> ope.Estimate:
    """The folds' routers may review far less than the saved one, and so be known far better than it is."""
    return cross_fitted if cross_fitted.se >= saved.se else replace(saved, value=cross_fitted.value)

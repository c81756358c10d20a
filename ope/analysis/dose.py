"""What more reviews do, against what they seem to do: `dose_response`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.scoring import Scorer
from ope.analysis.results import Result
from ope.arrays import Bools, Floats, episode_sums
from ope.diagnostics import Code, trust_columns
from ope.errors import LogError, warn
from ope.estimators.excursions import projection_scores
from ope.estimators.registry import ESTIMATORS
from ope.inference.clusters import Clusters
from ope.inference.estimate import Estimate, ratio
from ope.log.model import Log
from ope.models.fit import fit
from ope.models.shadow import wants_shadow

RATES = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Result):
    """Per treatment, the change in the outcome for each extra review, by two models. `curve` has the points."""

    curve: pd.DataFrame = field(default_factory=pd.DataFrame)

    _plotted = ("model", "per_review", "Change for each extra review")
    _headline = ("model", "per_review", "se", "low", "high")
    _decimals = 5
    _split_by = "arm"


def dose_response(
    log: Log,
    *,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
) -> DoseResponse:
    """A marginal structural model for the number of reviews, beside the regression of the outcome on that number.

    The regression is confounded even in a randomized trial, since hard episodes run longer and so draw more reviews.
    The model instead fits a line to the values of reviewing each decision with chance 0, 1/4, ..., 1.
    """
    log = log.settled()
    fitted = fit(log, log.outcome_name(outcome), log.chosen_features(features), wants_shadow(shadow))
    clusters = Clusters.of(log, cluster).select(fitted.observed)
    slopes, points = [], []
    for arm in range(1, log.n_arms):
        free = (log.propensity[:, 0] != 0) & (log.propensity[:, arm] != 0)
        count = episode_sums((log.arm == arm) * 1.0, log.offsets)[fitted.observed]
        if not free.any() or np.ptp(count) == 0:
            raise LogError(
                f"{log.source}: the number of reviews by arm {arm} never varies at random. Log more episodes."
            )
        doses = [
            Comparison(Scorer(log, fitted, _at(log, arm, free, rate), ESTIMATORS["auto"]), None, clusters)
            for rate in RATES
        ]
        terms = np.column_stack([np.ones(len(count)), count])
        naive = projection_scores(fitted.totals[fitted.observed], terms)
        doubts = list(dict.fromkeys(doubt for dose in doses for doubt in dose.doubts("auto")))
        for doubt in doubts:
            if doubt.code != Code.MODEL_BASED:
                warn(doubt.code, f"For the structural model: {doubt}.")
        about: dict[str, Any] = {"arm": arm, "outcome": fitted.outcome, "cluster": clusters.by}
        model_based = any(dose.model_based for dose in doses)
        slopes += [
            {"model": "marginal structural", **_slope(doses, clusters).columns("per_review"), **about}
            | {"model_based": model_based, **trust_columns(doubts)},
            {"model": "naive regression", **clusters.estimate(naive[:, 1]).columns("per_review"), **about}
            | {"model_based": False, "note": "an association, not an effect"},
        ]
        for rate, dose in zip(RATES, doses, strict=True):
            reviews = float(dose.policy.reviews.mean())
            seeming = float(naive.mean(axis=0) @ [1, reviews])
            points.append(
                {"arm": arm, "rate": rate, "reviews": reviews, **dose.value.columns("value"), "naive": seeming}
            )
    notes = [
        f"The structural model says what reviewing more often, at random, does to {fitted.outcome}"
        f"{' (model-based)' * any(row['model_based'] for row in slopes)}. The naive regression compares episodes that "
        "happened to get more or fewer reviews, and so also long episodes with short ones.",
        clusters.announce(),
        *fitted.shadow.notes(),
        fitted.inputs_note(),
    ]
    if missing := int((~fitted.observed).sum()):
        notes.append(f"{missing:,} episodes have a missing {fitted.outcome} and are left out.")
        warn(Code.MISSING_OUTCOMES, notes[-1])
    return DoseResponse(pd.DataFrame(slopes), tuple(notes), pd.DataFrame(points))


def _at(log: Log, arm: int, free: Bools, rate: float) -> Floats:
    """The arm with chance `rate` and control otherwise, wherever both could be drawn; elsewhere, as logged."""
    mix = (1 - rate) * np.eye(log.n_arms)[0] + rate * np.eye(log.n_arms)[arm]
    return np.where(free[:, None], mix, log.propensity)


def _slope(doses: list[Comparison], clusters: Clusters) -> Estimate:
    """The trend of the value in the rate, over the trend of the reviews."""
    trend = np.array(RATES) - np.mean(RATES)
    values = trend @ np.array([dose.policy.scores for dose in doses])
    reviews = trend @ np.array([dose.policy.reviews for dose in doses])
    return ratio(clusters.estimate(values), clusters.estimate(reviews))

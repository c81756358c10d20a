"""`dose_response`: what more reviews do to the outcome, beside what a naive regression says that they do."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ope.analysis.evaluation.comparison import Comparison, compare_policies
from ope.analysis.evaluation.pipeline import summarize_log
from ope.analysis.evaluation.sampling import PartitionedLog
from ope.analysis.evaluation.scoring import Request
from ope.analysis.evaluation.trust import outcome_diagnostics
from ope.analysis.results import Result, with_diagnostics
from ope.arrays import Floats, episode_sums
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, warn
from ope.estimators.excursions import projection_scores
from ope.inference.estimate import Estimate, ratio
from ope.inference.small_sample import is_long_tailed, tail_diagnostics
from ope.inference.sums import ScoreSums
from ope.log.model import Log
from ope.log.outcomes import Outcome
from ope.models.shadow import wants_shadow
from ope.policy import Tabulated
from ope.workers import Workers

RATES = (0.0, 0.25, 0.5, 0.75, 1.0)
_CONFOUNDED = Diagnostic(Code.OBSERVATIONAL, "this is an association, not an effect")


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Result):
    """The change in the outcome for each extra review, by two models, for each treatment.

    Attributes:
        curve: The value and the reviews per episode at each review rate, beside the naive regression's prediction.
    """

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
    """Estimate what reviewing more often, at random, does to the outcome.

    A regression of the outcome on the number of reviews is confounded even in a randomized trial, because hard episodes
    run longer and so draw more reviews. A marginal structural model is not. It estimates the value of reviewing each
    decision with probability 0, 1/4, 1/2, 3/4 and 1, and fits a line through those values.

    Args:
        log: A log from `read_log`.
        outcome: The outcome's name. By default, the primary outcome.
        cluster: As for `evaluate`.
        shadow: As for `evaluate`.
        features: As for `evaluate`.

    Returns:
        The slopes of the marginal structural model and of the naive regression.

    Examples:
        >>> import ope, sim
        >>> ope.dose_response(sim.simulate("retail", 500)).to_frame()["model"].tolist()
        ['marginal structural', 'naive regression']
    """
    parts = PartitionedLog.of(log, cluster, Workers())
    log, chosen = parts.sample, parts.sample.chosen_features(features)
    result = Outcome.of(log, log.outcome_name(outcome))
    outcomes = log.outcomes(result.name)
    observed = np.isfinite(outcomes)
    clusters, slopes, points = parts.sample_clusters.select(observed), [], []
    for arm in range(1, log.n_arms):
        policies = {str(rate): Tabulated(_review_at_rate(log, arm, rate)) for rate in RATES}
        request = Request(policies, None, "auto", result.name, chosen, wants_shadow(shadow))
        summary = summarize_log(parts, request, Workers())
        doses = list(compare_policies(summary, result).values())
        reviews = episode_sums((log.arm == arm) * 1.0, log.offsets)[observed]
        if np.ptp(reviews) == 0 or np.array_equal(_review_at_rate(log, arm, 0), _review_at_rate(log, arm, 1)):
            raise LogError(
                f"{log.source}: the number of reviews by {log.arms.label(arm)} never varies at random. "
                "Log more episodes."
            )

        naive = projection_scores(outcomes[observed], np.column_stack([np.ones(len(reviews)), reviews]))
        about = {"arm": log.arms[arm], "outcome": result.name, "better": result.better, "cluster": clusters.by}
        about |= log.arms.control_column
        diagnostics = [each for dose in doses for each in outcome_diagnostics(dose)]
        diagnostics += tail_diagnostics([dose.value for dose in doses]) if is_long_tailed(outcomes) else []
        slopes += [
            {"model": "marginal structural", **_slope(doses).columns("per_review"), **about}
            | {"model_based": any(dose.model_based for dose in doses), "diagnostics": diagnostics},
            {"model": "naive regression", **clusters.estimate(naive[:, 1]).columns("per_review"), **about}
            | {"model_based": False, "diagnostics": [_CONFOUNDED]},
        ]
        for rate, dose in zip(RATES, doses, strict=True):
            point = {"arm": log.arms[arm], "rate": rate, "reviews": dose.policy.reviews.value}
            point |= dose.value.columns("value")
            points.append(point | {"naive": float(naive.mean(axis=0) @ [1, point["reviews"]])})

    notes = [
        f"The structural model says what reviewing more often, at random, does to {result.name}. The naive regression "
        "compares episodes that happened to get more or fewer reviews, and so also long episodes with short ones.",
        *log.arms.control_notes,
        result.direction_note,
        *doses[0].assumption_notes(),
        summary.features_note,
    ]
    if not observed.all():
        notes.append(f"{(~observed).sum():,} episodes have a missing {result.name} and are left out.")
        warn(Code.MISSING_OUTCOMES, notes[-1])
    return DoseResponse(with_diagnostics(pd.DataFrame(slopes), "model"), tuple(notes), pd.DataFrame(points))


def _review_at_rate(log: Log, arm: int, rate: float) -> Floats:
    """Return the policy that draws `arm` at `rate` and control otherwise, shape [eligible rows, arms].

    Where the logging policy could not draw both, it does as the logging policy did.
    """
    logged, indicator = log.propensity[log.eligible], np.eye(log.n_arms)
    both_possible = log.possible[log.eligible][:, [0, arm]].all(axis=1, keepdims=True)
    return np.where(both_possible, (1 - rate) * indicator[0] + rate * indicator[arm], logged)


def _slope(doses: list[Comparison]) -> Estimate:
    """Return the linear trend of the value in the review rate, divided by that of the number of reviews."""

    def trend(scores: list[ScoreSums]) -> Estimate:
        first, *others = (each * float(rate - np.mean(RATES)) for each, rate in zip(scores, RATES, strict=True))
        return sum(others, first).estimate()

    return ratio(trend([dose.policy.value for dose in doses]), trend([dose.policy.reviews for dose in doses]))

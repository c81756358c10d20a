"""Tests of the shadow assumption against an outcome: does a review that approves change it?"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope.arrays import Bools, Floats
from ope.diagnostics import Code, Diagnostic
from ope.inference.estimate import Estimate
from ope.inference.sums import Mergeable, ScoreSums
from ope.log.model import Log
from ope.log.randomization import Draws, ranks
from ope.models.mixture import Mixture
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_NAMES_A_COST = re.compile(r"(^|_)(costs?|delay|latency|duration|tokens)(_|$)")


@dataclass(frozen=True)
class ApprovalTest(Mergeable):
    """The evidence against the shadow assumption, in a form that can be merged over partitions.

    Attributes:
        scores: Their mean is the effect of one approval. They are clustered by episode.
        draws: The sums of the centred treatment and of its variance, shape [treatments, 4]: first over all the rows
            with a verdict, and then over the approved ones.
    """

    scores: ScoreSums
    draws: Floats

    @classmethod
    def of(cls, log: Log, like_control: Bools, residual: Floats) -> "ApprovalTest":
        """Gather the evidence. `residual` is each row's result minus any prediction of it, or NaN, shape [rows]."""
        scores, episodes = [], []
        for arm in range(1, log.n_arms):
            draws = Draws.of(log, arm, picked_rows(log))
            tested = np.flatnonzero(draws.rows & like_control[:, arm] & np.isfinite(residual))
            scores.append(draws.centred[tested] * residual[tested] / draws.variance[tested])
            episodes.append(log.episode_of_row[tested])
        return cls(ScoreSums.of(np.concatenate(scores), np.concatenate(episodes)), _draw_sums(log, like_control))

    @classmethod
    def of_regimes(cls, log: Log, like_control: Bools, data: Trajectories, mixture: Mixture) -> "ApprovalTest":
        """Gather the evidence from a log with regimes.

        The test in `of` would be confounded here, because an approving review reveals a regime that will also enforce
        later objections. This one uses the excess approvals: their number, minus its expectation given the merged arms.
        Under the shadow assumption, the excess is uncorrelated with the outcome and with any change in its prediction.

        So an episode's score adds up the excess times each such change, from one decision to the next and from the last
        to the real outcome. It is divided by the mean square of the final excess, to give an effect per approval.
        """
        decisions, observed = data.decisions, np.isfinite(data.decisions.totals)
        before, final = mixture.excess_approvals((log.arm > 0) & (data.arm == 0))
        before = before[data.randomized]
        # The excess at each episode's first decision, and at the decision after each one. Where there is no such
        # decision, it is the excess at the episode's end.
        at_first = np.where(np.diff(decisions.offsets) > 0, decisions.by_episode(before * decisions.first), final)
        at_next = np.where(np.roll(decisions.first, -1), final[decisions.episode], np.roll(before, -1))
        # Each change is a difference of two residuals, so the sum can be taken over the residuals instead.
        after_draw = decisions.to_go - decisions.drawn(decisions.q)
        products = decisions.by_episode(at_next * after_draw - before * decisions.residual)[observed]
        products += at_first[observed] * (decisions.totals[observed] - decisions.totals[observed].mean())
        spread = (final[observed] ** 2).mean() if observed.any() else 0.0
        scores = products / spread if spread > 1e-9 else np.zeros(0)
        return cls(ScoreSums.of(scores, np.arange(len(scores))), _draw_sums(log, like_control))

    @cached_property
    def effect(self) -> Estimate:
        """The mean effect of one approving review."""
        return self.scores.estimate()

    @property
    def imbalance(self) -> float:
        """The largest z-score, over treatments, for approvals being more frequent in one arm than in the other."""
        centred, variance, approved_centred, approved_variance = self.draws.T
        share = approved_variance / np.maximum(variance, 1e-12)
        spread = np.sqrt(np.maximum(variance * share * (1 - share), 1e-12))
        return float(np.max(np.abs(approved_centred - share * centred) / spread))

    def refutation(self, result: str) -> str | None:
        """Return the reason to reject the shadow assumption, or None if the evidence is not strong enough."""
        if self.effect.p_value < TUNING.approval_effect_reject_level:
            return (
                f"each approving review changes {result} by {self.effect.value:+.4f} (se {self.effect.se:.4f}), "
                "and the verdicts are valid only if that is 0."
            )
        if self.imbalance > TUNING.shadow_imbalance_reject_z:
            return "the reviewer approves more often in one arm than in another."
        return None

    def diagnostics(self, tolerable_effect: float = np.inf) -> list[Diagnostic]:
        """Return the evidence that is too weak to reject the shadow assumption, but too strong to ignore.

        Weaker evidence is enough if the estimated effect of an approval is larger than `tolerable_effect`.
        """
        matters = abs(self.effect.value) > tolerable_effect
        signs = {}
        if self.imbalance > TUNING.shadow_imbalance_warn_z:
            signs[Code.SHADOW_IMBALANCE] = "the reviewer may approve more often in one arm"
        if self.effect.p_value < (TUNING.approval_bias_level if matters else TUNING.approval_effect_warn_level):
            signs[Code.APPROVAL_EFFECT] = f"approving reviews may have an effect (p = {self.effect.p_value:.2g})"
        remedy = "use --shadow off, which on long episodes needs a trial with regimes"
        return [
            Diagnostic(code, f"{sign}, which would make the shadow verdicts invalid", remedy=remedy)
            for code, sign in signs.items()
        ]


def _draw_sums(log: Log, like_control: Bools) -> Floats:
    """Return `ApprovalTest.draws`."""
    sums = []
    for arm in range(1, log.n_arms):
        draws, approved = Draws.of(log, arm, picked_rows(log)), like_control[:, arm]
        sums.append([(part * rows).sum() for rows in (1, approved) for part in (draws.centred, draws.variance)])
    return np.array(sums)


def picked_rows(log: Log) -> Bools:
    """Return the rows that were picked for a shadow verdict. Without a `shadow_pick` column, that is all of them."""
    return log.rows["shadow_pick"].to_numpy() if "shadow_pick" in log.rows else np.ones(len(log.rows), dtype=bool)


def includes_review_cost(log: Log, outcome: str, like_control: Bools) -> str | None:
    """Return the reason to think that an outcome includes the cost of reviews, or None if there is none."""
    if outcome in log.changed_by_approval or _NAMES_A_COST.search(outcome):
        return f"{outcome} includes the cost or delay of approving reviews."
    # Such a cost can be too small to see in the mean, and yet be obvious in the ranks.
    column = outcome if outcome in log.rows else "reward"
    if column != "reward" and log.rows[column].nunique() <= 2:
        return None
    if log.regimes is not None:  # under the mixture, an approving review also predicts later objections being enforced
        like_control = like_control[log.regimes.stochastic_episodes[log.episode_of_row]]
        log = log.within_regimes()
    order = ranks(log.rows[column])
    if all(Draws.of(log, arm, like_control[:, arm]).evidence(order) < TUNING.leakage_z for arm in range(1, log.n_arms)):
        return None
    changed = "the reward of their own row" if column == "reward" else column
    return f"approving reviews change {changed}. If that is their cost, log it apart, as cost_NAME."

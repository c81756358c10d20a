"""How often policies agree along a pilot's episodes, and the variance of mixture weights that follows from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools, Floats, Ints
from ope.log.targets import columns_read, target_probabilities
from ope.models.shadow import read_shadow
from ope.models.trajectories import merge_equivalent_arms
from ope.policy import Policy
from policies.planning.redrawing import approvals

Named = Sequence[tuple[str, Policy]]

_MAX_CELLS, _MIN_EPISODES = 4_000_000, 20  # a pilot is thinned to about this many likelihood ratios
_MAX_EPISODES = 5000
UNSUPPORTED = 1e100  # the weight of a path that no regime could take. It is finite, so that 0 times it is 0.


def usable_verdicts(pilot: ope.Log, regimes: Named) -> Bools | None:
    """Return which arms act like control, shape [rows, arms], or None if these regimes could not use the verdicts."""
    shadow = read_shadow(pilot)
    reads = set[str]().union(*(columns_read(policy, pilot) for _, policy in regimes))
    return approvals(pilot) if shadow.used and not reads & shadow.changed_by_approval else None


@dataclass(frozen=True)
class Agreement:
    """Each target policy's path through each of a pilot's episodes, and how likely every policy is to take that path.

    A path is the arms that the target would take on the episode's rows. It is drawn at random if the target is
    stochastic. This assumes that episodes meet the same calls whichever policy they follow.

    Attributes:
        episodes: Marks the pilot's episodes that are used, shape [pilot's episodes].
        ratios: Each policy's probability of the path, over the target's own, shape [targets, episodes, policies]. The
            targets are the first of the policies, and the very first is the baseline.
        reviews: The mean number of reviews in an episode under each policy, shape [policies].
        possible_reviews: The mean number of (row, treatment) pairs in an episode that any regime could choose.
        per_root: If the targets were run as branches, a root's fresh steps in units of an episode's, and its reviews.
    """

    episodes: Bools
    ratios: Floats
    reviews: Floats
    possible_reviews: float
    per_root: tuple[float, float]

    @classmethod
    def of(cls, pilot: ope.Log, targets: Named, others: Named, like_control: Bools | None, n_arms: int) -> "Agreement":
        """Follow the `targets` through the pilot. With `like_control`, policies can disagree only about objections.

        The `others` are further policies that may log episodes. `possible_reviews` counts only what they could choose.
        """
        from scipy.sparse import csr_array

        policies, rng = [*targets, *others], np.random.default_rng(0)
        limit = np.clip(_MAX_CELLS // (len(targets) * len(policies)), _MIN_EPISODES, _MAX_EPISODES)
        episodes = rng.permutation(pilot.n_episodes) < limit
        log, new_arms = pilot.select(episodes), [(0, 0), (0, n_arms - pilot.n_arms)]
        # pscore gives only the drawn arm's probability, so the other arms are taken to share the rest evenly.
        rest = (1 - log.drawn_propensity[:, None]) / (log.n_arms - 1)
        log = replace(log, propensity=np.pad(np.where(np.isnan(log.propensity), rest, log.propensity), new_arms))
        tables = np.stack([target_probabilities(name, policy, log) for name, policy in policies])
        reviews = tables[:, :, 1:].sum(axis=(1, 2)) / log.n_episodes
        possible_reviews = tables[len(targets) :, :, 1:].any(axis=0).sum() / log.n_episodes
        treatments = tables[: len(targets), :, 1:]
        asked = (treatments.argmax(axis=2) + 1) * treatments.any(
            axis=2
        )  # the reviewer that each target is likeliest to ask
        if like_control is not None:
            alike = np.pad(like_control[episodes[pilot.episode_of_row]], new_arms)
            tables = np.stack([merge_equivalent_arms(table, alike) for table in tables])

        with np.errstate(divide="ignore"):
            log_probabilities = np.ascontiguousarray(np.log(tables).reshape(len(policies), -1).T)
        n_rows, ratios = len(log.rows), np.empty((len(targets), log.n_episodes, len(policies)))
        uniforms, arms = rng.random((n_rows, 1)), np.empty((len(targets), n_rows), dtype=np.int64)
        for k, table in enumerate(tables[: len(targets)]):
            cumulative = table.cumsum(axis=1)
            arms[k] = (cumulative <= uniforms * cumulative[:, -1:]).sum(axis=1)
            cells = np.arange(n_rows) * n_arms + arms[k]
            path = csr_array((np.ones(n_rows), cells, log.offsets), shape=(log.n_episodes, n_rows * n_arms))
            totals = path @ log_probabilities
            ratios[k] = np.exp(np.minimum(totals - totals[:, [k]], np.log(UNSUPPORTED)))
        per_root = _cost_of_a_root(log, arms, arms if like_control is None else asked)
        return cls(episodes, ratios, reviews, float(possible_reviews), per_root)

    @classmethod
    def of_rates(cls, decisions: float, objections: float, rates: Floats) -> "Agreement":
        """Follow "never" and "always" through episodes of equal length, with this share of `objections` among calls.

        The other policies review at random, at these `rates`, shape [others].
        """
        from scipy.stats import binom

        length, quantiles = np.ceil(decisions), (np.arange(_MAX_EPISODES) + 0.5) / _MAX_EPISODES
        n_objections, rates = binom.ppf(quantiles, length, objections * decisions / length), np.r_[0.0, 1.0, rates]
        ratios = np.stack([1 - rates, rates])[:, None] ** n_objections[:, None]
        has_parted = 1 - (1 - objections * decisions / length) ** np.arange(1, length + 1)  # after each decision
        per_root = 1 + has_parted.mean(), decisions
        return cls(np.ones(_MAX_EPISODES, dtype=bool), ratios, decisions * rates, decisions, per_root)

    @property
    def parting(self) -> Floats:
        """The probability that each candidate's branch leaves the baseline's, shape [candidates, episodes]."""
        return np.maximum(1 - self.ratios[1:, :, 0], 0)

    def weights(self, shares: Floats) -> Floats:
        """Return the mixture weight of each path, shape [targets, episodes]. `shares` has shape [policies].

        This is also the expected square of the episode's weight for that target, over the draw of its regime.
        """
        return 1 / np.maximum(self.ratios @ shares, 1 / UNSUPPORTED)

    @cached_property
    def _disagreement(self) -> tuple[Floats, Floats]:
        """How far each candidate and the baseline differ on the candidate's paths, and on the baseline's.

        For a path with probabilities u and b under those two, and m under the mixture, a gain's weight has the second
        moment sum((u - b)^2 / m). Paths are sampled from u and from b, so each counts (u - b)^2 / (m (u + b)).
        Both arrays have shape [candidates, episodes]. For deterministic policies they are 1 where the paths differ.
        """
        own, of_baseline = self.ratios[1:, :, 0], self.ratios[0, :, 1 : len(self.ratios)].T
        return (1 - own) ** 2 / (1 + own), (1 - of_baseline) ** 2 / (1 + of_baseline)

    def squared_contrasts(self, shares: Floats) -> Floats:
        """Return the expected square of a candidate's weight minus the baseline's, shape [candidates, episodes]."""
        weights, (own, of_baseline) = self.weights(shares), self._disagreement
        return own * weights[1:] + of_baseline * weights[0]

    def savings(self, shares: Floats) -> Floats:
        """Return minus the gradient of the sum of `squared_contrasts` with respect to the shares, shape [policies]."""
        own, of_baseline = self._disagreement
        return np.tensordot(np.vstack([of_baseline.sum(axis=0), own]) * self.weights(shares) ** 2, self.ratios, 2)


def _cost_of_a_root(log: ope.Log, arms: Ints, asked: Ints) -> tuple[float, float]:
    """Return `Agreement.per_root`. `arms` and `asked` are what each target takes and asks, shape [targets, rows].

    Targets share a call's review if they have taken the same arms before it. They share the step after it if they also
    take the same arm there.
    """
    marks = pd.util.hash_array((arms * len(log.rows) + np.arange(len(log.rows))).ravel()).reshape(arms.shape)
    before = marks.cumsum(axis=1) - marks  # Sums wrap round, which does no harm to a hash.
    before -= before[:, log.offsets[log.episode_of_row]]

    def distinct(keys: np.ndarray) -> int:
        """Count the different keys above 0 in each column, and add up the counts."""
        return int(np.count_nonzero(np.diff(np.sort(keys, axis=0), axis=0, prepend=np.uint64(0))))

    reviews = distinct((before + asked.astype(np.uint64)) * (asked > 0))
    return distinct(before + marks) / len(log.rows), reviews / log.n_episodes

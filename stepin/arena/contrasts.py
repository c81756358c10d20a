"""Doubly robust differences between models, each over the units on which both could be drawn."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.inference.estimate import UNKNOWN, Estimate, effective_sample_size, from_influence
from ope.inference.small_sample import OutcomeWeights, adjust_for_sparsity, residual_scale
from ope.models.crossfit import Folds
from ope.tuning import TUNING
from stepin.arena.units import LEAST_DRAWS, Units

_PERIODS, _PRIOR_UNITS, _SWEEPS = 12, 5.0, 3


@dataclass(frozen=True)
class Term:
    """A figure that is linear in the scores."""

    value: float
    influence: Floats  # each unit's share of its error
    lean: Floats  # how much each unit's score counts in it

    def __sub__(self, other: "Term") -> "Term":
        return Term(self.value - other.value, self.influence - other.influence, self.lean - other.lean)


@dataclass(frozen=True)
class Contrasts:
    units: Units
    scores: Floats  # NaN where there is none

    @cached_property
    def _expected(self) -> Floats:
        """[unit, model], fitted without the unit's cluster. It only cuts variance, so shrunken group means do."""
        units, known, count = self.units, np.isfinite(self.scores), len(self.units.models)
        period = np.arange(len(known)) * _PERIODS // len(known) * units.rows["time"].notna().all()
        shared = [units.stratum, pd.factorize(units.rows["segment"], use_na_sentinel=False)[0], period]
        shared = shared if units.randomized else shared[:1]  # or they would take in effects that weights cannot restore
        factors = [*shared, units.drawn, units.stratum * count + units.drawn]
        fold = Folds.assign(TUNING.folds, units.cluster).of_unit
        expected = np.zeros((len(known), count))
        for held_out in range(TUNING.folds):
            train, test = known & (fold != held_out), fold == held_out
            level = self.scores[train].mean() if train.any() else 0.0
            residual, codes = self.scores[train] - level, [each[train] for each in factors]
            effects = [np.zeros(each.max() + 1) for each in factors[:-1]] + [
                np.zeros((units.stratum.max() + 1) * count)
            ]
            for _ in range(_SWEEPS):
                for code, effect in zip(codes, effects, strict=True):
                    residual += effect[code]
                    effect[:] = np.bincount(code, residual, len(effect)) / (
                        np.bincount(code, None, len(effect)) + _PRIOR_UNITS
                    )
                    residual -= effect[code]
            common = level + sum(effect[code[test]] for effect, code in zip(effects, shared, strict=False))
            expected[test] = (
                np.reshape(common, (-1, 1)) + effects[-2] + effects[-1].reshape(-1, count)[units.stratum[test]]
            )
        return expected

    def weights(self, model: int, among: Bools) -> Floats:
        """They add up to 1, or are all 0. With no propensities, they give each task type its share of the units."""
        units = self.units
        own = among & (units.drawn == model) & np.isfinite(self.scores)
        if units.randomized:
            weights = np.where(own, 1 / units.rows["propensity"].to_numpy(), 0.0)
        else:
            weights = (
                own
                * (np.bincount(units.stratum, among) / np.maximum(np.bincount(units.stratum, own), 1))[units.stratum]
            )
        return weights / (weights.sum() or 1.0)

    def value(self, model: int, among: Bools) -> Term | None:
        """The mean score, had all these units had this model."""
        weights, expected = self.weights(model, among), self._expected[:, model]
        if np.count_nonzero(weights) < LEAST_DRAWS:
            return None
        residual, level = np.nan_to_num(self.scores - expected), expected[among].mean()
        correction = weights @ residual
        influence = among * (expected - level) / among.sum() + weights * (residual - correction) / np.sqrt(1 - weights)
        return Term(level + correction, influence, weights)

    def difference(
        self, model: int, other: int, among: Bools, known: dict[tuple[int, int], Term | None]
    ) -> Term | None:
        """`known` keeps values for reuse under one `among`, as most models are on offer together."""
        both = among & self.units.available[:, model] & self.units.available[:, other]
        period = hash(np.packbits(both).tobytes())
        for each in (model, other):
            if (each, period) not in known:
                known[each, period] = self.value(each, both)
        ours, theirs = known[model, period], known[other, period]
        return ours - theirs if ours and theirs else None

    def nets(self, reference: list[int], among: Bools) -> list[Term | None]:
        """Each model's mean difference from those of the reference set."""
        known: dict[tuple[int, int], Term | None] = {}
        nets: list[Term | None] = []
        for model in range(len(self.units.models)):
            value, (influence, lean) = 0.0, np.zeros((2, len(among)))
            for other in reference:
                if (term := self.difference(model, other, among, known)) is None:
                    value = np.nan
                    break
                value, influence, lean = value + term.value, influence + term.influence, lean + term.lean
            size = max(len(reference), 1)
            nets.append(Term(value / size, influence / size, lean / size) if reference and value == value else None)
        return nets

    def estimate(self, term: Term | None) -> Estimate:
        if term is None:
            return UNKNOWN
        cluster, size = self.units.cluster, np.abs(term.lean)
        if not size.any():
            return Estimate(term.value, 0.0, 1)
        shares, spread = np.bincount(cluster, size) / size.sum(), np.bincount(cluster, size**2)
        if np.count_nonzero(shares) < 2:
            return Estimate(term.value, np.nan, 0)
        # Degrees of freedom after Satterthwaite: a few heavy weights can make up most of the variance.
        influence = np.bincount(cluster, term.influence) / np.sqrt(
            1 - shares + np.bincount(cluster, (size / size.sum()) ** 2)
        )
        estimate = from_influence(term.value, influence, max(round(effective_sample_size(spread)) - 1, 1))
        return adjust_for_sparsity(estimate, OutcomeWeights.of(term.lean * len(size), cluster), self._surprise)

    @cached_property
    def _surprise(self) -> float:
        return residual_scale(self.scores[np.isfinite(self.scores)])

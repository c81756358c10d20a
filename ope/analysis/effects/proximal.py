"""Proximal effects: the weighted and centred design of WCLS and EMEE, with shadow verdicts folded in."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ope.analysis.effects.terms import Found, Terms, independent_columns
from ope.analysis.formulas import columns_named, design_matrix
from ope.arrays import Bools, Floats
from ope.diagnostics import Code
from ope.errors import LogError, shown, warn
from ope.estimators.centred import emee, wcls
from ope.files.cells import parse_number
from ope.files.names import find_name
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate
from ope.log.model import Log
from ope.models.approvals import approval_effect, refuted_by
from ope.models.shadow import Shadow, read_shadow


@dataclass(frozen=True)
class Proximal:
    log: Log
    outcome: str
    controls: str | None
    numerator: float | str | None
    use_shadow: bool
    additive: bool

    @classmethod
    def of(
        cls,
        log: Log,
        outcome: str | None,
        controls: str | None,
        features: Iterable[str] | None,
        numerator: float | str | None,
        use_shadow: bool,
        additive: bool,
    ) -> "Proximal":
        if not log.family("proximal"):
            raise LogError(f"{log.source}: has no proximal column. Name yours with --map THEIRS=proximal.")
        if controls is None and features is not None:
            controls = " + ".join(f"`{feature}`" for feature in log.chosen_features(features))
        outcome = log.pick("proximal", log.family("proximal"), outcome)
        if not additive and not log.rows[outcome].dropna().isin((0, 1)).all():
            raise LogError(f"{log.source}: a ratio needs {outcome} to be 0 or 1. Use --scale difference.")
        return cls(log, outcome, controls, numerator, use_shadow, additive)

    @property
    def method(self) -> str:
        return "WCLS" if self.additive else "EMEE, as log relative risks"

    @property
    def results(self) -> Floats:
        return self.log.rows[self.outcome].to_numpy()

    def scores_if(self, arm: int, ending: float) -> Floats:
        """Per row, an inverse-weighted score for the difference, had missing results been `ending`."""
        log, results = self.log, self.results
        side = ((log.arm == arm) * 1.0 - (log.arm == 0)) / log.drawn_propensity
        return side * (np.where(np.isnan(results), ending, results) - np.nanmean(results))

    @property
    def features(self) -> set[str]:
        return columns_named(self.controls, self.log)

    @property
    def observed(self) -> Bools:
        return self.log.rows[self.outcome].notna().to_numpy()

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> Found:
        log, rows, moderators = self.log, terms.rows, terms.matrix()
        result = self.results[rows]
        # Moderators are always controls too, as their main effects would otherwise be left in the residual.
        control = np.column_stack([design_matrix(self.controls, log, rows), moderators])
        shared_terms = control.shape[1] - moderators.shape[1]
        shadow = _tested_shadow(log, self.outcome, arm, rows, control) if self.use_shadow else Shadow.unused(log)
        approved = shadow.like_control[rows, arm]
        control = np.column_stack([control, moderators * approved[:, None]])
        control = control[:, independent_columns(control)]

        # Each row enters once per arm. Only the drawn arm has weight, except on an approved row: its result
        # is the same in both arms, so both are known, and the row adds no noise to the effect.
        reference = _numerator(log, arm, terms, self.numerator)
        drawn = log.arm[rows]
        inverse_chance = 1 / log.drawn_propensity[rows]
        reviewed, share = np.repeat([1.0, 0.0], len(drawn)), np.r_[reference, 1 - reference]
        weight = share * np.concatenate([np.where(approved, 1.0, (drawn == k) * inverse_chance) for k in (arm, 0)])
        cluster = clusters.of_episode[log.episode_of_row[rows]]
        result, cluster, reference = np.tile(result, 2), np.tile(cluster, 2), np.tile(reference, 2)
        control, moderators = np.tile(control, (2, 1)), np.tile(moderators, (2, 1))
        if not self.additive and terms.group is not None:  # a group with no event in one arm has no ratio
            events = [(weight * result * side) @ moderators for side in (reviewed, 1 - reviewed)]
            weight = weight * (moderators @ (np.min(events, axis=0) > 0))
        seen = weight > 0
        if not seen.any():
            return Found([UNKNOWN] * len(terms.names), shadow, additive=False)

        design = np.column_stack([control, moderators * (reviewed - reference)[:, None]])[seen]
        kept = independent_columns(design)  # a group that drew one arm only has no effect to estimate
        design, given = design[:, kept], (weight[seen], result[seen], cluster[seen])
        # The terms of other groups are fitted on other rows, so they cost a group no degrees of freedom.
        fitted = len(kept) if terms.group is None else min(len(kept), shared_terms + 1 + shadow.used)
        if self.additive:
            solved: list[Estimate] | None = wcls(design, *given, len(np.unique(cluster[seen])) - fitted)
        else:
            treated = np.column_stack([0 * control, moderators * reviewed[:, None]])[seen]
            solved = emee(design, treated[:, kept], *given, clusters.count - fitted)
        if solved is None:
            raise LogError(
                f"{log.source}: {self.outcome} has too few events, for these moderators and controls, to give a "
                "ratio. Use fewer terms, or --scale difference."
            )
        estimates = dict(zip(kept, solved, strict=True))
        found = [estimates.get(k, UNKNOWN) for k in control.shape[1] + np.arange(len(terms.names))]
        return Found(found, shadow, additive=self.additive)


def _tested_shadow(log: Log, result_name: str, arm: int, rows: Bools, control: Floats) -> Shadow:
    shadow = read_shadow(log)
    approved = rows & shadow.like_control[:, arm]
    if approved.any():
        result, inputs = log.rows[result_name].to_numpy()[approved], control[approved[rows]]
        residual = np.full(len(rows), np.nan)
        residual[approved] = np.round(result - inputs @ np.linalg.lstsq(inputs, result)[0], 10)
        effect = approval_effect(log, shadow.like_control, residual)
        shadow = refuted_by(log, effect, result_name) or replace(shadow, approval_effect=effect)
    shadow.warn_if_set_aside()
    return shadow


def _numerator(log: Log, arm: int, terms: Terms, numerator: float | str | None) -> Floats:
    count = int(terms.rows.sum())
    if numerator is None:
        chances = log.propensity[terms.rows]
        share = chances[:, arm] / (chances[:, arm] + chances[:, 0])
        return np.full(count, 0.5 if np.isnan(share).any() else share.mean())
    constant = parse_number(str(numerator))
    if constant is not None:
        values = np.full(count, constant)
    else:
        column = log.rows[find_name(str(numerator), log.family("propensity")) or log.readable(str(numerator))]
        values = column.to_numpy()[terms.rows] if column.dtype == float else np.full(count, np.nan)
    if not ((values > 0) & (values < 1)).all():
        raise LogError(f"The numerator {shown(numerator)} must be strictly between 0 and 1 on every randomized row.")
    _, cell = np.unique(terms.matrix(), axis=0, return_inverse=True)
    if len(np.unique(np.column_stack([cell, values]), axis=0)) > cell.max() + 1:
        warn(
            Code.VARYING_NUMERATOR,
            f"The numerator {shown(numerator)} varies among rows with the same moderators, so the effect is a mean "
            "weighted by it. Use a constant, or a column that depends on the moderators alone.",
        )
    return values

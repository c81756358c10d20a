"""Proximal effects: the weighted and centred design of WCLS, with shadow verdicts folded in."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ope.analysis.formulas import columns_named, design_matrix
from ope.analysis.terms import Terms, independent_columns
from ope.arrays import Bools, Floats
from ope.errors import LogError, shown, warn
from ope.estimators.excursions import wcls
from ope.files.cells import parse_number
from ope.files.names import find_name
from ope.fitting.shadow import Shadow, approval_effect, read_shadow, refuted_by
from ope.inference import UNKNOWN, Clusters, Estimate
from ope.log.model import Log


@dataclass(frozen=True)
class Proximal:
    log: Log
    outcome: str
    controls: str | None
    numerator: float | str | None
    use_shadow: bool

    @classmethod
    def of(
        cls,
        log: Log,
        outcome: str | None,
        controls: str | None,
        features: Iterable[str] | None,
        numerator: float | str | None,
        use_shadow: bool,
    ) -> "Proximal":
        if not log.family("proximal"):
            raise LogError(f"{log.source}: has no proximal column. Name yours with --map THEIRS=proximal.")
        if controls is None and features is not None:
            controls = " + ".join(f"`{feature}`" for feature in log.chosen_features(features))
        return cls(log, log.pick("proximal", log.family("proximal"), outcome), controls, numerator, use_shadow)

    @property
    def features(self) -> set[str]:
        return columns_named(self.controls, self.log)

    @property
    def observed(self) -> Bools:
        return self.log.rows[self.outcome].notna().to_numpy()

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> tuple[list[Estimate], Shadow]:
        log, rows, moderators = self.log, terms.rows, terms.matrix()
        result = log.rows[self.outcome].to_numpy()[rows]
        # Moderators are always controls too, as their main effects would otherwise be left in the residual.
        control = np.column_stack([design_matrix(self.controls, log, rows), moderators])
        shadow = _tested_shadow(log, self.outcome, arm, rows, control) if self.use_shadow else Shadow.unused(log)
        approved = shadow.like_control[rows, arm]
        control = np.column_stack([control, moderators * approved[:, None]])
        control = control[:, independent_columns(control)]

        # Each row enters once per arm. Only the drawn arm has weight, except on an approved row: its result
        # is the same in both arms, so both are known, and the row adds no noise to the effect.
        reference = _numerator(log, arm, terms, self.numerator)
        drawn = log.arm[rows]
        inverse_chance = 1 / log.propensity[rows][np.arange(len(drawn)), drawn]
        designs, weights = [], []
        for side, share, centred in ((arm, reference, 1 - reference), (0, 1 - reference, -reference)):
            designs.append(np.column_stack([control, moderators * centred[:, None]]))
            weights.append(share * np.where(approved, 1.0, (drawn == side) * inverse_chance))
        weight = np.concatenate(weights)
        seen = weight > 0
        design = np.vstack(designs)[seen]
        cluster = np.tile(clusters.of_episode[log.episode_of_row[rows]], 2)[seen]
        kept = independent_columns(design)  # a group that drew one arm only has no effect to estimate
        estimates = dict(zip(kept, wcls(design[:, kept], weight[seen], np.tile(result, 2)[seen], cluster), strict=True))
        return [estimates.get(k, UNKNOWN) for k in range(control.shape[1], design.shape[1])], shadow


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
            f"The numerator {shown(numerator)} varies among rows with the same moderators, so the effect is a mean "
            "weighted by it. Use a constant, or a column that depends on the moderators alone."
        )
    return values

"""The arena's tables: the leaderboard, pairs of models, breakdowns and trends."""

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.results import with_diagnostics
from ope.arrays import Floats, Ints
from ope.diagnostics import trust_columns
from ope.inference.estimate import UNKNOWN, effective_sample_size
from ope.inference.multiplicity import benjamini_hochberg, holm
from stepin.arena.contrasts import Contrasts, Term
from stepin.arena.scoring import DIMENSIONS
from stepin.arena.trust import diagnose
from stepin.arena.tuning import ARENA_TUNING

_MAX_WINDOWS, _MAX_GROUPS = 200, 20
_NET_COLUMNS = ("model", "net", "se", "low", "high")
Row = dict[str, Any]


def _nets(contrasts: Contrasts) -> tuple[list[Term], list[Row]]:
    """Return each model's net as a term, and as a row with its interval, its count of units and its diagnostics."""
    models = contrasts.units.models
    counts = np.bincount(contrasts.units.drawn[contrasts.subset], minlength=len(models)).tolist()
    nets = [contrasts.net(k) for k in range(len(models))]
    rows = []
    for k, net in enumerate(nets):
        estimate = contrasts.estimate(net)
        diagnostics = diagnose(contrasts, k, net, estimate)
        rows.append({"model": models[k], **estimate.columns("net"), "n": counts[k], "diagnostics": diagnostics})
    return nets, rows


def _table(rows: list[Row], *columns: str) -> pd.DataFrame:
    """Return these columns of the rows, followed by `trusted`, `diagnostics` and `note`. No warning is given."""
    rows = [row | trust_columns(row["diagnostics"]) for row in rows]
    return pd.DataFrame(rows, columns=[*columns, "trusted", "diagnostics", "note"])


def leaderboard(contrasts: Contrasts) -> pd.DataFrame:
    """Return one row per model, best first, and warn of the rows' diagnostics."""
    units = contrasts.units
    nets, rows = _nets(contrasts)
    table = pd.DataFrame(rows)
    rank = table["net"].rank(ascending=False, method="min")
    wins, losses = _significant_wins(contrasts, nets)
    totals = units.rows[["n", "missing", "score_sum"]].groupby(units.drawn).sum()
    weights = [contrasts.weights(k, available) for k, available in enumerate(units.available.T)]
    table = table.assign(
        n=totals["n"],
        rank=rank,
        rank_best=np.where(rank.notna(), 1 + losses, np.nan),
        rank_worst=np.where(rank.notna(), rank.count() - wins, np.nan),
        shrunk=_shrink(table["net"].to_numpy(), table["se"].to_numpy()),
        average=totals["score_sum"] / totals["n"],
        cost=[_weighted_mean(units.rows["cost"].to_numpy(), each) for each in weights],
        ess=[effective_sample_size(each) for each in weights],
        missing=totals["missing"],
        method="randomized" if units.randomized else "observational",
    )
    table = with_diagnostics(table, "model").assign(tuning=ARENA_TUNING.digest)
    return table.sort_values("net", ascending=False, kind="stable", ignore_index=True)


def _weighted_mean(values: Floats, weights: Floats) -> float:
    """Return the weighted mean of the values that are not missing, or NaN if none of them has any weight."""
    total = weights @ np.isfinite(values)
    return float(np.nan_to_num(values) @ weights / total) if total else np.nan


def _significant_wins(contrasts: Contrasts, nets: list[Term]) -> tuple[Ints, Ints]:
    """Return how many models each one beats, and loses to, after Holm's correction. Both have shape [models]."""
    pairs = list(combinations(range(len(nets)), 2))
    p_values = holm(np.array([contrasts.estimate(nets[a] - nets[b]).p_value for a, b in pairs]))
    beats = np.zeros((len(nets), len(nets)), dtype=bool)
    for (a, b), p_value in zip(pairs, p_values, strict=True):
        beats[(a, b) if nets[a].value > nets[b].value else (b, a)] = p_value < ARENA_TUNING.error_rate
    return beats.sum(axis=1), beats.sum(axis=0)


def _shrink(nets: Floats, errors: Floats) -> Floats:
    """Return the nets shrunk towards their mean by a random-effects model (DerSimonian and Laird, 1986)."""
    noisy = errors > 0
    if noisy.sum() < 3:
        return nets
    values, precision = nets[noisy], 1 / errors[noisy] ** 2
    excess = precision @ (values - np.average(values, weights=precision)) ** 2 - (len(values) - 1)
    between_variance = max(excess, 0) / (precision.sum() - precision @ precision / precision.sum())
    total_variance = between_variance + 1 / precision
    centre = np.average(values, weights=1 / total_variance)
    shrunk = nets.copy()
    shrunk[noisy] = centre + (values - centre) * between_variance / total_variance
    return shrunk


def pairwise(contrasts: Contrasts) -> pd.DataFrame:
    """Return one row per pair of models, with the better of the two as `model`."""
    models, rows = contrasts.units.models, []
    for pair in combinations(range(len(models)), 2):
        a, b = reversed(pair) if contrasts.difference(*pair).value < 0 else pair
        term = contrasts.difference(a, b)
        estimate = contrasts.estimate(term)
        row = {"model": models[a], "other": models[b], **estimate.columns("difference"), "p_value": estimate.p_value}
        rows.append(row | {"diagnostics": diagnose(contrasts, a, term, estimate)})
    table = _table(rows, "model", "other", "difference", "se", "low", "high", "p_value", "p_bh", "significant")
    table["p_bh"] = benjamini_hochberg(table["p_value"].to_numpy())
    table["significant"] = table["p_bh"] < ARENA_TUNING.error_rate
    return table.sort_values("difference", ascending=False, ignore_index=True)


def by_group(contrasts: Contrasts, column: str) -> pd.DataFrame:
    """Return each model's net within each of a column's commonest values. It is empty if the column does not vary."""
    values, rows = contrasts.units.rows[column], []
    for value in sorted(values.value_counts().index[:_MAX_GROUPS]) if values.nunique() > 1 else ():
        _, group_rows = _nets(contrasts.within((values == value).to_numpy()))
        rows += [row | {column: value} for row in group_rows]
    return _table(rows, column, *_NET_COLUMNS, "n")


def by_dimension(contrasts: Contrasts) -> pd.DataFrame:
    """Return each model's net on each dimension that has any score."""
    rows = []
    for name in contrasts.units.rows.filter(DIMENSIONS).dropna(axis="columns", how="all"):
        _, dimension_rows = _nets(Contrasts.fit(contrasts.units, contrasts.reference, name))
        rows += [row | {"dimension": name} for row in dimension_rows]
    return _table(rows, "dimension", *_NET_COLUMNS)


def trends(contrasts: Contrasts, window: float | None) -> pd.DataFrame:
    """Return each model's net in windows that overlap by half. `alarm` marks a change from all earlier time.

    Only the reference models that were available throughout are used, so that one joining or leaving is not drift.
    """
    units, rows = contrasts.units, []
    time = units.rows["time"].to_numpy()
    if np.ptp(time) > 0:  # false if any time is missing
        window = max(window or np.ptp(time) / ARENA_TUNING.default_windows, 2 * np.ptp(time) / _MAX_WINDOWS)
        required = ARENA_TUNING.steady_share * units.available.any(axis=1).mean()
        steady = [k for k in contrasts.reference if units.available[:, k].mean() >= required]
        contrasts = replace(contrasts, reference=steady)
        for end in np.arange(time.max(), time.min() + 0.75 * window, -window / 2)[::-1]:
            start = end - window if end - window > time.min() + 1e-6 * window else -np.inf
            nets, window_rows = _nets(contrasts.within((time > start) & (time <= end)))
            earlier = contrasts.within(time <= start)
            for k, row in enumerate(window_rows):
                now, before = nets[k], earlier.net(k)
                draws = min(effective_sample_size(np.abs(each.weights)) for each in (now, before))
                change = contrasts.estimate(now - before) if draws >= ARENA_TUNING.min_effective_draws else UNKNOWN
                row.update(start=max(start, time.min()), end=end, change=change.value, p_value=change.p_value)
            rows += window_rows
    table = _table(rows, "start", "end", *_NET_COLUMNS, "n", "change", "p_value", "alarm")
    return table.assign(alarm=holm(table["p_value"].to_numpy(dtype=float)) < ARENA_TUNING.error_rate)

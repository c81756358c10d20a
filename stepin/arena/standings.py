"""The tables of an arena."""

from itertools import combinations

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.inference.estimate import effective_sample_size
from ope.inference.multiplicity import benjamini_hochberg, holm
from stepin.arena.contrasts import Contrasts, Term

LEVEL, LEAST_ESS = 0.05, 30
MOST_WINDOWS, _MOST_GROUPS, _USUAL_WINDOWS = 200, 20, 6


def leaderboard(contrasts: Contrasts, reference: list[int]) -> pd.DataFrame:
    units, everyone = contrasts.units, np.ones(len(contrasts.scores), dtype=bool)
    nets, rows = contrasts.nets(reference, everyone), []
    for k, (model, net) in enumerate(zip(units.models, nets, strict=True)):
        weights, cost = contrasts.weights(k, units.available[:, k]), units.rows["cost"].to_numpy()
        priced = weights * np.isfinite(cost)
        mean_cost = np.nan_to_num(cost) @ priced / priced.sum() if priced.any() else np.nan
        rows.append(
            {
                "model": model,
                **contrasts.estimate(net).columns("net"),
                "cost": mean_cost,
                "ess": effective_sample_size(weights),
            }
        )
    table = pd.DataFrame(rows)
    table["shrunk"] = _shrunk(table["net"].to_numpy(), table["se"].to_numpy())
    table["rank"] = table["net"].rank(ascending=False, method="min")
    pairs = [
        (a, b, contrasts.estimate(one - other))
        for (a, one), (b, other) in combinations(enumerate(nets), 2)
        if one and other
    ]
    beats = np.zeros((len(nets), len(nets)), dtype=bool)
    for (a, b, gap), p_value in zip(pairs, holm(np.array([gap.p_value for _, _, gap in pairs])), strict=True):
        beats[(a, b) if gap.value > 0 else (b, a)] = p_value < LEVEL
    ranked = table["rank"].where(table["rank"].isna(), 1.0)
    return table.assign(
        rank_best=ranked * (1 + beats.sum(axis=0)), rank_worst=ranked * (ranked.sum() - beats.sum(axis=1))
    )


def _shrunk(nets: Floats, errors: Floats) -> Floats:
    """Towards the models' mean, by their spread beyond chance (DerSimonian and Laird, 1986)."""
    noisy = errors > 0
    if noisy.sum() < 3:
        return nets
    precision = 1 / errors[noisy] ** 2
    excess = precision @ (nets[noisy] - np.average(nets[noisy], weights=precision)) ** 2 - (noisy.sum() - 1)
    spread = max(excess, 0) / (precision.sum() - precision @ precision / precision.sum())
    centre, shrunk = np.average(nets[noisy], weights=1 / (spread + 1 / precision)), nets.copy()
    shrunk[noisy] = centre + (nets[noisy] - centre) * spread / (spread + 1 / precision)
    return shrunk


def pairwise(contrasts: Contrasts) -> pd.DataFrame:
    units, everyone, rows = contrasts.units, np.ones(len(contrasts.scores), dtype=bool), []
    known: dict[tuple[int, int], Term | None] = {}
    for (a, one), (b, other) in combinations(enumerate(units.models), 2):
        gap = contrasts.estimate(term := contrasts.difference(a, b, everyone, known))
        if term is not None and gap.value < 0:
            one, other, gap = other, one, contrasts.estimate(contrasts.difference(b, a, everyone, known))
        rows.append({"model": one, "other": other, **gap.columns("difference"), "p_value": gap.p_value})
    table = pd.DataFrame(rows)
    adjusted = benjamini_hochberg(table["p_value"].to_numpy())
    return table.assign(p_bh=adjusted, significant=adjusted < LEVEL).sort_values(
        "difference", ascending=False, ignore_index=True
    )


def _rows(contrasts: Contrasts, nets: list[Term | None], among: Bools) -> list[dict[str, object]]:
    counts = np.bincount(contrasts.units.drawn[among], minlength=len(nets)).tolist()
    return [
        {"model": model, **contrasts.estimate(net).columns("net"), "n": count}
        for model, net, count in zip(contrasts.units.models, nets, counts, strict=True)
    ]


def breakdown(contrasts: Contrasts, reference: list[int], column: str) -> pd.DataFrame:
    """The commonest values."""
    values, rows = contrasts.units.rows[column], []
    for value in sorted(values.value_counts().index[:_MOST_GROUPS]) if values.nunique() > 1 else ():
        among = (values == value).to_numpy()
        rows += [{column: value} | row for row in _rows(contrasts, contrasts.nets(reference, among), among)]
    return pd.DataFrame(rows, columns=[column, "model", "net", "se", "low", "high", "n"])


def trends(contrasts: Contrasts, reference: list[int], window: float | None) -> pd.DataFrame:
    """Windows overlap by half. An alarm is a net that differs from the model's in all earlier time.

    Only references that are on offer throughout count here, so that one's joining or leaving is no drift.
    """
    units, columns = contrasts.units, ["start", "end", "model", "net", "se", "low", "high", "n", "change", "p_value"]
    time, rows = units.rows["time"].to_numpy(), []
    if np.isfinite(time).all() and np.ptp(time) > 0:
        window = max(window or np.ptp(time) / _USUAL_WINDOWS, 2 * np.ptp(time) / MOST_WINDOWS)
        steady = [k for k in reference if units.available[:, k].mean() >= 0.95 * units.available.any(axis=1).mean()]
        for end in np.arange(time.max(), time.min() + 0.75 * window, -window / 2)[::-1]:
            start = end - window if end - window > time.min() + 1e-6 * window else -np.inf
            among, earlier = (time > start) & (time <= end), time <= start
            nets, before = (contrasts.nets(steady, each) for each in (among, earlier))
            for row, now, then in zip(_rows(contrasts, nets, among), nets, before, strict=True):
                enough = (
                    now and then and min(effective_sample_size(np.abs(each.lean)) for each in (now, then)) >= LEAST_ESS
                )
                change = contrasts.estimate(now - then if now and then and enough else None)
                rows.append(
                    row
                    | {"start": max(start, time.min()), "end": end, "change": change.value, "p_value": change.p_value}
                )
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(alarm=holm(table["p_value"].to_numpy(dtype=float)) < LEVEL)

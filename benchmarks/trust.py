"""How often a row of `auto` is trusted, and how often a trusted row misses the truth.

The tuning constants were chosen on seeds below 1,000, and `repeated` starts there.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.measuring import repeated
from benchmarks.random_worlds import FAMILIES, RandomWorld
from ope.policy import Tabulated
from ope.tuning import TUNING
from stepin.bench.scenarios import SCENARIOS, Setting
from stepin.bench.trials import make_problem, true_gains

LOGS = 400
# The constants that bear on `auto` in these worlds. The others are limits that they never reach, or belong to other
# estimators, to effects, to partitions, or to the tests for logs that were recorded wrongly.
OF_THE_MODELS = """
    folds boosting_rounds learning_rate tree_leaves min_rows_per_leaf leaf_penalty ridge_penalty outlier_sds product_z
    intercept_prior feature_prior fatigue_prior cumulative_effect_prior safe_total_effect
""".split()  # noqa: SIM905
OF_THE_INTERVALS = """
    presumed_bias presumed_bias_in_variance misfit_z misfit_probe_variance sparse_units sparse_extra_df rare_event_rate
    rare_event_count ignored_skew skew_factor min_ess min_bounded_ess many_followers unseen_followers
    max_unseen_effect unseen_outcome_sds min_unseen_episodes max_check_error min_gain_ess max_kurtosis
    min_variance_clusters min_variance_share misfit_level drift_level min_drift_sds approval_effect_warn_level
    approval_bias_level
""".split()  # noqa: SIM905


def _judged(log: ope.Log, rules: Mapping[str, ope.Policy], truth: Mapping[str, float]) -> pd.DataFrame:
    """Return a row for each policy. One with no interval does not cover."""
    table = ope.evaluate(log, rules, jobs=1).table
    true_gain = table["policy"].map(truth)
    covers = (table["low"] <= true_gain + 1e-9) & (true_gain - 1e-9 <= table["high"])
    return table[["policy", "trusted"]].assign(
        error=table["gain"] - true_gain, width=table["high"] - table["low"], coverage=covers
    )


def _shares(rows: pd.DataFrame) -> dict[str, float]:
    return {
        "coverage": rows["coverage"].mean(),
        "trusted": rows["trusted"].mean(),
        "trusted and missing": (rows["trusted"] & ~rows["coverage"]).mean(),
    }


def _stacked(trials: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(trials["rows"].tolist(), ignore_index=True)


def _random_trial(seed: int, family: str) -> dict[str, pd.DataFrame]:
    world = RandomWorld.draw(family, seed)
    rows = _judged(world.log(seed), world.candidates, world.true_gains()).assign(family=family)
    if world.explore is not None:
        is_regime = rows["policy"].isin(world.design.regimes)
        rows["family"] = np.where(is_regime, "regimes: their own candidates", "regimes: another policy")
    return {"rows": rows}


def _retail_trial(seed: int, rules: Mapping[str, ope.Policy], truth: pd.Series) -> dict[str, pd.DataFrame]:
    log = sim.simulate("retail", 2280, seed=seed, jobs=1)
    return {"rows": _judged(log, rules, truth).assign(family="retail, with verdicts")}


def families() -> pd.DataFrame:
    rules = {name: policies.rule(text) for name, text in sim.load_world("retail").candidates.items()}
    truth = sim.truth("retail", rules, episodes=456_000).table.set_index("policy")["gain"]
    trials = [
        *(repeated(_random_trial, LOGS, family) for family in FAMILIES),
        repeated(_retail_trial, LOGS, rules, truth),
    ]
    return pd.DataFrame(
        {"family": family, **_shares(rows), "coverage if trusted": rows.loc[rows["trusted"], "coverage"].mean()}
        for family, rows in pd.concat(map(_stacked, trials)).groupby("family", sort=False)
    )


def _bench_trial(seed: int, setting: Setting, truth: Mapping[str, float]) -> dict[str, pd.DataFrame]:
    problem = make_problem(setting, verdicts=seed % 2 == 0, seed=seed, stream=f"trust/{setting}")
    log = ope.read_log(problem.rows)
    targets = {name: Tabulated(target[log.eligible]) for name, target in problem.targets.items()}
    return {"rows": _judged(log, targets, truth).assign(verdicts=seed % 2 == 0)}


def scenarios() -> pd.DataFrame:
    """Each scenario's logs are divided evenly among its levels, with and without verdicts."""
    lines = []
    for scenario in SCENARIOS:
        levels = {}
        for level, setting in scenario.levels.items():
            truth = {name: gain for name, (gain, _) in true_gains(setting, 200_000).items()}
            levels[level] = _stacked(
                repeated(_bench_trial, 2 * math.ceil(LOGS / 2 / len(scenario.levels)), setting, truth)
            )
        overall = _shares(pd.concat(levels.values()))["trusted and missing"]
        for k, (level, rows) in enumerate(levels.items()):
            line = {"scenario": scenario.name, "level": level}
            for name, part in (("with verdicts", rows[rows["verdicts"]]), ("without", rows[~rows["verdicts"]])):
                rmse = np.sqrt((part["error"] ** 2).mean())
                line[name] = " / ".join([f"{rmse:.3f}", *(f"{share:.0%}" for share in _shares(part).values())])
            lines.append(line | {"trusted and missing, in the scenario": "" if k else f"{overall:.1%}"})
    return pd.DataFrame(lines)


@contextmanager
def _scaled(constant: str, factor: float) -> Iterator[None]:
    original = getattr(TUNING, constant)
    vars(TUNING)[constant] = math.ceil(original * factor) if isinstance(original, int) else original * factor
    try:
        yield
    finally:
        vars(TUNING)[constant] = original


def _sensitivity_trial(seed: int) -> dict[str, pd.DataFrame]:
    world = RandomWorld.draw(FAMILIES[seed % len(FAMILIES)], seed)
    log, truth = world.log(seed), world.true_gains()
    as_tuned = _judged(log, world.candidates, truth)
    tables = [as_tuned.assign(constant="as tuned", factor=factor) for factor in (0.5, 2)]
    for constant in (*OF_THE_MODELS, *OF_THE_INTERVALS):
        for factor in (0.5, 2):
            with _scaled(constant, factor):  # a copy of the log has no fitted models
                rows = _judged(replace(log) if constant in OF_THE_MODELS else log, world.candidates, truth)
            tables.append(rows.assign(constant=constant, factor=factor))
    # The worlds' outcomes have different units, so each row is measured in the width of its own interval as tuned.
    unit = as_tuned["width"].where(as_tuned["width"] > 0)
    return {"rows": pd.concat(rows.assign(error=rows["error"] / unit, width=rows["width"] / unit) for rows in tables)}


def sensitivity(logs: int = 48) -> pd.DataFrame:
    rows = _stacked(repeated(_sensitivity_trial, logs))
    unit = np.sqrt((rows.loc[rows["constant"] == "as tuned", "error"] ** 2).mean())

    def cell(part: pd.DataFrame) -> str:
        shares, error = _shares(part), np.sqrt((part["error"] ** 2).mean()) / unit
        return (
            f"{error:.2f} / {part['width'].mean():.2f} / {shares['trusted']:.0%} / {shares['trusted and missing']:.1%}"
        )

    return pd.DataFrame(
        {
            "constant": constant if constant == "as tuned" else f"`{constant}`",
            "value": f"{getattr(TUNING, constant):.3g}" if constant != "as tuned" else "",
            "halved": cell(part[part["factor"] < 1]),
            "doubled": cell(part[part["factor"] > 1]),
        }
        for constant, part in rows.groupby("constant", sort=False)
    )

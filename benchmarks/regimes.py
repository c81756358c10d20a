"""Regimes on long episodes: their precision against a split test that is blocked by task, and their speed."""

import itertools

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.measuring import median_seconds, repeated
from policies.planning.design import split_test

EPISODES = 1000
POOL = "swe:tasks=3000,task_seed=1000000"  # the truth is for new tasks, so it comes from many more than a trial has
RULES = {name: policies.rule(text) for name, text in sim.load_world("swe").candidates.items()}
SPLIT_TEST = "a split test, blocked by task"
EVEN_SHARES = split_test(RULES, policies.rule("never"))
DESIGNS = {
    "regimes, `explore=0`": policies.design(RULES, explore=0),
    "regimes, `explore=0.3`": policies.design(RULES),
    "a draw at each call": None,
}
_SHADOW = {"yes": "auto", "no": "off"}
_COST = 0.001  # of a review, for training the router


def split_test_gains(log: ope.Log) -> pd.DataFrame:
    """Compare each policy of a split test with never reviewing, task by task."""
    outcomes = log.rows.drop_duplicates("episode").pivot_table("outcome", "task", "regime", observed=True)
    gains = {name: ope.Estimate.from_scores((outcomes[name] - outcomes["never"]).to_numpy()) for name in RULES}
    return pd.DataFrame({"policy": name, **gain.columns("gain"), "trusted": True} for name, gain in gains.items())


def _trial(seed: int) -> dict[str, pd.DataFrame]:
    """Run every design on the same 100 new tasks."""
    world = sim.load_world(f"swe:task_seed={seed}")
    log = sim.simulate(world, EPISODES, seed=seed, design=EVEN_SHARES, jobs=1)
    tables = [split_test_gains(log).assign(design=SPLIT_TEST, verdicts="no")]
    for k, (name, design) in enumerate(DESIGNS.items(), start=1):
        log = sim.simulate(world, EPISODES, seed=seed + k * 10**6, design=design, jobs=1)
        for verdicts, shadow in _SHADOW.items():
            tables.append(ope.evaluate(log, RULES, shadow=shadow, jobs=1).table.assign(design=name, verdicts=verdicts))
    return {"rows": pd.concat(tables)}


def errors(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    covers = (rows["low"] <= rows["truth"]) & (rows["truth"] <= rows["high"])
    rows = rows.assign(RMSE=(rows["gain"] - rows["truth"]) ** 2, coverage=covers)
    rows["trusted and missing"] = rows["trusted"] & ~covers
    table = rows.groupby(by, sort=False)[["RMSE", "coverage", "trusted", "trusted and missing"]].mean().astype(float)
    return table.assign(RMSE=table["RMSE"] ** 0.5)


def precision(trials: int = 150) -> pd.DataFrame:
    rows = pd.concat(repeated(_trial, trials)["rows"].tolist())
    rows["truth"] = rows["policy"].map(sim.truth(POOL, RULES, episodes=120_000).table.set_index("policy")["gain"])
    table = errors(rows, ["design", "verdicts"])
    table.insert(1, "as a ratio", table["RMSE"] / table["RMSE"].iloc[0])
    return table.reset_index()


def _trained(seed: int) -> dict[str, list[dict[str, object]]]:
    """Train a tree on the default design's log, and measure its true gain on the same tasks."""
    world, rows = sim.load_world(f"swe:task_seed={seed}"), []
    log = sim.simulate(world, EPISODES, seed=seed, design=policies.design(RULES), jobs=1)
    for verdicts, shadow in _SHADOW.items():
        router = policies.train(log, cost=_COST, shadow=shadow)
        truth = sim.truth(world, {"router": router}, episodes=4000, jobs=1).table["gain"].iloc[0]
        rows.append(vars(router.held_out) | {"verdicts": verdicts, "truth": truth})
    return {"rows": rows}


def learned_afterwards(trials: int = 30) -> pd.DataFrame:
    return errors(pd.DataFrame(repeated(_trained, trials)["rows"].sum()), ["verdicts"]).reset_index()


def speed() -> pd.DataFrame:
    """From a DataFrame of about a million rows to the table of 100 policies, with shadow verdicts."""
    parts = itertools.product(np.linspace(0.05, 0.85, 25), ("write == 1", "errors >= 1", "step >= 20", "repeats >= 1"))
    rules = {(text := f"risk > {cut:.2f} or {other}"): policies.rule(text) for cut, other in parts}
    design, episodes = policies.design(rules, baseline=next(iter(rules.values())), explore=0), 32_000
    per_call = sim.simulate("swe", episodes).to_frame()
    by_regime = sim.simulate("swe", episodes, design=design).rows
    runs = {
        "a draw at each call, `dr`": lambda: ope.evaluate(ope.read_log(per_call), rules, estimator="dr"),
        "100 regimes, `auto`": lambda: ope.evaluate(ope.read_log(by_regime, regimes=design.regimes), rules),
    }
    seconds = median_seconds(runs)
    rows = [len(per_call), len(by_regime)]
    return pd.DataFrame({"log": seconds.index, "rows": rows, "seconds": seconds, "ratio": seconds / seconds.iloc[0]})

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
DESIGNS = {
    "regimes, `explore=0`": policies.design(RULES, explore=0),
    "regimes, `explore=0.3`": policies.design(RULES),
    "a draw at each call": None,
}
_COST = 0.001  # of a review, for training the router


def _split_test(world: sim.World, seed: int) -> pd.DataFrame:
    """Run each policy once on each task, and compare it with never reviewing, task by task."""
    log = sim.simulate(world, EPISODES, seed=seed, design=split_test(RULES, policies.rule("never")), jobs=1)
    outcomes = log.rows.drop_duplicates("episode").pivot_table("outcome", "task", "regime", observed=True)
    gains = {name: ope.Estimate.from_scores((outcomes[name] - outcomes["never"]).to_numpy()) for name in RULES}
    return pd.DataFrame({"policy": name, **gain.columns("gain"), "trusted": True} for name, gain in gains.items())


def _trial(seed: int) -> dict[str, object]:
    """Run every design on the same 100 new tasks. One trial in three also trains a router on the default design."""
    world = sim.load_world(f"swe:task_seed={seed}")
    tables, routers = [_split_test(world, seed).assign(design=SPLIT_TEST, verdicts="no")], {}
    for k, (name, design) in enumerate(DESIGNS.items(), start=1):
        log = sim.simulate(world, EPISODES, seed=seed + k * 10**6, design=design, jobs=1)
        for shadow, verdicts in (("auto", "yes"), ("off", "no")):
            tables.append(ope.evaluate(log, RULES, shadow=shadow, jobs=1).table.assign(design=name, verdicts=verdicts))
            if name.endswith("0.3`") and seed % 3 == 0:
                routers[verdicts] = policies.train(log, cost=_COST, shadow=shadow)
    return {"table": pd.concat(tables), "routers": routers}


def precision(trials: int = 150) -> pd.DataFrame:
    results, pool = repeated(_trial, trials), sim.load_world(POOL)
    rows = pd.concat(results["table"].tolist())
    rows["truth"] = rows["policy"].map(sim.truth(pool, RULES, episodes=120_000).table.set_index("policy")["gain"])
    routers = [(verdicts, router) for each in results["routers"] for verdicts, router in each.items()]
    distinct = {str(router): router for _, router in routers}
    truth = sim.truth(pool, distinct, episodes=12_000).table.set_index("policy")["gain"]
    learned = pd.DataFrame(
        vars(router.held_out) | {"verdicts": verdicts, "truth": truth[str(router)]} for verdicts, router in routers
    )
    rows = pd.concat([rows, learned.assign(design="a tree that is learned afterwards, `explore=0.3`")])

    rows["squared error"] = (rows["gain"] - rows["truth"]) ** 2
    rows["coverage"] = (rows["low"] <= rows["truth"]) & (rows["truth"] <= rows["high"])
    rows["trusted and missing"] = rows["trusted"] & ~rows["coverage"]
    shares = ["coverage", "trusted", "trusted and missing"]
    table = rows.groupby(["design", "verdicts"], sort=False)[["squared error", *shares]].mean().astype(float)
    rmse = table.pop("squared error") ** 0.5
    table.insert(0, "RMSE", rmse)
    table.insert(1, "as a ratio", rmse / rmse.iloc[0])
    return table.reset_index()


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

"""Error and interval coverage over repeated trials: python -m benchmarks.coverage [REPEATS]

Each trial has 228 newly drawn tasks, run 10 times each, and intervals are clustered by task.
"""

import dataclasses
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import ope
import policies
import sim
from benchmarks.tables import markdown
from tests import generators

TASKS, RUNS = 228, 10
POOL = 40  # trials' worth of retail tasks to draw from; the truth is over all of them
ESTIMATORS = ("dr", "snmm", "sntis", "tis")
EFFECTS = "local effects"


def retail(repeats: int) -> tuple[Iterator[pd.DataFrame], dict, dict]:
    world = dataclasses.replace(sim.load_world("retail"), n_tasks=TASKS * POOL, task_seed=1)
    rules = {name: policies.rule(text) for name, text in world.candidates.items()}
    truth = sim.truth(world, rules, episodes=world.n_tasks * 100).to_frame().set_index("policy")["gain"]

    def logs() -> Iterator[pd.DataFrame]:
        for seed in range(-(-repeats // POOL)):
            rows = sim.simulate(world, world.n_tasks * RUNS, seed=seed).to_frame()
            trial = np.random.default_rng(seed).permutation(world.n_tasks) % POOL
            for k in range(min(POOL, repeats - seed * POOL)):
                yield rows[trial[rows["task"].cat.codes] == k].astype({"episode": "str", "task": "str"})

    return logs(), rules, truth.to_dict()


def helpdesk(repeats: int) -> tuple[Iterator[pd.DataFrame], dict, dict]:
    def value(decide: object) -> float:
        return generators.helpdesk_truth(decide, episodes=1_000_000)[0]

    baseline = value(generators.never)
    rules = {name: policies.rule(text) for name, (text, _) in generators.HELPDESK_RULES.items()}
    truth = {name: value(decide) - baseline for name, (_, decide) in generators.HELPDESK_RULES.items()}
    return (generators.helpdesk(TASKS * RUNS, seed, tasks=TASKS) for seed in range(repeats)), rules, truth


def one_trial(rows: pd.DataFrame, rules: dict) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        log = ope.read_log(rows)
        tables = []
        for shadow in ("auto", "off"):
            gains = [ope.evaluate(log, rules, estimator=name, shadow=shadow).to_frame() for name in ESTIMATORS]
            effects = ope.effects(log, by="tool" if "tool" in rows else "kind", shadow=shadow).to_frame()
            effects = effects.rename(columns={"group": "policy", "effect": "gain"}).assign(estimator=EFFECTS)
            tables.append(pd.concat([*gains, effects]).assign(verdicts=shadow))
        return pd.concat(tables)


def summary(results: pd.DataFrame) -> pd.DataFrame:
    def line(rows: pd.DataFrame) -> pd.Series:
        plain = rows[rows["note"] == ""]
        by_policy = plain.groupby("policy")["covered"].agg(["mean", "size"])
        return pd.Series(
            {
                "RMSE": np.sqrt(((rows["gain"] - rows["truth"]) ** 2).mean()),
                "coverage": rows["covered"].mean(),
                "rows flagged": 1 - len(plain) / len(rows),
                "coverage if not flagged": plain["covered"].mean(),
                "worst policy or group": by_policy.loc[by_policy["size"] >= 100, "mean"].min(),
            }
        )

    return results.groupby(["world", "verdicts", "estimator"], sort=False).apply(line).reset_index()


def run(repeats: int) -> pd.DataFrame:
    parts = []
    for world in (retail, helpdesk):
        logs, rules, truth = world(repeats)
        results = pd.concat(Parallel(n_jobs=-1)(delayed(one_trial)(rows, rules) for rows in logs), ignore_index=True)
        # The scores of effects are exactly unbiased, so their mean over every row of every trial stands for the truth.
        effects = results[(results["estimator"] == EFFECTS) & (results["verdicts"] == "auto")].dropna(subset="gain")
        pooled = (effects["gain"] * effects["n"]).groupby(effects["policy"]).sum() / effects.groupby("policy")[
            "n"
        ].sum()
        parts.append(results.assign(world=world.__name__, truth=results["policy"].map(truth | pooled.to_dict())))
    results = pd.concat(parts, ignore_index=True)
    return results.assign(covered=(results["low"] <= results["truth"]) & (results["truth"] <= results["high"]))


if __name__ == "__main__":
    print(markdown(summary(run(int(sys.argv[1]) if len(sys.argv) > 1 else 400))))

"""Where model-based rows go wrong.

2,280 episodes with no shadow verdicts, in worlds whose reviews interact far more than in benchmarks.coverage.
"""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import ope
import policies

EPISODES = 2280
RULES = {"always": "always", "writes": "write == 1", "large": "size > 0.8"}
SUCCESS = {
    "any fault is fatal": lambda faults, caught, share: 0.9 * 0.15 ** (faults - caught),
    "one catch is enough": lambda faults, caught, share: 0.25 + 0.5 * (caught > 0),
    "reviews tire the user": lambda faults, caught, share: np.clip(
        0.8 - 0.15 * (faults - caught) - 0.3 * share**2, 0, 1
    ),
}


def run(world: str, length: int, episodes: int, seed: int, rule: str | None = None) -> pd.DataFrame:
    rng, count = np.random.default_rng(seed), episodes * length
    rows = pd.DataFrame({"episode": np.arange(count) // length, "step": np.arange(count) % length})
    rows = rows.assign(size=rng.random(count), write=1 * (rng.random(count) < 0.4), propensity=0.5)
    rows["assigned"] = rng.random(count) < (0.5 if rule is None else policies.rule(rule).probabilities(rows)[:, 1])
    faulty = rng.random(count) < 1.6 / length * (0.5 + 1.25 * rows["write"])
    caught = faulty & rows["assigned"] & (rng.random(count) < 0.8)
    totals = (np.bincount(rows["episode"], each) for each in (faulty, caught, rows["assigned"] / length))
    return rows.assign(outcome=(rng.random(episodes) < SUCCESS[world](*totals)).repeat(length))


def one_trial(world: str, length: int, seed: int) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        rules = {name: policies.rule(text) for name, text in RULES.items()}
        return ope.evaluate(ope.read_log(run(world, length, EPISODES, seed)), rules).table


def line(world: str, length: int, repeats: int) -> dict[str, object]:
    values = {rule: run(world, length, 300_000, 10**6, rule)["outcome"].mean() for rule in ("never", *RULES.values())}
    rows = pd.concat(Parallel(n_jobs=-1)(delayed(one_trial)(world, length, seed) for seed in range(repeats)))
    truth = rows["policy"].map(RULES).map(values) - values["never"]
    covered = ((rows["low"] <= truth) & (truth <= rows["high"])).groupby(rows["policy"], sort=False).mean()
    return {"world": world, "decisions": length, **covered, "labelled model-based": rows["model_based"].mean()}


def coverage(repeats: int = 100) -> pd.DataFrame:
    return pd.DataFrame(line(world, length, repeats) for world in SUCCESS for length in (6, 16))

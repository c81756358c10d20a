"""Repeated trials with known truth: 228 newly drawn tasks each, or 30 for a trial of 300 episodes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

import policies
import sim
from tests import trial_worlds

RUNS_PER_TASK = 10
POOL = 9120  # tasks to draw from; the truth about new tasks is their mean
TRUTH_RUNS = 100
DIRECT_ROLLOUTS = 456


@dataclass(frozen=True)
class Testbed:
    name: str
    rules: dict[str, str]
    group: str  # the feature that effects are split by
    log: Callable[[int], pd.DataFrame]  # seed -> a trial on the whole pool
    outcomes: Callable[[str, int, int], np.ndarray]  # rule, runs, seed -> [run, task]

    @functools.cached_property
    def by_task(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Per task and policy, the true gain and the variance of one rollout of the policy less one of never."""
        base = self.outcomes("never", TRUTH_RUNS, 10**6)
        runs = {name: self.outcomes(text, TRUTH_RUNS, 10**6) for name, text in self.rules.items()}
        return (
            pd.DataFrame({name: (ours - base).mean(axis=0) for name, ours in runs.items()}),
            pd.DataFrame({name: ours.var(axis=0, ddof=1) + base.var(axis=0, ddof=1) for name, ours in runs.items()}),
        )

    def trials(self, repeats: int, episodes: int) -> Iterator[pd.DataFrame]:
        per_pool = POOL * RUNS_PER_TASK // episodes
        for seed in range(-(-repeats // per_pool)):
            rows = self.log(seed)
            trial = np.random.default_rng(seed).permutation(POOL)[rows["task"]] // (episodes // RUNS_PER_TASK)
            for k in range(min(per_pool, repeats - seed * per_pool)):
                yield rows[trial == k]


def retail(null: bool = False) -> Testbed:
    world = dataclasses.replace(sim.load_world("retail"), n_tasks=POOL, task_seed=1)

    def log(seed: int) -> pd.DataFrame:
        rows = sim.simulate(world, POOL * RUNS_PER_TASK, seed=seed).to_frame()
        rows = rows.astype({"episode": "str", "task": "str"}).astype({"episode": int, "task": int})
        if null:  # fresh coins that nothing acted on
            coins = np.random.default_rng(seed).random(len(rows)) < rows["propensity"]
            rows = rows.assign(assigned=coins * 1).drop(columns=["verdict", "executed", "cost_review", "cost_delay"])
        return rows

    def outcomes(text: str, runs: int, seed: int) -> np.ndarray:
        rule = policies.rule(text)
        return sim.rollout(world, rule, POOL * runs, seed=seed)["outcome"].to_numpy().reshape(runs, POOL)

    return Testbed("retail", {**world.candidates, "early": "step < 4"}, "tool", log, outcomes)


def generated(generator: Callable, rules: dict[str, str], group: str, null: bool = False) -> Testbed:
    run = functools.partial(generator, tasks=POOL, task_seed=10**7, power=float(not null))

    def outcomes(text: str, runs: int, seed: int) -> np.ndarray:
        rule = policies.rule(text)
        rows = run(POOL * runs, seed, decide=lambda features: rule.probabilities(pd.DataFrame(features))[:, 1])
        return rows["outcome"].to_numpy()[: POOL * runs].reshape(runs, POOL)  # first steps come first

    return Testbed(generator.__name__, rules, group, lambda seed: run(POOL * RUNS_PER_TASK, seed), outcomes)


TESTBEDS = {
    "retail": retail,
    "ledger": functools.partial(generated, trial_worlds.ledger, trial_worlds.LEDGER_RULES, "entry"),
    "relay": functools.partial(generated, trial_worlds.relay, trial_worlds.RELAY_RULES, "link"),
}

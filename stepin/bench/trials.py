"""Simulates the logs of a setting, and measures its true gains."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import ope
import policies
import sim
from ope.arrays import Floats, episode_sums
from ope.log.targets import target_probabilities
from ope.policy import Never
from sim.running.batch import stream_key
from stepin.bench.scenarios import Setting

_MEAN_TASK_WEIGHT = 0.5  # the mean of `weight` in `make_problem`


@dataclass(frozen=True)
class Problem:
    """The inputs that every estimator gets for one log."""

    rows: pd.DataFrame
    targets: dict[str, Floats]  # each policy's probabilities, shape [rows, arms]
    baseline: Floats  # the same for never reviewing


def candidates(world: str) -> dict[str, ope.Policy]:
    """Return the policies whose gains are estimated in a world."""
    texts = dict(sim.load_world(world).candidates)
    if world.startswith("tabular"):
        texts["too late"] = "damage == 2"  # it gains nothing, so that a false improvement is possible
    return {name: policies.rule(text) for name, text in texts.items()}


def make_problem(setting: Setting, verdicts: bool, seed: int, stream: str) -> Problem:
    """Simulate one log, with or without shadow verdicts. Each `stream` name gives independent random numbers."""
    key = stream_key(seed, f"bench/{stream}")
    log = sim.simulate(setting.world, setting.episodes, seed=key, propensity=setting.true_coin)
    rng = np.random.default_rng(key)
    shadow = log.family("shadow_verdict") if verdicts else []
    rows = log.rows[["step", "eligible", "assigned", *log.family("propensity"), *log.features, *shadow]]
    rows.insert(0, "episode", log.episode_of_row)

    success = _success_probability(setting, log)
    if setting.tasks:
        # Each task mixes the simulated result with a success rate of its own, by a weight of its own.
        task = np.arange(log.n_episodes) % setting.tasks
        weight, task_rate = rng.beta(0.5, 0.5, (2, setting.tasks))[:, task]
        success = weight * success + (1 - weight) * task_rate
        rows["task"] = task[log.episode_of_row]
    outcome = np.where(np.isnan(success), np.nan, rng.random(log.n_episodes) < success)
    if setting.scrambled:
        own = np.arange(len(rows))
        source = np.where(rng.random(len(rows)) < setting.scrambled, rng.permutation(own), own)
        rows = rows.assign(**{name: rows[name].array.take(source) for name in log.features})
    rows = rows.assign(pscore=log.drawn_propensity, outcome=outcome[log.episode_of_row])
    if setting.true_coin is not None:
        rows = rows.assign(propensity=0.5, pscore=0.5)
    targets = {name: target_probabilities(name, policy, log) for name, policy in candidates(setting.world).items()}
    return Problem(rows, targets, target_probabilities("never", Never(), log))


def _success_probability(setting: Setting, log: ope.Log) -> Floats:
    """Return the simulated outcomes after the setting's changes, shape [episodes]. A missing outcome stays NaN."""
    success = log.outcomes("outcome")
    if setting.fatigue or setting.approval_harm:
        reviewed, approved = 1.0 * (log.arm > 0), (log.rows["verdict"] == "approve").to_numpy()
        later_corrections = np.maximum(episode_sums(reviewed * ~approved, log.offsets) - 1, 0)
        approvals = episode_sums(reviewed * approved, log.offsets)
        success = success * (1 - setting.fatigue) ** later_corrections * (1 - setting.approval_harm) ** approvals
    return 1 - (1 - success) * setting.failures_kept


def true_gains(setting: Setting, episodes: int) -> dict[str, tuple[float, float]]:
    """Return each policy's true gain over never reviewing, and its Monte Carlo standard error.

    Where the gains cannot be computed exactly, each policy runs `episodes` episodes on common random numbers.
    """
    rules = candidates(setting.world)
    if setting.fatigue or setting.approval_harm:
        base, *others = (
            _success_probability(setting, sim.simulate(setting.world, episodes, seed=2**40, policy=policy))
            for policy in (policies.rule("never"), *rules.values())
        )
        gains = {name: ope.Estimate.from_scores(each - base) for name, each in zip(rules, others, strict=True)}
        return {name: (gain.value, gain.se) for name, gain in gains.items()}
    table = sim.truth(setting.world, rules, episodes=2 if sim.load_world(setting.world).exact else episodes).table
    scale = setting.failures_kept * (_MEAN_TASK_WEIGHT if setting.tasks else 1)
    return {row.policy: (round(scale * row.gain, 12), scale * row.gain_se) for row in table.itertuples()}

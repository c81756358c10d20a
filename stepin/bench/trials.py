"""A setting's logs, and its true gains."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd

import ope
import policies
import sim
from ope.arrays import Floats, episode_sums
from ope.policy import Never, target_probabilities
from sim.running.batch import stream_key
from stepin.bench.scenarios import Setting

_SAY_OF_THE_WORK = 0.5  # on average, where there are tasks


@dataclass(frozen=True)
class Problem:
    """What every estimator is given."""

    rows: pd.DataFrame
    targets: dict[str, Floats]  # by policy, [row, arm]
    baseline: Floats


@functools.cache
def candidates(world: str) -> dict[str, ope.Policy]:
    texts = dict(sim.load_world(world).candidates)
    if world.startswith("tabular"):
        texts["too late"] = "damage == 2"  # it gains nothing, so that a false improvement is possible
    return {name: policies.rule(text) for name, text in texts.items()}


def problem(setting: Setting, verdicts: bool, seed: int, stream: str) -> Problem:
    key = stream_key(seed, f"bench/{stream}")
    log, rng = (
        sim.simulate(setting.world, setting.episodes, seed=key, propensity=setting.true_coin),
        np.random.default_rng(key),
    )
    kept = ["step", "eligible", "assigned", *log.family("propensity"), *log.features]
    rows = log.rows[kept + log.family("shadow_verdict") * verdicts]
    rows.insert(0, "episode", log.episode_of_row)

    chance = _chance_of_success(setting, log)
    if setting.tasks:
        task = np.arange(log.n_episodes) % setting.tasks
        say, luck = rng.beta(0.5, 0.5, (2, setting.tasks))[:, task]
        chance, rows["task"] = say * chance + (1 - say) * luck, task[log.episode_of_row]
    outcome = np.where(np.isnan(chance), np.nan, rng.random(log.n_episodes) < chance)
    if setting.scrambled:
        own = np.arange(len(rows))
        source = np.where(rng.random(len(rows)) < setting.scrambled, rng.permutation(own), own)
        rows = rows.assign(**{name: rows[name].array.take(source) for name in log.features})
    if setting.true_coin is not None:
        rows = rows.assign(propensity=0.5)
    pscore = log.drawn_propensity if setting.true_coin is None else 0.5
    targets = {name: target_probabilities(name, policy, log) for name, policy in candidates(setting.world).items()}
    rows = rows.assign(pscore=pscore, outcome=outcome[log.episode_of_row])
    return Problem(rows, targets, target_probabilities("never", Never(), log))


def _chance_of_success(setting: Setting, log: ope.Log) -> Floats:
    chance = log.outcomes("outcome")
    if setting.fatigue or setting.approval_harm:
        approved = (log.rows["verdict"] == "approve").to_numpy()
        corrections, approvals = (
            episode_sums(1.0 * (log.arm > 0) * rows, log.offsets) for rows in (~approved, approved)
        )
        chance = (
            chance * (1 - setting.fatigue) ** np.maximum(corrections - 1, 0) * (1 - setting.approval_harm) ** approvals
        )
    return 1 - (1 - chance) * setting.failures_kept


def true_gains(setting: Setting, episodes: int) -> dict[str, tuple[float, float]]:
    """Each policy's gain over never reviewing, and its Monte Carlo error. `episodes` are run where it is not exact."""
    rules = candidates(setting.world)
    if setting.fatigue or setting.approval_harm:
        base, *others = (
            _chance_of_success(setting, sim.simulate(setting.world, episodes, seed=2**40, policy=policy))
            for policy in (policies.rule("never"), *rules.values())
        )
        gains = {name: ope.Estimate.from_scores(ours - base) for name, ours in zip(rules, others, strict=True)}
        return {name: (gain.value, gain.se) for name, gain in gains.items()}
    table = sim.truth(setting.world, rules, episodes=2 if sim.load_world(setting.world).exact else episodes).table
    scale = setting.failures_kept * (_SAY_OF_THE_WORK if setting.tasks else 1)
    return {row.policy: (round(scale * row.gain, 12), scale * row.gain_se) for row in table.itertuples()}

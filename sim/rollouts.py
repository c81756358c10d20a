"""Running a policy in a world: as a logged trial, as bare outcomes, and at length for the truth."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result
from ope.arrays import Floats, Ints
from ope.errors import choices, shown
from ope.files.names import find_name
from ope.policy import Logged, Never, Policy, checked_probabilities
from sim.batch import FEATURES, Batch, stream_key
from sim.kernel.layout import VERDICTS
from sim.world import World, WorldError
from sim.worlds import load_world

MAX_LOGGED_EPISODES, MAX_EPISODES = 1_000_000, 20_000_000
TRUTH_RUNS_PER_TASK = 1000
_BATCH_EPISODES = 65_536

Router = Callable[[Batch], Floats]


def simulate(
    world: str | World, episodes: int, *, seed: int = 0, policy: Policy | None = None, propensity: float = 0.5
) -> ope.Log:
    """Log a trial that reviews each eligible call with chance `propensity`, or as `policy` says.

    Episode i runs task i modulo the number of tasks. The log carries shadow verdicts.
    """
    world = load_world(world)
    router = _router(Logged() if policy is None else policy, propensity)
    key = stream_key(seed, "trial")
    parts = _in_batches(episodes, MAX_LOGGED_EPISODES, lambda numbers: _logged(world, key, numbers, router))
    config = {
        "world": world.id,
        "task_seed": world.task_seed,
        "tasks": world.n_tasks,
        "agent": asdict(world.agent),
        "reviewer": asdict(world.reviewer),
        "seed": seed,
        "episodes": episodes,
        "policy": f"review with chance {propensity}" if policy is None or isinstance(policy, Logged) else str(policy),
    }
    log = ope.read_log(pd.concat(parts, ignore_index=True))
    return replace(log, source=f"{world.id} trial", config=config)


def rollout(
    world: str | World,
    policy: Policy,
    episodes: int,
    *,
    seed: int = 0,
    stream: str = "rollout",
    propensity: float = 0.5,
) -> pd.DataFrame:
    """One row per episode, with its task, outcomes and reviews.

    Two policies run with one seed and stream meet the same random numbers. Other streams, and the trials
    of `simulate`, share none with them.
    """
    world, router, key = load_world(world), _router(policy, propensity), stream_key(seed, f"rollout/{stream}")

    def run(numbers: Ints) -> pd.DataFrame:
        batch = Batch(world, key, numbers, numbers % world.n_tasks)
        while len(batch.active):
            batch.decide(router(batch))
            batch.advance()
        return pd.DataFrame({"task": batch.episodes["task"], **_outcomes(batch), "reviews": batch.episodes["reviews"]})

    return pd.concat(_in_batches(episodes, MAX_EPISODES, run), ignore_index=True)


@dataclass(frozen=True, eq=False, repr=False)
class Truth(Result):
    """One row per policy. `se` is the Monte Carlo error of `value`, and `gain_se` that of `gain`."""


def truth(
    world: str | World,
    policies: Mapping[str, Policy],
    *,
    baseline: Policy | None = None,
    episodes: int | None = None,
    seed: int = 0,
    propensity: float = 0.5,
) -> Truth:
    """Each policy's value on the world's tasks, from many runs of each; `propensity` is the coin of `logged`."""
    world, baseline = load_world(world), Never() if baseline is None else baseline
    if episodes is not None and episodes < 1:
        raise WorldError(f"episodes is {episodes}, but must be 1 or more.")
    runs = TRUTH_RUNS_PER_TASK if episodes is None else max(2, -(-episodes // world.n_tasks))

    def run(policy: Policy) -> pd.DataFrame:
        return rollout(world, policy, runs * world.n_tasks, seed=seed, stream="truth", propensity=propensity)

    def mean_and_se(values: pd.Series) -> tuple[float, float]:
        by_task = values.to_numpy(dtype=float).reshape(runs, world.n_tasks)  # the tasks are fixed, not sampled
        return float(by_task.mean()), float(np.sqrt(by_task.var(axis=0, ddof=1).mean() / by_task.size))

    base, rows = run(baseline), []
    for name, policy in policies.items():
        ours = base if str(policy) == str(baseline) == "never" else run(policy)
        figures = (*mean_and_se(ours["outcome"]), *mean_and_se(ours["outcome"] - base["outcome"]))
        row = dict(zip(("value", "se", "gain", "gain_se"), figures, strict=True))
        rows.append({"policy": name, **row, "reviews": float(ours["reviews"].mean()), "episodes": len(ours)})
    note = (
        f"{runs:,} runs of each of {world.n_tasks} tasks per policy; gains are over {shown(baseline, 200)}. "
        "These figures describe the simulator."
    )
    return Truth(pd.DataFrame(rows), (note,))


def _router(policy: Policy, propensity: float) -> Router:
    if not 0 <= propensity <= 1:
        raise WorldError(f"propensity is {propensity}, but must be a probability from 0 to 1.")
    if isinstance(policy, Logged):
        return lambda batch: np.full(len(batch.active), float(propensity))
    available = ("step", *FEATURES)
    wanted = {name: find_name(name, available) for name in getattr(policy, "features", available)}
    for name in (name for name, found in wanted.items() if found is None):
        raise ope.PolicyError(
            f"The policy reads {shown(name)}, which simulated episodes do not have. {choices(name, available)}"
        )
    names = tuple(name for name in available if name in wanted.values())
    return lambda batch: checked_probabilities(policy, batch.features(names), arms=2)[:, 1]


def _in_batches(episodes: int, limit: int, run: Callable[[Ints], pd.DataFrame]) -> list[pd.DataFrame]:
    if not 1 <= episodes <= limit:
        raise WorldError(f"episodes is {episodes:,}, but must be from 1 to {limit:,}.")
    return [
        run(np.arange(start, min(start + _BATCH_EPISODES, episodes))) for start in range(0, episodes, _BATCH_EPISODES)
    ]


def _outcomes(batch: Batch) -> dict[str, Floats]:
    return {
        "outcome": batch.grounded.success(batch.episodes),
        "outcome_milestones": batch.grounded.milestone_score(batch.episodes),
        "outcome_no_minefield": (batch.episodes["minefield_hits"] == 0).astype(float),
    }


def _logged(world: World, key: int, numbers: Ints, router: Router) -> pd.DataFrame:
    batch, steps = Batch(world, key, numbers, numbers % world.n_tasks), []
    while len(batch.active):
        features, eligible = batch.features(), batch.of_call("eligible")
        chance = np.where(eligible, router(batch), 0.0)
        arm = batch.decide(chance)
        verdict, timed_out = batch.of_episode("verdict"), batch.of_episode("timed_out")
        harmed = batch.of_episode("failed") | batch.of_episode("damaged") | (batch.of_episode("hit") >= 0)
        columns: dict[str, Any] = {
            "episode": numbers[batch.active],
            "task": batch.of_episode("task"),
            **dict(features.items()),
            "eligible": eligible,
            "propensity": chance,
            "assigned": arm,
            "shadow_verdict": pd.Categorical.from_codes(np.where(eligible, verdict, -1), pd.Index(VERDICTS)),
            "verdict": pd.Categorical.from_codes(np.where(arm == 1, verdict, -1), pd.Index(VERDICTS)),
            "executed": arm * ~timed_out,
            "post_error": batch.of_episode("failed"),
            "proximal": ~harmed,
            "cost_review": arm * world.reviewer.cost,
            "cost_delay": batch.of_episode("delay").round(2),
        }
        steps.append(pd.DataFrame(columns))
        batch.advance()
    rows = pd.concat(steps, ignore_index=True)
    return rows.assign(**{name: values[rows["episode"] - numbers[0]] for name, values in _outcomes(batch).items()})

"""Rollouts of a policy, and its true value, which comes from paired rollouts or from the exact solution."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from ope.arrays import Bools, Floats, Ints
from ope.errors import shown
from ope.files.names import as_names
from ope.policy import Never, Policy, check_named, remembers
from ope.workers import Workers
from sim.definition.world import World
from sim.errors import check_value
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch, map_chunks, routing, stream_key
from sim.running.exact import graph_of

DEFAULT_EPISODES, MAX_EPISODES = 228_000, 20_000_000
SIMULATED = "These numbers describe the simulator."
_TIE = 1e-9  # paired outcomes that are this close count as equal


def rollout(
    world: WorldLike,
    policy: Policy,
    episodes: int,
    *,
    seed: int = 0,
    stream: str = "rollout",
    propensity: float | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Run a policy, and return the results of each episode.

    Rollouts with the same seed and stream use common random numbers, so their rows are paired. They are independent of
    other streams, and of the trials of `simulate`. No outcome is missing, and any drift of the agent is complete.

    Args:
        world: A world, in any form that `load_world` takes.
        policy: The policy that chooses the arm at each eligible decision.
        episodes: The number of episodes. Episode i runs task i modulo the number of tasks.
        seed: The random seed.
        stream: The name of a stream of random numbers.
        propensity: The probability of treatment under the policy `logged`, in place of the world's logging policy.
        jobs: The number of threads. The default is one for each core, or 1 for a policy that runs in Python.
        scheduler: The address of a Dask scheduler to run on.

    Returns:
        One row for each episode, with its `task`, its outcome columns, the number of `reviews`, their total price in
        `cost_review`, and the number of `turns`.

    Examples:
        >>> import policies, sim
        >>> runs = sim.rollout("tabular", policies.rule("always"), 100)
        >>> list(runs.columns)
        ['task', 'outcome', 'reviews', 'cost_review', 'turns']
    """
    grounded = ground(load_world(world))
    router, key = routing(grounded, policy, propensity), stream_key(seed, f"rollout/{stream}")
    check_value("episodes", episodes, (1, MAX_EPISODES))

    def play(numbers: Ints) -> dict[str, np.ndarray]:
        batch = Batch(grounded, grounded.start(key, numbers))
        batch.finish(router)
        records = batch.records
        columns = {"task": records["task"], **grounded.outcomes(records)}
        columns |= {"reviews": records["reviews"], "cost_review": records["cost"], "turns": records["turn"]}
        return {name: values.copy() for name, values in columns.items()}  # a view would keep all the records alive

    parts = list(map_chunks(play, episodes, grounded, router, Workers(jobs, scheduler)))
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class Truth(Result):
    """The true values that `truth` returns.

    Attributes:
        table: One row for each `policy` and `outcome`. `value` is the mean outcome, and `gain` is its difference from
            the baseline's. `rescue` and `harm` are the shares of episodes that end better and worse than they do under
            the baseline. `se`, `gain_se`, `rescue_se` and `harm_se` are their Monte Carlo errors. `reviews` and
            `cost_review` are means per episode, and `episodes` is the number that were run.
        notes: Sentences that say how the values were found, and which direction counts as better.
    """

    _plotted = ("policy", "gain", "True gain over the baseline")
    _headline = ("policy", "value", "se", "gain", "gain_se", "rescue", "harm", "reviews", "cost_review")
    _split_by = "outcome"


def truth(
    world: WorldLike,
    policies: Mapping[str, Policy],
    *,
    baseline: Policy | None = None,
    episodes: int | None = None,
    seed: int = 0,
    propensity: float | None = None,
    outcomes: str | Iterable[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    lower_is_better: Iterable[str] = (),
) -> Truth:
    """Measure each policy's true value on a world's tasks, and its gain over a baseline.

    Every policy runs the same episodes with common random numbers. In a world with `exact` set, only rescue and harm
    are sampled, unless one of the policies remembers earlier decisions.

    Args:
        world: A world, in any form that `load_world` takes.
        policies: The policies to measure, by name.
        baseline: The policy to compare with. The default never treats.
        episodes: The number of episodes for each policy, which is rounded up to the same number of runs of each task,
            at least two. The default is 228,000.
        seed: The random seed.
        propensity: The probability of treatment under the policy `logged`, in place of the world's logging policy.
        outcomes: The outcomes to measure, or "all". The default is the primary one.
        jobs: The number of threads. The default is one for each core, or 1 for a policy that runs in Python.
        scheduler: The address of a Dask scheduler to run on.
        lower_is_better: The outcomes for which a decrease counts as a rescue. Gains keep the outcome's own sign.

    Returns:
        The value, gain, rescue and harm of each policy, for each outcome.

    Examples:
        >>> import policies, sim
        >>> table = sim.truth("tabular", {"always": policies.rule("always")}, episodes=1000).to_frame()
        >>> table[["policy", "value", "gain"]].round(3)
           policy  value   gain
        0  always  0.728  0.226
    """
    check_named(policies)
    grounded = ground(world := load_world(world))
    baseline, runs = Never() if baseline is None else baseline, runs_per_task(world, episodes, MAX_EPISODES)
    asked = ["outcome"] if outcomes is None else as_names(outcomes)
    if asked == ["all"]:
        asked = grounded.outcome_names
    lower_is_better = as_names(lower_is_better)
    targets = [grounded.find_outcome(name, lower_is_better) for name in asked]
    names, everyone = [target.name for target in targets], (baseline, *policies.values())
    is_exact = world.exact and not any(map(remembers, everyone))  # the exact solution merges different histories
    exact = [_exact_means(grounded, policy, propensity, names) for policy in everyone] if is_exact else []

    run = partial(rollout, world, seed=seed, stream="truth", propensity=propensity, jobs=jobs, scheduler=scheduler)
    base, rows = run(baseline, runs * world.n_tasks), []
    for k, (policy_name, policy) in enumerate(policies.items(), start=1):
        ours = base if str(policy) == str(baseline) == "never" else run(policy, len(base))
        means = exact[k] if is_exact else {column: float(ours[column].mean()) for column in ("reviews", "cost_review")}
        for target in targets:
            name = target.name
            row: dict[str, object] = {"policy": policy_name}
            change = (ours[name] - base[name]).to_numpy()
            samples = {"value": ours[name].to_numpy(), "gain": change, **rescue_and_harm(target.sign * change)}
            for column, values in samples.items():
                row[column] = float(values.mean())
                row["se" if column == "value" else f"{column}_se"] = error_of_mean(values, world.n_tasks)
            if is_exact:
                row |= {"value": means[name], "se": 0.0, "gain": means[name] - exact[0][name], "gain_se": 0.0}
            row |= {"reviews": means["reviews"], "cost_review": means["cost_review"]}
            rows.append(row | {"episodes": len(ours), "outcome": name})
    method = "Values, gains and reviews are exact. Rescue and harm come from " if is_exact else ""
    notes = (
        f"{method}{runs:,} runs of each of {world.n_tasks} tasks per policy; gains are over {shown(baseline, 200)}.",
        "Rescue and harm are the shares of episodes that end better and worse than they do under the baseline, with "
        f"the same random numbers. {SIMULATED}",
        *(target.direction_note for target in targets),
    )
    return Truth(pd.DataFrame(sorted(rows, key=lambda row: names.index(str(row["outcome"])))), notes)


def rescue_and_harm(improvement: Floats) -> dict[str, Bools]:
    """Return which paired runs got better and which got worse. A positive `improvement` is good."""
    return {"rescue": improvement > _TIE, "harm": improvement < -_TIE}


def runs_per_task(world: World, episodes: int | None, limit: int, default: int = DEFAULT_EPISODES) -> int:
    """Return the runs of each task that make up `episodes`. It is at least two, so that a variance can be measured."""
    if episodes is not None:
        check_value("episodes", episodes, (1, limit))
    return max(2, -(-(episodes or default) // world.n_tasks))


def error_of_mean(by_episode: Floats, n_tasks: int) -> float:
    """Return the Monte Carlo error of a mean over episodes that cycle through the tasks.

    The tasks are fixed and not sampled, so only the variance within each task counts.
    """
    by_task = np.asarray(by_episode, dtype=float).reshape(-1, n_tasks)
    return float(np.sqrt(by_task.var(axis=0, ddof=1).mean() / by_task.size))


def _exact_means(grounded: Grounded, policy: Policy, propensity: float | None, names: list[str]) -> dict[str, float]:
    """Return a policy's exact mean of `reviews`, of `cost_review` and of each named outcome."""
    graph = graph_of(grounded)
    probabilities = graph.probabilities(grounded, routing(grounded, policy, propensity))
    draws = graph.draws(probabilities)
    means = {"reviews": float(draws[1:].sum()), "cost_review": float(draws @ grounded.tables.treatments["cost"])}
    return means | {name: graph.value(probabilities, name) for name in names}

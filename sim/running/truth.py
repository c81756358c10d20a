"""What each policy truly achieves, from twins of each episode or from the exact solution."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from ope.arrays import Floats
from ope.errors import shown
from ope.policy import Never, Policy, check_named, remembers
from sim.definition.ranges import check_value
from sim.definition.world import World
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import routing
from sim.running.exact import graph_of
from sim.running.rollouts import MAX_EPISODES, rollout

USUAL_EPISODES = 228_000
TIE = 1e-9  # twins whose outcomes are this close fared alike
SIMULATED = "These figures describe the simulator."


@dataclass(frozen=True, eq=False, repr=False)
class Truth(Result):
    """One row per policy and outcome. `se` is the Monte Carlo error of `value`, and `gain_se` that of `gain`.

    `rescue` and `harm` are the shares of episodes that end better, and worse, than their twins under the baseline.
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
    """Each policy's value on the world's tasks, from many runs of each; `propensity` is the coin of `logged`.

    `outcomes` names the results wanted, or is "all". In an exact world only rescue and harm are sampled.
    """
    check_named(policies)
    world, baseline = load_world(world), Never() if baseline is None else baseline
    grounded, runs = ground(world), runs_per_task(world, episodes, MAX_EPISODES)
    asked = [outcomes] if outcomes is None or isinstance(outcomes, str) else list(outcomes)
    names = grounded.outcome_names if asked == ["all"] else [grounded.outcome_named(name) for name in asked]
    directed = [grounded.find_outcome(name, lower_is_better) for name in names]
    everyone = (baseline, *policies.values())
    solvable = world.exact and not any(map(remembers, everyone))  # the exact solution merges histories
    exact = [_exact(grounded, each, propensity, names) for each in everyone if solvable]

    def run(policy: Policy) -> pd.DataFrame:
        return rollout(
            world,
            policy,
            runs * world.n_tasks,
            seed=seed,
            stream="truth",
            propensity=propensity,
            jobs=jobs,
            scheduler=scheduler,
        )

    base, rows = run(baseline), []
    for k, (policy_name, policy) in enumerate(policies.items(), start=1):
        ours = base if str(policy) == str(baseline) == "never" else run(policy)
        for outcome in directed:
            name = outcome.name
            change = (ours[name] - base[name]).to_numpy()
            samples = {"value": ours[name].to_numpy(), "gain": change}
            samples |= {"rescue": outcome.sign * change > TIE, "harm": outcome.sign * change < -TIE}
            row: dict[str, object] = {"policy": policy_name}
            for figure, values in samples.items():
                error = "se" if figure == "value" else f"{figure}_se"
                row |= {figure: float(values.mean()), error: error_of_mean(values, world.n_tasks)}
            row |= {spend: float(ours[spend].mean()) for spend in ("reviews", "cost_review")}
            if solvable:
                row |= {"value": exact[k][name], "se": 0.0, "gain": exact[k][name] - exact[0][name], "gain_se": 0.0}
                row |= {spend: exact[k][spend] for spend in ("reviews", "cost_review")}
            rows.append(row | {"episodes": len(ours), "outcome": name})
    method = "Values, gains and reviews are exact. Rescue and harm come from " if solvable else ""
    notes = (
        f"{method}{runs:,} runs of each of {world.n_tasks} tasks per policy; gains are over {shown(baseline, 200)}.",
        "Rescue and harm are the shares of episodes that end better, and worse, than their twins on the same random "
        f"numbers. {SIMULATED}",
        *(outcome.direction_note for outcome in directed),
    )
    return Truth(pd.DataFrame(sorted(rows, key=lambda row: names.index(str(row["outcome"])))), notes)


def runs_per_task(world: World, episodes: int | None, limit: int, usual: int = USUAL_EPISODES) -> int:
    """At least two, so that the error can be measured."""
    if episodes is not None:
        check_value("episodes", episodes, (1, limit))
    return max(2, -(-(usual if episodes is None else episodes) // world.n_tasks))


def error_of_mean(by_episode: Floats, n_tasks: int) -> float:
    """The tasks are fixed, not sampled, so only the spread within each counts."""
    by_task = np.asarray(by_episode, dtype=float).reshape(-1, n_tasks)
    return float(np.sqrt(by_task.var(axis=0, ddof=1).mean() / by_task.size))


def _exact(grounded: Grounded, policy: Policy, propensity: float | None, names: list[str]) -> dict[str, float]:
    graph = graph_of(grounded)
    chances = graph.chances(grounded, routing(grounded, policy, propensity))
    draws = graph.draws(chances)
    spending = {"reviews": float(draws[1:].sum()), "cost_review": float(draws @ grounded.tables.treatments["cost"])}
    return spending | {name: graph.value(chances, name) for name in names}

"""Logged trials, which are either kept in memory or streamed to disk."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.arrays import Ints
from ope.log.storage import write_parts
from ope.policy import Logged, Policy
from ope.workers import Workers
from policies import Design, Plan
from sim.definition.actors import stored_settings
from sim.definition.world import World
from sim.errors import WorldError, check_value
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import DEFAULT_PROPENSITY, Routing, map_chunks, routing
from sim.running.branches import BranchTrial
from sim.running.columns import Chunk, assemble_log
from sim.running.regimes import RegimeTrial

MAX_IN_MEMORY, MAX_WRITTEN = 1_000_000, 100_000_000
_MAX_TURNS_IN_MEMORY = 40_000_000
_SETTINGS = ("task_seed", "eligible", "missing", "missing_on_failure", "missing_per_review", "drift", "drift_episodes")


def simulate(
    world: WorldLike,
    episodes: int,
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    plan: Plan | None = None,
    design: Design | None = None,
    branches: bool = False,
    text: bool = False,
    jobs: int | None = None,
) -> ope.Log:
    """Run a randomized trial in a world, and return its log.

    The logging policy comes from one of `policy`, `propensity`, `design` and the plan. With none of them it is the
    world's own, which usually treats with probability 1/2. For a trial that is too large for memory, use `write_trial`.

    Args:
        world: A world, in any form that `load_world` takes.
        episodes: The number of episodes, up to 1,000,000, or fewer in a world of over 40 turns. Episode i runs task i
            modulo the number of tasks.
        seed: The random seed.
        policy: The logging policy.
        propensity: The probability of treatment at each eligible decision. It is split evenly among the treatments.
        plan: An analysis plan, whose hash the log records. The trial follows its `coin` or its `design`, if any.
        design: From `policies.design`. Each episode then follows one of its regimes, in place of a logging policy.
        branches: Whether to run every regime from each of `episodes` roots, as `stepin.branch` does with a real agent.
        text: Whether to add the feature `call`, with each proposed call as text, such as "view(file='cache.py')".
        jobs: The number of threads. The default is one for each core, or 1 for a policy that runs in Python.

    Returns:
        The log, with every reviewer's shadow verdicts. Its `config` records the world and the trial's settings.

    Examples:
        >>> import sim
        >>> log = sim.simulate("tabular", 500, seed=1)
        >>> log.n_episodes, len(log.rows)
        (500, 3000)
    """
    grounded, router, regimes, config = _set_up(world, episodes, seed, policy, propensity, plan, design, branches)
    copies = len(regimes.routers) if regimes and branches else 1
    if episodes > (limit := min(MAX_IN_MEMORY, _MAX_TURNS_IN_MEMORY // grounded.world.max_turns) // copies):
        raise WorldError(f"{episodes:,} episodes are over the {limit:,} that fit in memory. Use sim.write_trial.")
    if regimes is not None:
        frames = map_chunks(partial(regimes.frame, text=text), episodes, grounded, router, Workers(jobs))
        return regimes.log(pd.concat(frames, ignore_index=True), config)
    chunks = map_chunks(partial(Chunk, grounded, router, seed, text=text), episodes, grounded, router, Workers(jobs))
    return assemble_log(list(chunks), config, jobs)


def write_trial(
    world: WorldLike,
    episodes: int,
    path: str | PathLike[str],
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    plan: Plan | None = None,
    design: Design | None = None,
    branches: bool = False,
    text: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run the same trial as `simulate`, and stream it to disk in constant memory.

    Args:
        world: A world, in any form that `load_world` takes.
        episodes: The number of episodes, up to 100,000,000.
        path: A file to write, such as "log.parquet", or a name without a suffix for a trial folder.
        seed: The random seed.
        policy: The logging policy.
        propensity: The probability of treatment at each eligible decision. It is split evenly among the treatments.
        plan: An analysis plan, as in `simulate`.
        design: Regimes to follow, as in `simulate`.
        branches: Whether to run every regime from each of `episodes` roots, as in `simulate`.
        text: Whether to add the feature `call`, with each proposed call as text, such as "view(file='cache.py')".
        jobs: The number of threads. The default is one for each core, or 1 for a policy that runs in Python.
        scheduler: The address of a Dask scheduler to run on.
        overwrite: Whether to replace what is already at `path`.

    Returns:
        One row, with the `path`, the numbers of `episodes`, `rows` and `missing_outcomes`, and the mean `outcome` and
        `reviews` per episode.

    Examples:
        >>> import sim
        >>> sim.write_trial("tabular", 500, "trial.csv", overwrite=True)["rows"].tolist()
        [3000]
    """
    grounded, router, regimes, config = _set_up(world, episodes, seed, policy, propensity, plan, design, branches)
    totals: Any = Counter()

    def play(numbers: Ints) -> pd.DataFrame:
        if regimes is not None:
            return regimes.stored_frame(numbers, text)
        return Chunk(grounded, router, seed, numbers, text=text).frame()

    def frames() -> Iterator[pd.DataFrame]:
        for frame in parts:
            outcomes = frame["outcome"].to_numpy()[np.diff(frame["episode"], prepend=-1) != 0]
            totals.update(episodes=len(outcomes), rows=len(frame), reviews=int(np.count_nonzero(frame["assigned"])))
            totals.update(known=int(np.isfinite(outcomes).sum()), outcome=float(np.nansum(outcomes)))
            yield frame

    parts = map_chunks(play, episodes, grounded, router, Workers(jobs, scheduler))
    write_parts(frames(), Path(path), config, overwrite)
    summary = {
        "path": str(path),
        "episodes": totals["episodes"],
        "rows": totals["rows"],
        "outcome": totals["outcome"] / totals["known"] if totals["known"] else np.nan,
        "reviews": totals["reviews"] / totals["episodes"],
        "missing_outcomes": totals["episodes"] - totals["known"],
    }
    return pd.DataFrame([summary])


def _set_up(
    spec: WorldLike,
    episodes: int,
    seed: int,
    policy: Policy | None,
    propensity: float | None,
    plan: Plan | None,
    design: Design | None,
    branches: bool,
) -> tuple[Grounded, Routing, RegimeTrial | None, dict[str, Any]]:
    """Check a trial's arguments. Return its world, its logging policy, any regimes, and the config of its log."""
    grounded, policy = ground(world := load_world(spec)), policy or Logged()
    per_call = propensity is not None or not isinstance(policy, Logged)
    if plan is not None and (plan.coin or plan.design):
        if per_call or design is not None:
            own = "coin (logging policy)" if plan.coin else "regimes"
            raise WorldError(f"The plan has its own {own}. Leave out the policy, the propensity and the design.")
        policy, design = plan.coin or policy, plan.design
    elif design is not None and per_call:
        raise WorldError("A trial with regimes has no other logging policy. Leave out the policy and the propensity.")
    if branches and design is None:
        raise WorldError("Branches need the policies to run. Give a design, or a plan that has regimes.")
    regimes = None if design is None else (BranchTrial if branches else RegimeTrial).of(grounded, design, seed)
    router = regimes.slowest_router if regimes else routing(grounded, policy, propensity)
    check_value("episodes", episodes, (1, MAX_WRITTEN))
    propensities = (dict(world.coin) or DEFAULT_PROPENSITY) if propensity is None else propensity
    config = {
        "world": world.id,
        "spec": None if isinstance(spec, World) else str(spec),
        "digest": grounded.digest,
        "tasks": world.n_tasks,
        **{name: getattr(world, name) for name in _SETTINGS},
        "agent": stored_settings(world.agent),
        "treatments": [stored_settings(treatment) for treatment in world.treatments],
        "plan": plan and plan.digest,
        "seed": seed,
        "episodes": episodes,
        "policy": f"review with chance {propensities}" if isinstance(policy, Logged) else str(policy),
    }
    if design is not None:
        config["policy"] = "branches" if branches else "regimes"
        config["regimes"] = {
            name: {"policy": str(each), "share": design.shares[name]} for name, each in design.regimes.items()
        }
    # Going through JSON makes the config equal to the one that is read back from a stored trial.
    return grounded, router, regimes, json.loads(json.dumps(config, default=np.generic.item))

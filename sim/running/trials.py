"""Logged trials: in memory, or streamed to disk."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.arrays import Floats, Ints
from ope.log.storage import write_parts
from ope.policy import Logged, Policy
from policies import Plan
from sim.definition.world import World
from sim.errors import WorldError
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.assembly import as_log
from sim.running.batch import DEFAULT_PROPENSITY, routing, stream_key
from sim.running.chunks import chunks, workers_for
from sim.running.columns import Chunk

MAX_IN_MEMORY, MAX_WRITTEN = 1_000_000, 100_000_000
_MOST_TURNS_IN_MEMORY = 40_000_000
_SETTINGS = ("task_seed", "eligible", "missing", "missing_on_failure", "missing_per_review", "drift", "drift_episodes")


def simulate(
    world: WorldLike,
    episodes: int,
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    plan: Plan | None = None,
    jobs: int | None = None,
) -> ope.Log:
    """Log a trial that treats each eligible point with chance `propensity`, or as `policy` says.

    Without either, the `plan`'s coin decides, or else the world's, which is usually 1/2. The log records the plan's
    hash, and carries shadow verdicts. Episode i runs task i modulo the number of tasks. For a trial too large for
    memory, use `write_trial`.
    """
    grounded, policy = ground(load_world(world)), _planned(policy, propensity, plan)
    router, stream = routing(grounded, policy or Logged(), propensity), stream_key(seed, "trial")
    workers = workers_for(router, jobs)
    work = chunks(grounded, episodes, MAX_WRITTEN)
    if episodes > (limit := min(MAX_IN_MEMORY, _MOST_TURNS_IN_MEMORY // grounded.world.max_turns)):
        raise WorldError(f"{episodes:,} episodes are over the {limit:,} that fit in memory. Use sim.write_trial.")
    parts = list(workers.map(lambda numbers: Chunk.played(grounded, stream, numbers, router), work))
    return as_log(parts, _config(grounded, world, episodes, seed, policy, propensity, plan), jobs)


def write_trial(
    world: WorldLike,
    episodes: int,
    path: str | PathLike[str],
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    plan: Plan | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Stream the trial that `simulate` would give to a file or a trial folder, in constant memory.

    `jobs` threads play the episodes, or the Dask cluster at `scheduler`. Returns one row that sums the trial up.
    """
    grounded, policy = ground(load_world(world)), _planned(policy, propensity, plan)
    router, stream = routing(grounded, policy or Logged(), propensity), stream_key(seed, "trial")
    work, workers = chunks(grounded, episodes, MAX_WRITTEN), workers_for(router, jobs, scheduler)
    totals: Counter[str] = Counter()
    sums: list[float] = []

    def play(numbers: Ints) -> tuple[Floats, pd.DataFrame]:
        chunk = Chunk.played(grounded, stream, numbers, router)
        return chunk.outcomes["outcome"], chunk.frame()

    def frames() -> Iterator[pd.DataFrame]:
        for outcomes, frame in workers.map(play, work):
            totals.update(rows=len(frame), reviews=int(np.count_nonzero(frame["assigned"])))
            totals.update(known=int(np.isfinite(outcomes).sum()))
            sums.append(float(np.nansum(outcomes)))
            yield frame

    write_parts(frames(), Path(path), _config(grounded, world, episodes, seed, policy, propensity, plan), overwrite)
    summary = {
        "path": str(path),
        "episodes": episodes,
        "rows": totals["rows"],
        "outcome": sum(sums) / totals["known"] if totals["known"] else np.nan,
        "reviews": totals["reviews"] / episodes,
        "missing_outcomes": episodes - totals["known"],
    }
    return pd.DataFrame([summary])


def _planned(policy: Policy | None, propensity: float | None, plan: Plan | None) -> Policy | None:
    if plan is None or plan.coin is None:
        return policy
    if propensity is not None or not (policy is None or isinstance(policy, Logged)):
        raise WorldError("The plan has its own coin. Leave out the policy and the propensity.")
    return plan.coin


def _config(
    grounded: Grounded,
    spec: WorldLike,
    episodes: int,
    seed: int,
    policy: Policy | None,
    propensity: float | None,
    plan: Plan | None,
) -> dict[str, Any]:
    world = grounded.world
    coin = (dict(world.coin) or DEFAULT_PROPENSITY) if propensity is None else propensity
    config = {
        "world": world.id,
        "spec": None if isinstance(spec, World) else str(spec),
        "digest": grounded.digest,
        "tasks": world.n_tasks,
        **{name: getattr(world, name) for name in _SETTINGS},
        "agent": asdict(world.agent),
        "treatments": [asdict(treatment) for treatment in world.treatments],
        "plan": plan and plan.digest,
        "seed": seed,
        "episodes": episodes,
        "policy": f"review with chance {coin}" if policy is None or isinstance(policy, Logged) else str(policy),
    }
    return json.loads(json.dumps(config, default=np.generic.item))  # as a manifest would give it back

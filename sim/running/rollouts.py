"""Running a policy for its outcomes alone."""

import numpy as np
import pandas as pd

from ope.arrays import Ints
from ope.policy import Policy
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch, Routing, routing, stream_key
from sim.running.chunks import chunks, workers_for

MAX_EPISODES = 20_000_000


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
    """One row per episode: its task, outcomes, `reviews`, their price in `cost_review`, and `turns`.

    Two policies run with one seed and stream are twins: they meet the same random numbers. Other streams, and the
    trials of `simulate`, share none with them. No outcome goes missing here, and any drift is complete.
    """
    grounded = ground(load_world(world))
    router, key = routing(grounded, policy, propensity), stream_key(seed, f"rollout/{stream}")
    work = chunks(grounded, episodes, MAX_EPISODES)
    parts = list(
        workers_for(router, jobs, scheduler).map(lambda numbers: _played(grounded, key, numbers, router), work)
    )
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, copy=False)


def _played(grounded: Grounded, stream: int, numbers: Ints, router: Routing) -> dict[str, np.ndarray]:
    batch = Batch(grounded, grounded.start(stream, numbers))
    batch.finish(router)
    records = batch.records
    counts = {"reviews": records["reviews"], "cost_review": records["spent"], "turns": records["turn"]}
    return {"task": records["task"].copy(), **grounded.outcomes(grounded.results(records))} | {
        name: values.copy() for name, values in counts.items()
    }

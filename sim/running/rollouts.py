"""Running a policy to get its outcomes, without logging its decisions."""

import numpy as np
import pandas as pd

from ope.arrays import Ints
from ope.policy import Policy
from ope.workers import Workers
from sim.definition.ranges import check_value
from sim.grounding.grounded import ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch, routing, stream_key
from sim.running.chunks import map_chunks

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

    Example:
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

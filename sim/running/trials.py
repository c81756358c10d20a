"""Logged trials: in memory, or streamed to disk."""

from collections.abc import Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import ope
from ope.arrays import offsets_of
from ope.files.names import normalised
from ope.log.storage import write_parts
from ope.policy import Logged, Policy
from sim.definition.world import World
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import routing, stream_key
from sim.running.chunks import chunks, in_order, thread_count
from sim.running.columns import Chunk

# Proving that a million ids differ would take a tenth of a trial's time, so skip it for as long as pandas lets us.
_distinct_categories = getattr(pd.CategoricalDtype, "_from_fastpath", pd.CategoricalDtype)

MAX_IN_MEMORY, MAX_WRITTEN = 1_000_000, 100_000_000
_TYPES = {"episode": np.int32, "task": np.int32, "step": np.int64, "assigned": np.int64, "eligible": np.bool_}
_SETTINGS = ("task_seed", "eligible", "missing", "missing_on_failure", "missing_per_review", "drift", "drift_episodes")


def simulate(
    world: WorldLike,
    episodes: int,
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    threads: int | None = None,
) -> ope.Log:
    """Log a trial that treats each eligible point with chance `propensity`, or as `policy` says.

    Without either, the world's own coin decides, which is 1/2 unless it says otherwise. Episode i runs task i
    modulo the number of tasks. The log carries shadow verdicts. For more than a million episodes, use `write_trial`.
    """
    grounded = ground(load_world(world))
    router, stream = routing(grounded, policy or Logged(), propensity), stream_key(seed, "trial")
    threads = thread_count(threads, router)

    def play(numbers: Any) -> tuple[Chunk, dict[str, Any]]:
        chunk = Chunk.played(grounded, stream, numbers, router)
        return chunk, {
            name: np.bincount(c + 1, minlength=len(chunk.labels(name)) + 1) for name, c in chunk.coded.items()
        }

    parts, counts = zip(*in_order(play, chunks(grounded, episodes, MAX_IN_MEMORY), threads), strict=True)
    seen = {name: np.sum([each[name] for each in counts], axis=0)[1:] > 0 for name in counts[0]}
    config = _config(grounded, world, episodes, seed, policy, propensity)
    return _as_log(list(parts), seen, config, threads)


def _as_log(parts: list[Chunk], seen: dict[str, Any], config: dict[str, Any], threads: int) -> ope.Log:
    """What `read_log` would make of the rows, without checking what is right by construction."""
    grounded, starts = parts[0].grounded, offsets_of(np.array([part.n_rows for part in parts]))
    n_tasks = min(config["episodes"], len(grounded.tasks))
    labels = {name: parts[0].labels(name) for name in seen} | {"task": tuple(map(str, range(n_tasks)))}
    categories = {name: sorted(np.array(texts)[seen.get(name, slice(None))].tolist()) for name, texts in labels.items()}
    # The last entry is for NONE.
    recoded = {name: _places(texts, categories[name]) for name, texts in labels.items()}
    sample = parts[0].head()
    types = _TYPES | {name: codes.dtype for name, codes in recoded.items()}
    columns = {name: np.empty(starts[-1], types.get(name, float)) for name, _ in sample.columns(sample.propensity())}
    propensity = np.empty((starts[-1], grounded.world.n_arms))

    def fill(k: int) -> None:
        place = slice(starts[k], starts[k + 1])
        propensity[place] = parts[k].propensity()
        for name, values in parts[k].columns(propensity[place]):
            columns[name][place] = recoded[name].take(values) if name in recoded else values

    list(in_order(fill, range(len(parts)), threads))
    categories["episode"] = pa.array(np.arange(config["episodes"])).cast(pa.large_string())
    for name, texts in categories.items():
        dtype = _distinct_categories(pd.Index(pd.array(texts, dtype="str")), ordered=False)
        columns[name] = pd.Categorical.from_codes(columns[name], dtype=dtype, validate=False)
    return ope.Log(
        source=f"{grounded.world.id} trial",
        rows=pd.DataFrame(columns, copy=False),
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        propensity=propensity,
        features=tuple(sorted(grounded.features.logged[1:], key=normalised)),
        config=config,
    )


def _places(texts: tuple[str, ...], categories: list[str]) -> Any:
    place = {text: k for k, text in enumerate(categories)}
    return np.array([*(place.get(text, -1) for text in texts), -1], np.min_scalar_type(-len(categories) - 2))


def write_trial(
    world: WorldLike,
    episodes: int,
    path: str | PathLike[str],
    *,
    seed: int = 0,
    policy: Policy | None = None,
    propensity: float | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Stream the trial that `simulate` would give to a file or a trial folder, in constant memory.

    Returns one row that sums it up.
    """
    grounded = ground(load_world(world))
    router, stream = routing(grounded, policy or Logged(), propensity), stream_key(seed, "trial")
    work, threads = chunks(grounded, episodes, MAX_WRITTEN), thread_count(threads, router)
    totals = dict.fromkeys(("rows", "reviews", "outcome", "known"), 0.0)

    def play(numbers: Any) -> tuple[Chunk, pd.DataFrame]:
        chunk = Chunk.played(grounded, stream, numbers, router)
        columns = {
            name: pd.Categorical.from_codes(values, pd.Index(chunk.labels(name)), validate=False)
            if name in chunk.coded
            else values.astype(np.int8 if values.dtype == bool else values.dtype)
            for name, values in chunk.columns(chunk.propensity())
        }
        return chunk, pd.DataFrame(columns, copy=False)

    def frames() -> Iterator[pd.DataFrame]:
        for chunk, frame in in_order(play, work, threads):
            known = chunk.outcomes["outcome"][np.isfinite(chunk.outcomes["outcome"])]
            for name, amount in zip(
                totals, (len(frame), (frame["assigned"] > 0).sum(), known.sum(), len(known)), strict=True
            ):
                totals[name] += amount
            yield frame

    write_parts(frames(), Path(path), _config(grounded, world, episodes, seed, policy, propensity), overwrite)
    summary = {"path": str(path), "episodes": episodes, "rows": int(totals["rows"])}
    summary |= {"outcome": totals["outcome"] / totals["known"] if totals["known"] else np.nan}
    summary |= {"reviews": totals["reviews"] / episodes, "missing_outcomes": episodes - int(totals["known"])}
    return pd.DataFrame([summary])


def _config(
    grounded: Grounded, spec: WorldLike, episodes: int, seed: int, policy: Policy | None, propensity: float | None
) -> dict[str, Any]:
    world = grounded.world
    coin = dict(world.coin) if propensity is None and world.coin else 0.5 if propensity is None else propensity
    return {
        "world": world.id,
        "spec": None if isinstance(spec, World) else str(spec),
        "digest": grounded.digest,
        "tasks": world.n_tasks,
        **{name: getattr(world, name) for name in _SETTINGS},
        "agent": asdict(world.agent),
        "treatments": [asdict(treatment) for treatment in world.treatments],
        "seed": seed,
        "episodes": episodes,
        "policy": f"review with chance {coin}" if policy is None or isinstance(policy, Logged) else str(policy),
    }

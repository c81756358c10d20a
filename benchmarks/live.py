"""The time that a live decision takes: alone, beside a bare commit of the same durability, and among many at once."""

import asyncio
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import stepin

EPISODES, STEPS = 200, 10
CROWD, RUNS = 1000, 10


def _time_decisions(folder: Path) -> pd.DataFrame:
    """Return each kind of decision's mean time. The kinds are interleaved, so that disk noise affects all alike."""
    import policies
    import sim

    log = sim.simulate("retail", 2280)
    features = log.eligible_covariates.iloc[0].drop("step").to_dict()
    kinds = {
        "decide, control": {"propensity": 0},
        "decide, reviewed": {"propensity": 1},
        "decide, propensity 0.5": {},
        "decide, by a LightGBM router": {"router": policies.train(log, "lightgbm", cost=0.01, holdout=0)},
    }
    trials = {
        name: stepin.Trial(folder / f"{k}.db", lambda _: "approve", **kind)
        for k, (name, kind) in enumerate(kinds.items())
    }
    call = stepin.Call("refund", {"order": 17, "reason": "It arrived broken."})
    times = []
    with closing(sqlite3.connect(folder / "bare.db")) as bare:
        bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (text)")
        for _ in range(EPISODES):
            episodes = {name: trial.episode() for name, trial in trials.items()}
            for _ in range(STEPS):
                start = time.perf_counter()
                bare.execute("INSERT INTO rows VALUES (?)", (repr((call, features)),))
                bare.commit()
                times.append({"bare insert and commit": time.perf_counter() - start})
                for name, episode in episodes.items():
                    start = time.perf_counter()
                    episode.decide(call, features)
                    times[-1][name] = time.perf_counter() - start
    for trial in trials.values():
        trial.close()
    table = (1000 * pd.DataFrame(times)).agg(["mean"]).T.add_suffix(", ms").reset_index(names="")
    return table.assign(**{"times bare": table["mean, ms"] / table["mean, ms"].iloc[0]})


def decide() -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        return _time_decisions(Path(folder))


async def _run_crowd(path: Path, awaits_finish: bool) -> dict[str, float]:
    """Start all the episodes at once. The reviewer takes 10 ms, and its timeout is 1 s."""

    async def reviewer(request: stepin.Request) -> str:
        await asyncio.sleep(0.01)
        return "approve"

    async def play() -> None:
        async with trial.episode() as episode:
            for step in range(3):
                (await episode.adecide(stepin.Call("look", {"step": step}))).record("found")
            await episode.afinish(1) if awaits_finish else episode.finish(1)

    async with stepin.Trial(path, reviewer, timeout=1) as trial:
        ticks = [time.perf_counter()]
        everyone = asyncio.gather(*(play() for _ in range(CROWD)))
        while not everyone.done():
            await asyncio.sleep(0.001)
            ticks.append(time.perf_counter())
    with closing(sqlite3.connect(path)) as connection:
        reviews, timeouts, seconds = connection.execute(
            "SELECT count(*), total(json_extract(review, '$.status') = 'timeout'), "
            "avg(json_extract(review, '$.costs.seconds')) FROM decisions WHERE arm"
        ).fetchone()
    timing = {"stall": 1000 * np.diff(ticks).max(), "cost": 1000 * seconds, "wall": ticks[-1] - ticks[0]}
    return {"reviews": reviews, "timeouts": timeouts, **timing}


def _crowd_in_a_new_process(awaits_finish: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_run_crowd(Path(folder, "trial.db"), awaits_finish))


def crowd() -> pd.DataFrame:
    """Each run has its own process, because a pause for garbage collection grows with all that has been imported."""
    rows = []
    for name, awaits_finish in {"await afinish": True, "finish": False}.items():
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = pd.DataFrame(pool.map(_crowd_in_a_new_process, [awaits_finish] * RUNS))
        rows.append(
            {
                "ends with": name,
                "reviews": int(runs["reviews"].sum()),
                "timed out": int(runs["timeouts"].sum()),
                "longest stall, median run, ms": runs["stall"].median(),
                "worst run, ms": runs["stall"].max(),
                "mean cost_seconds, ms": runs["cost"].mean(),
                "seconds a run": runs["wall"].mean(),
            }
        )
    return pd.DataFrame(rows)

"""Branches: their precision against a split test of the same cost, what a learner gets, and their overhead."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ope
import policies
import sim
import stepin
from benchmarks.measuring import repeated
from benchmarks.regimes import EVEN_SHARES, POOL, RULES, SPLIT_TEST, errors, split_test_gains
from tests.stepin.world_agent import player, reviewer

ROOTS = 100
DESIGN = policies.design(RULES, explore=0)
_COST = 0.001  # of a review, for training the routers


def _fresh_steps(log: ope.Log) -> int:
    return len(log.rows) if log.branches is None else len(np.unique(log.branches.first_of_call))


def _played(seed: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        play, out = player(f"swe:task_seed={seed}", seed), Path(folder, "branches.db")
        result = stepin.branch(play, RULES, reviewer=reviewer, tasks=range(ROOTS), out=out, jobs=1, progress=False)
        return {"rows": result.table, "steps": _fresh_steps(ope.read_log(out))}


def _simulated(seed: int) -> dict[str, object]:
    log = sim.simulate(f"swe:task_seed={seed}", ROOTS, seed=seed, design=DESIGN, branches=True, jobs=1)
    return {"rows": ope.evaluate(log, RULES, jobs=1).table, "steps": _fresh_steps(log)}


def _split(seed: int, tasks: int) -> dict[str, object]:
    world = sim.load_world(f"swe:tasks={tasks},task_seed={seed}")
    log = sim.simulate(world, tasks * len(DESIGN.regimes), seed=seed, design=EVEN_SHARES, jobs=1)
    return {"rows": split_test_gains(log), "steps": _fresh_steps(log)}


def precision(played: int = 60, simulated: int = 400) -> pd.DataFrame:
    """The split test is given as many tasks as make its fresh steps at least those of the branches."""
    branches = {
        "`stepin.branch`, on a plain Python agent": repeated(_played, played),
        "`sim.simulate(branches=True)`": repeated(_simulated, simulated),
    }
    steps_per_task = repeated(_split, 20, ROOTS)["steps"].mean() / ROOTS
    tasks = int(np.ceil(max(each["steps"].mean() for each in branches.values()) / steps_per_task))
    trials = {SPLIT_TEST: repeated(_split, simulated, tasks), **branches}
    rows = pd.concat(pd.concat(each["rows"].tolist()).assign(design=name) for name, each in trials.items())
    rows["truth"] = rows["policy"].map(sim.truth(POOL, RULES, episodes=120_000).table.set_index("policy")["gain"])
    table = errors(rows, ["design"])
    table.insert(1, "as a ratio", table["RMSE"] / table["RMSE"].iloc[0])
    table.insert(0, "fresh steps", [round(each["steps"].mean()) for each in trials.values()])
    table.insert(0, "trials", [len(each) for each in trials.values()])
    return table.reset_index()


def _trained(seed: int, roots: int) -> dict[str, object]:
    world = sim.load_world(f"swe:task_seed={seed}")
    logs = {"branches": sim.simulate(world, roots, seed=seed, design=DESIGN, branches=True, jobs=1)}
    for name, design in {"regimes": policies.design(RULES), "a draw at each call": None}.items():
        pilot = sim.simulate(world, 300, seed=seed + 10**6, design=design, jobs=1)
        episodes = round(300 * _fresh_steps(logs["branches"]) / _fresh_steps(pilot))
        logs[name] = sim.simulate(world, episodes, seed=seed + 2 * 10**6, design=design, jobs=1)
    routers = {name: policies.train(log, cost=_COST) for name, log in logs.items()}
    truth = sim.truth(world, routers, episodes=4000, jobs=1).table.set_index("policy")
    truth["net gain"] = truth["gain"] - _COST * truth["reviews"]
    return {"rows": truth.assign(roots=roots, steps=[_fresh_steps(log) for log in logs.values()]).reset_index()}


def routers(trials: int = 20) -> pd.DataFrame:
    rows = pd.concat(frame for roots in (300, 1000) for frame in repeated(_trained, trials, roots)["rows"])
    groups = rows.rename(columns={"policy": "trained on"}).groupby(["roots", "trained on"], sort=False)
    table = groups[["steps", "gain", "reviews", "net gain"]].mean().assign(se=groups["net gain"].sem())
    return table.rename(columns={"steps": "fresh steps"}).reset_index().astype({"roots": object})


def _overhead(roots: int) -> dict[str, float]:
    """Time an agent that does nothing itself. It makes 40 calls, and its run forks at the last."""
    import psutil

    seconds: dict[bool, list[float]] = {True: [], False: []}
    memory, process = [], psutil.Process()
    reply = {"role": "assistant", "content": "I will look at the file. " * 20}

    def play(episode: stepin.Episode) -> None:
        made: list[bool] = []
        start = time.perf_counter()
        for step in range(40):
            episode.remember(lambda: made.append(True) or reply)
            episode.decide(stepin.Call("view", {"file": "cache.py", "line": step})).record("def load(): ...\n" * 30)
        episode.finish(episode.task % 2)
        seconds[bool(made)].append((time.perf_counter() - start) / 40)
        memory.append(process.memory_info().rss / 2**20)

    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be in memory
        last, out = {"last": policies.rule("step == 39")}, Path(folder, "branches.db")
        stepin.branch(play, last, reviewer=lambda _: "block", tasks=range(roots), out=out, jobs=1, progress=False)
    return {
        "roots": roots,
        "a replayed step, ms": 1000 * np.mean(seconds[False]),
        "a fresh step, ms": 1000 * np.mean(seconds[True]),
        "peak MiB while running": max(memory),
        "peak MiB with the analysis": _peak_mib(),
    }


def _peak_mib() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def overhead() -> pd.DataFrame:
    """Each size has a process of its own, so that its memory is its own."""
    lines = ([sys.executable, "-m", __name__, str(roots)] for roots in (100, 1000, 4000))
    return pd.DataFrame(json.loads(subprocess.check_output(line)) for line in lines).astype({"roots": object})


if __name__ == "__main__":
    print(json.dumps(_overhead(int(sys.argv[1]))))

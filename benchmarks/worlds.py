"""The speed of the worlds, compared with Gymnasium's Taxi, and their memory use."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pandas as pd

import sim

ENVS, EPISODES, ROUNDS = 4096, 400_000, 7
WORLDS = ("retail", "phone", "coding")
# Peak resident memory of this process alone; getrusage would carry over its parent's.
STREAM = """
import sys, sim
sim.write_trial("retail", int(sys.argv[1]), sys.argv[2])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def stepping(envs: gym.vector.VectorEnv, steps: int) -> Callable[[], int]:
    """Return a function that steps the environments and returns its number of steps, not counting resets."""
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(steps)]
    return lambda: sum(ENVS - int(np.count_nonzero(envs.step(action)[2])) for action in actions)


def trial(world: str, threads: int) -> Callable[[], int]:
    """Return a function that simulates a trial and returns its number of rows."""
    return lambda: len(sim.simulate(world, EPISODES, jobs=threads).rows)


def rates(runs: dict[str, Callable[[], int]]) -> pd.DataFrame:
    """Return the steps per second of each run, shape [rounds, runs].

    The runs alternate, so that a slow period on the machine affects them all equally.
    """
    rounds = []
    for _ in range(ROUNDS + 1):
        rounds.append({})
        for name, run in runs.items():
            start = time.perf_counter()
            rounds[-1][name] = run() / (time.perf_counter() - start)
    return pd.DataFrame(rounds[1:])  # the first round includes compiling the kernel and the worlds


def speed() -> pd.DataFrame:
    taxi = max(name for name in gym.registry if name.startswith("Taxi-"))
    runs = {"Taxi in a SyncVectorEnv": stepping(gym.make_vec(taxi, ENVS, vectorization_mode="sync"), 5)}
    for world in WORLDS:
        runs[f"{world}: make_vec"] = stepping(gym.make_vec(f"stepin/{world.title()}-v0", ENVS), 100)
        runs |= {f"{world}: simulate, jobs={threads}": trial(world, threads) for threads in (1, 2)}
    found = rates(runs)
    rows = [
        {
            "run": name,
            "thousand steps a second": rate.median() / 1000,
            "times Taxi": (rate / found.iloc[:, 0]).median(),
            "times one thread": (rate / found[name[:-1] + "1"]).median() if name.endswith("=2") else np.nan,
        }
        for name, rate in found.items()
    ]
    return pd.DataFrame(rows)


def repeated_trials(count: int = 1000) -> pd.DataFrame:
    start = time.perf_counter()
    for seed in range(count):
        sim.simulate("retail", 2280, seed=seed)
    return pd.DataFrame([{"retail trials of 2,280 episodes": count, "seconds": time.perf_counter() - start}])


def memory() -> pd.DataFrame:
    rows = []
    for episodes in (100_000, 1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            start, command = time.perf_counter(), [sys.executable, "-c", STREAM, str(episodes), f"{folder}/log.parquet"]
            peak = int(subprocess.run(command, check=True, capture_output=True).stdout) / 1024
            rows.append({"episodes": f"{episodes:,}", "peak MiB": peak, "seconds": time.perf_counter() - start})
    return pd.DataFrame(rows)

"""Repeats, clocks and memory."""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed

import ope


def repeated(trial: Callable, count: int, *arguments: object) -> pd.DataFrame:
    def quietly(seed: int) -> object:
        with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
            return trial(seed, *arguments)

    return pd.DataFrame(Parallel(n_jobs=-1)(delayed(quietly)(seed) for seed in range(1000, 1000 + count)))


def median_seconds(runs: dict[object, Callable[[], object]], rounds: int = 3) -> pd.Series:
    """The runs take turns, so that a slow spell of the machine touches them all."""
    times = [{name: _seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return pd.DataFrame(times).median()


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def command(*arguments: object, cap_mib: float = float("inf"), **environment: str) -> dict[str, float]:
    """Run stepin. Memory is the sum over it and its workers, read 20 times a second; past the cap it is killed."""
    import psutil

    start, peak = time.perf_counter(), 0.0
    line = [sys.executable, "-m", "stepin", *map(str, arguments)]
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, env=os.environ | environment, cwd=Path(__file__).parents[1])
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(True))) / 2**20)
        if peak > cap_mib:
            process.kill()
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{line} ended with status {process.returncode}, at {peak:.0f} MiB.")
    return {"seconds": time.perf_counter() - start, "peak MiB": peak}

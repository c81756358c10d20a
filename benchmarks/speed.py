"""Wall time of the default study, with a cold and a warm numba cache: python -m benchmarks.speed"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import pandas as pd

from benchmarks.tables import markdown

REPEATS = 5


def seconds(cache: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        command = [sys.executable, "-m", "stepin", "study", "--out", out]
        subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    times: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            for state in times:
                times[state].append(seconds(cache))
    rows = [
        {"numba cache": state, "median, s": statistics.median(t), "slowest, s": max(t)} for state, t in times.items()
    ]
    print(markdown(pd.DataFrame(rows), digits=1))

"""What every tool's script shares. A script takes a task and a file of arrays, and prints one line of JSON.

A log has equal episodes of `steps` rows: `x`, `arm`, `pscore` and `reward`, with the policy's `target` and perhaps `q`.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def serve(*tasks):
    task = {each.__name__: each for each in tasks}[sys.argv[1]]
    print(json.dumps(task(dict(np.load(sys.argv[2]))), default=float))


def seconds(run, repeats):
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def learner(threads):
    from lightgbm import LGBMRegressor

    return LGBMRegressor(n_estimators=30, num_leaves=8, learning_rate=0.15, n_jobs=threads, verbose=-1)


def cost(run):
    """The better of giving the learner one thread and giving it all."""
    best = min(seconds(lambda threads=threads: run(learner(threads)), 2) for threads in (1, -1))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {"seconds": best, "peak MiB": int(peak.split()[1]) / 1024}


def trials(logs):
    """The logs of a stack, one by one."""
    return [{name: values[k] for name, values in logs.items()} for k in range(len(logs["arm"]))]

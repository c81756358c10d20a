"""Eight writers of one trial, killed at random: python killed_writers.py DB KILLS. Prints what was acknowledged."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

from stepin import Call, Trial


def write(worker):
    """Takes up its last episode again, as an agent would from a checkpoint."""
    mark = Path(f"{sys.argv[1]}.{worker}")
    with Trial(sys.argv[1], lambda request: "approve", seed=1) as trial:
        for number in itertools.count(mark.stat().st_size if mark.exists() else 0):
            with trial.episode(id=f"{worker}-{number}") as episode:
                for n in range(3):
                    decision = episode.decide(Call("look", {"n": n}), {"n": n}, key=n)
                    os.write(1, f"decided {episode.id} {n} {decision.arm}\n".encode())
                episode.finish(number % 2)
                os.write(1, f"finished {episode.id} {number % 2}\n".encode())
            with mark.open("ab") as file:
                file.write(b".")


def started(worker):
    if pid := os.fork():
        return pid
    try:
        write(worker)
    finally:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    rng, pids, lived = random.Random(0), [started(worker) for worker in range(8)], []
    for _ in range(int(sys.argv[2])):
        time.sleep(rng.random() * 0.04)
        lived.append(kill(pids[worker := rng.randrange(8)]))
        pids[worker] = started(worker)
    sys.exit(not all([*lived, *[kill(pid) for pid in pids]]))

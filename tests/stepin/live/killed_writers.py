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
    """Write episodes for ever, starting with the last unfinished one, as an agent would from a checkpoint."""
    checkpoint = Path(f"{sys.argv[1]}.{worker}")
    with Trial(sys.argv[1], lambda request: "approve", seed=1) as trial:
        for number in itertools.count(checkpoint.stat().st_size if checkpoint.exists() else 0):
            with trial.episode(id=f"{worker}-{number}") as episode:
                for n in range(3):
                    decision = episode.decide(Call("look", {"n": n}), {"n": n}, key=n)
                    os.write(1, f"decided {episode.id} {n} {decision.arm}\n".encode())
                episode.finish(number % 2)
                os.write(1, f"finished {episode.id} {number % 2}\n".encode())
            with checkpoint.open("ab") as file:
                file.write(b".")


def start(worker):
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
    rng, pids, were_alive = random.Random(0), [start(worker) for worker in range(8)], []
    for _ in range(int(sys.argv[2])):
        time.sleep(rng.random() * 0.04)
        were_alive.append(kill(pids[worker := rng.randrange(8)]))
        pids[worker] = start(worker)
    sys.exit(not all([*were_alive, *[kill(pid) for pid in pids]]))

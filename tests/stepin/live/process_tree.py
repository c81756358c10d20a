"""Processes that share one trial, and do as a seeded script says: python process_tree.py DB SEED STEPS.

The script mixes decide, finish, close, reopen, fork and kill. Any process may fork, and its children outlive it. Some
decide in a background thread meanwhile. Each prints what the trial acknowledged to it.
"""

import asyncio
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from stepin import Call, Trial

DB, MAX_PROCESSES = sys.argv[1], 5


def open_trial():
    return Trial(DB, lambda request: "approve", shadow=True)


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


class Worker:
    """Runs the commands that arrive in its pipe, and answers each in the pipe that all workers share."""

    def __init__(self, answers):
        self.trial, self.answers, self.serial = open_trial(), answers, itertools.count()

    def serve(self, name):
        self.name, self.episode = name, None
        self.answer()
        with Path(f"{DB}.{name}").open() as commands:
            for line in commands:
                command, *arguments = line.split()
                getattr(self, command)(*arguments)
                if command != "fork":  # The child answers that.
                    self.answer()
        os._exit(0)

    def answer(self):
        os.write(self.answers, f"{os.getpid()}\n".encode())

    def new_episode(self):
        return self.trial.episode(id=f"{self.name}-{next(self.serial)}")

    def decide(self):
        self.episode = self.episode or self.new_episode()
        decision = self.episode.decide(Call("look"))
        say("decided", self.episode.id, decision.step, decision.arm)

    def finish(self):
        episode, self.episode = self.episode or self.new_episode(), None
        if episode.finish(1):
            say("finished", episode.id)

    def gather(self):
        async def play():
            async with self.new_episode() as episode:
                decision = await episode.adecide(Call("look"))
                say("decided", episode.id, decision.step, decision.arm)
                if await episode.afinish(1):
                    say("finished", episode.id)

        async def play_all():
            await asyncio.gather(*(play() for _ in range(5)))

        asyncio.run(play_all())

    def background(self):
        threading.Thread(target=lambda: [self.gather() for _ in range(3)], daemon=True).start()

    def close(self):
        self.trial.close()

    def reopen(self):
        self.trial = open_trial()
        self.episode = self.episode and self.trial.episode(id=self.episode.id)

    def fork(self, name):
        if os.fork() == 0:
            try:
                self.serve(name)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)


def main(seed, steps):
    rng, names, workers = random.Random(seed), map(str, itertools.count()), {}
    reading, writing = os.pipe()
    answers = os.fdopen(reading)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.alarm(120)  # A worker that has failed or hung never answers.

    def start(parent):
        os.mkfifo(f"{DB}.{(name := next(names))}")
        if parent:
            os.write(workers[parent], f"fork {name}\n".encode())
        elif os.fork() == 0:
            Worker(writing).serve(name)
        workers[int(answers.readline())] = os.open(f"{DB}.{name}", os.O_WRONLY)

    try:
        for _ in range(steps):
            if not workers:
                start(None)
            pid = rng.choice(list(workers))
            action = rng.choice(
                ["decide"] * 3 + ["finish"] * 3 + ["gather", "background", "close", "reopen", "fork", "fork", "kill"]
            )
            if action == "kill":
                time.sleep(rng.random() * 0.003)
                os.kill(pid, signal.SIGKILL)
                os.close(workers.pop(pid))
            elif action != "fork":
                os.write(workers[pid], f"{action}\n".encode())
                answers.readline()
            elif len(workers) < MAX_PROCESSES:
                start(pid)
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("A worker did not answer."))
    main(int(sys.argv[2]), int(sys.argv[3]))

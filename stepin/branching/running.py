"""Running roots side by side, and each root's paths in turn."""

import asyncio
import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ope.errors import LogError, shown
from ope.log.live.paths import Path, Root
from stepin.branching.deciding import Settings
from stepin.branching.divergence import Diverged
from stepin.branching.episode import PathEpisode
from stepin.branching.tape import Tape, started_roots
from stepin.branching.tasks import copied, label_of
from stepin.live.database import Database
from stepin.live.episode import RUNNING_PATH, Episode
from stepin.live.reviewing import Outages, logger
from stepin.live.threads import in_thread, running_loop

Play = Callable[[Episode], Any]

_HOPELESS = 20  # If this many roots fail before any succeeds, the run stops, and does not pay for the rest.


@dataclass
class Progress:
    """The totals of a file, including those of earlier runs on it.

    Attributes:
        roots: How many have ended.
        steps: The decisions that were made afresh.
        direct_steps: The decisions in all the policies' episodes, which is what running each by itself would have made.
        spent: The costs of reviews and remembered values, by name.
        errors: The (root, task, kind, message) of each root that diverged, or in which the agent crashed.
    """

    roots: int = 0
    steps: int = 0
    direct_steps: int = 0
    spent: Counter[str] = field(default_factory=Counter)
    errors: list[tuple[int, str, str, str]] = field(default_factory=list)


@dataclass
class Runner:
    """One call of `branch`. `show` is called whenever the progress changes."""

    play: Play
    tasks: Sequence[Any]
    settings: Settings
    database: Database
    max_paths: int | None
    max_spend: Mapping[str, float]
    show: Callable[[Progress], None]
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self._outages = Outages(self.settings.design.panel.fallback)
        self._running: set[PathEpisode] = set()
        self._spending = threading.Lock()
        self._failed = 0  # roots that this call has played, and that gave no outcome
        self._has_stopped = self.has_outcomes = False

    def run(self, jobs: int) -> None:
        async def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                await self._run_root(number)

        async def run_all() -> None:
            # All that has been spent must be known before any new root is started.
            for numbers in (iter(started), self._new_roots(started)):
                await asyncio.gather(*(work(numbers) for _ in range(jobs)))

        started = started_roots(self.database)
        for number, label in started.items():
            if number >= len(self.tasks) or self._label(number) != label:
                raise LogError(
                    f"{self.database.path}: has the task {shown(label)} at position {number}, and `tasks` does not. To "
                    "resume, give the same tasks in the same order. You may add tasks or repeats, but not both."
                )
        try:  # A notebook has a loop running already.
            in_thread(asyncio.run, run_all()).result() if running_loop() else asyncio.run(run_all())
        finally:
            self._has_stopped = True
            for episode in list(self._running):  # A thread cannot be killed, but its next call to the episode raises.
                episode.failure = asyncio.CancelledError()

    def _new_roots(self, started: Mapping[int, str]) -> Iterator[int]:
        """Yield the roots to start. Under a limit on spending they are shuffled, to make those run a fair sample."""
        numbers = np.arange(len(self.tasks))
        if self.max_spend:
            numbers = np.random.default_rng(self.settings.design.seed).permutation(numbers)
        for number in map(int, numbers):
            spent = self.progress.spent | Counter(steps=self.progress.steps)
            if self._has_stopped or any(spent[name] >= limit for name, limit in self.max_spend.items()):
                return
            if number not in started:
                yield number

    async def _run_root(self, number: int) -> None:
        label = self._label(number)
        tape = Tape.open(self.database, number, label, self._policies(number), self._spend)
        self._spend(tape.root.spent)
        was_played = False
        for path in tape.root.paths:  # The list grows as they fork.
            if tape.root.error is None and self._is_due(path):
                await self._run_path(tape, path, label)
                was_played = True
        self._count(tape.root, label, was_played)

    def _is_due(self, path: Path) -> bool:
        """A crash that has no declared outcome may have been an outage, so the next run goes on from there."""
        return path.end is None or (bool(path.end.get("error")) and not path.end["outcomes"])

    async def _run_path(self, tape: Tape, path: Path, label: str) -> None:
        design = self.settings.design
        episode = PathEpisode(self.settings, tape, path, copied(self.tasks[tape.root.number]), label, self._outages)

        def play() -> Any:
            RUNNING_PATH.set(episode)
            return self.play(episode.begin())

        async def play_async(playing: Any = None) -> None:
            RUNNING_PATH.set(episode.begin())
            await (play() if playing is None else playing)

        error = None
        self._running.add(episode)
        try:
            if inspect.iscoroutinefunction(self.play):
                await play_async()
            elif inspect.isawaitable(playing := await asyncio.wrap_future(in_thread(play))):
                await play_async(playing)
        except (Exception, asyncio.CancelledError) as cause:
            if (task := asyncio.current_task()) and task.cancelling():  # Otherwise the agent has let one escape.
                raise
            error = cause
        self._running.discard(episode)

        if error is None:
            episode.check_end()
        if isinstance(episode.failure, Diverged):
            tape.add(path.number, "diverged", {"error": design.redactor.clean(str(episode.failure))}, save=True)
        elif episode.failure:
            raise episode.failure
        else:
            if error and not self.progress.errors:
                logger.warning("The agent raised an error in root %d.", tape.root.number, exc_info=error)
            # The first run got past this point, so an error in a replay says nothing of the path's policies.
            outcomes = episode.outcomes or (design.crash_outcome if error and not episode.is_replaying else {})
            text = error and design.redactor.clean(repr(error)) + (", in a replay" if episode.is_replaying else "")
            tape.add(path.number, "end", {"outcomes": outcomes, "error": text}, save=True)
        episode.failure = episode.failure or LogError("This path has ended, so its episode can no longer be used.")

    def _count(self, root: Root, label: str, was_played: bool) -> None:
        progress, ends = self.progress, [path.end or {} for path in root.paths]
        progress.roots += 1
        progress.steps += root.steps
        progress.direct_steps += sum(len(path.calls) * len(path.policies) for path in root.paths)
        crash = next((end["error"] for end in ends if end.get("error")), None)
        if root.error or crash:
            progress.errors.append(
                (root.number, label, "diverged" if root.error else "crashed", root.error or crash or "")
            )
        self.show(progress)
        has_outcomes = root.error is None and any(end.get("outcomes") for end in ends)
        self.has_outcomes |= has_outcomes
        self._failed += was_played and not has_outcomes
        if self._failed >= _HOPELESS and not self.has_outcomes:
            raise LogError(f"The first {self._failed} roots all failed, so the rest were not run. {self.first_error}")

    @property
    def first_error(self) -> str:
        if not self.progress.errors:
            return "The agent gave no outcome. End each run with episode.finish(outcome=...)."
        number, label, kind, message = self.progress.errors[0]
        return f"Root {number} (task {shown(label)}) {kind}: {message}"

    def _spend(self, costs: Mapping[str, float]) -> None:
        with self._spending:
            self.progress.spent.update(costs)
        self.show(self.progress)

    def _policies(self, number: int) -> list[int]:
        """Return the policies that a root runs. Under a cap, they are the baseline and a random few others."""
        regimes = self.settings.design.regimes
        assert regimes is not None
        if self.max_paths is None or self.max_paths >= len(regimes.names):
            return list(range(len(regimes.names)))
        placebo = [] if self.settings.placebo is None else [self.settings.placebo]  # It forks only beside another.
        always_run = 1 + len(placebo)
        others, size = len(regimes.names) - always_run, self.max_paths - always_run
        # Consecutive roots go round a random order of the policies, so that each is run about equally often.
        cycle, place = divmod(number, math.ceil(others / size))
        order = np.random.default_rng([self.settings.design.seed, cycle]).permutation(others) + 1
        return [0, *sorted(order.take(range(place * size, (place + 1) * size), mode="wrap").tolist()), *placebo]

    def _label(self, number: int) -> str:
        return self.settings.design.redactor.clean(label_of(self.tasks[number]))

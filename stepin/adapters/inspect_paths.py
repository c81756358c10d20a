"""Playing the paths of `stepin.branch` as Inspect samples, each with a fresh sandbox, store and metadata."""

import asyncio
import contextvars
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from inspect_ai import Task, eval_async
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog
from inspect_ai.util._display import init_display_type

from ope.errors import InputError, LogError
from stepin.adapters.inspect_calls import Attempt
from stepin.adapters.inspect_replies import intercept_replies
from stepin.adapters.inspect_samples import NAME, finish, follow, with_episodes
from stepin.live.episode import Episode

_OWN_OPTIONS = {
    "epochs": "Give repeats=... instead.",
    "limit": "Slice the task's dataset instead.",
    "sample_id": "Filter the task's dataset instead.",
    "sample_shuffle": "The samples must keep their order, so that the file can be resumed.",
    "retry_on_error": "Call branch again, and each sample that crashed goes on from where it did.",
    "fail_on_error": "A sample that crashes is counted, and the others go on.",
    "score_on_error": "Declare a crash_outcome instead.",
    "max_tasks": "Give jobs=... instead.",
    "display": "Give progress=... instead.",
    "score": "The score is the outcome.",
}


class EvalFailed(BaseException):
    """Inspect could not run the task at all. It is no `Exception`, so that it is not taken for a crash of the agent."""


def samples_of(task: Task) -> list[Sample]:
    """Return the task's samples with their ids, in an order that is the same when the file is resumed."""
    if getattr(task, "sample_source", None) is not None:
        raise InputError("This task makes its samples as it runs, so they cannot be run again. Give it a dataset.")
    samples = [each.model_copy(update={"id": k}) if each.id is None else each for k, each in enumerate(task.dataset, 1)]
    if task.dataset.shuffled:
        samples.sort(key=lambda each: (len(str(each.id)), str(each.id)))
    return samples


class Player:
    """Gathers the paths that are waiting into one eval, because Inspect runs only one at a time in a process."""

    def __init__(self, task: Task, scorer: str | None, eval_options: Mapping[str, Any]) -> None:
        if NAME in (task.metadata or {}):
            raise InputError("This task is attached to a trial. Give branch the task itself.")
        for name in sorted(_OWN_OPTIONS.keys() & eval_options.keys()):
            raise InputError(f"eval_options cannot have {name}. {_OWN_OPTIONS[name]}")
        self._task, self._scorer, self._options = task, scorer, eval_options
        self._copy({}, [])  # This checks the scorer before a file is made.
        intercept_replies()
        self._waiting: list[tuple[Sample, Attempt]] = []
        self._next: asyncio.Task[list[EvalLog]] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._context = contextvars.copy_context()  # That of any one path would name its episode to all the others.

    async def play(self, episode: Episode) -> None:
        self._waiting.append((episode.task, attempt := Attempt(lambda: episode, self._scorer)))
        self._next = self._next or asyncio.create_task(self._evaluate(), context=self._context.copy())
        try:
            logs = await asyncio.shield(self._next)
        except Exception as cause:
            raise EvalFailed from cause
        if attempt.ended is None:
            raise RuntimeError(_why_not_started(episode.task, logs))
        await finish(attempt, attempt.ended)
        if attempt.ended.error:
            raise RuntimeError(attempt.ended.error.message)

    async def _evaluate(self) -> list[EvalLog]:
        async with self._one_at_a_time:
            waiting, self._waiting, self._next = self._waiting, [], None
            # Ids in a dataset must differ, and a solver may read them. So repeats of a sample go in copies of the task.
            groups: defaultdict[int, list[tuple[Sample, Attempt]]] = defaultdict(list)
            seen: Counter[object] = Counter()
            for sample, attempt in waiting:
                groups[seen[sample.id]].append((sample, attempt))
                seen[sample.id] += 1
            tasks = [
                self._copy({sample.id: attempt for sample, attempt in group}, [sample for sample, _ in group])
                for group in groups.values()
            ]
            init_display_type("none")
            logs = await eval_async(tasks, max_tasks=len(tasks), fail_on_error=False, **self._options)
        if len(logs) > len(tasks):
            raise InputError("eval_options has several models. Branch one at a time, each to a file of its own.")
        for log in logs:
            if log.status != "success":
                raise LogError(f"Inspect's eval ended as {log.status}: {log.error.message if log.error else ''}")
        return logs

    def _copy(self, attempts: Mapping[object, Attempt], samples: list[Sample]) -> Task:
        task = with_episodes(self._task, self._scorer, lambda state: follow(state.uuid, attempts[state.sample_id]))
        task.dataset = MemoryDataset(samples, self._task.dataset.name, self._task.dataset.location)
        task.epochs = task.epochs_reducer = task.early_stopping = task.score_on_error = None
        return task


def _why_not_started(sample: Sample, logs: list[EvalLog]) -> str:
    errors = (each.error.message for log in logs for each in log.samples or () if each.id == sample.id and each.error)
    return next(errors, "Inspect did not run the sample.")

"""The items of `tasks`: checking them, naming them in the log, and handing them to the agent."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from ope.errors import InputError, shown
from stepin.live.outcomes import as_text
from stepin.live.plain import beginning

_MAX_LABEL = 10_000  # characters
_ONLY_A_TYPE = re.compile(r"<[\w.<>]+ object>")  # what `beginning` makes of an object that has no text


def checked_tasks(tasks: Iterable[Any], repeats: int) -> Sequence[Any]:
    """Return the task of each root. A DataFrame gives a dict for each row."""
    if isinstance(tasks, pd.DataFrame):
        tasks = tasks.to_dict("records")
    if isinstance(tasks, (str, bytes, Mapping)) or not isinstance(tasks, Iterable):
        raise InputError(f"tasks is {shown(tasks)}. Give a list with one item for each root, such as range(100).")
    if not (tasks := tasks if isinstance(tasks, Sequence) else list(tasks)):
        raise InputError("tasks is empty. Give one item for each root.")
    if not (isinstance(repeats, int) and repeats >= 1):
        raise InputError(f"repeats is {shown(repeats)}, but must be 1 or more.")
    if _ONLY_A_TYPE.search(label := label_of(tasks[0])) and len(tasks) > 1 and label == label_of(tasks[-1]):
        raise InputError(f"The tasks all read {shown(label)}, so they cannot be told apart. Give each an `id`.")
    return tasks if repeats == 1 else list(tasks) * repeats


def label_of(task: Any) -> str:
    """Return a task's `id` if it has one, and otherwise its text, or that of its attributes."""
    name = task.get("id", task) if isinstance(task, Mapping) else getattr(task, "id", task)
    plain, _ = beginning(name, _MAX_LABEL)
    if isinstance(plain, str) and _ONLY_A_TYPE.fullmatch(plain) and getattr(name, "__dict__", None):
        plain, _ = beginning(vars(name), _MAX_LABEL)
    return (
        as_text(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, sort_keys=True)) or "(empty)"
    )


def copied(task: Any) -> Any:
    """Return the task with lists, dicts and sets of its own, so that one path cannot change another's.

    Other objects are shared, because they may hold connections.
    """
    if type(task) is dict:
        return {name: copied(value) for name, value in task.items()}
    return type(task)(map(copied, task)) if type(task) in (list, tuple, set) else task

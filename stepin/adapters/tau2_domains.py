"""Importing tau2, and finding its domains and tasks."""

import importlib
import os
import warnings
from typing import Any

from ope.errors import InputError, choices, shown

_INSTALL = (
    "Install Sierra's release, on Python 3.12 or 3.13: git clone --branch v1.0.1 "
    "https://github.com/sierra-research/tau2-bench && pip install -e tau2-bench. The tau2 on PyPI is another project."
)


def import_tau2() -> Any:
    """Import tau2 quietly and offline, and return its registry. Call this before anything else imports it."""
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or litellm downloads a price list as it loads
    try:
        importlib.import_module("loguru").logger.disable("tau2")  # It would print every message of every episode.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return importlib.import_module("tau2.registry").registry
    except ModuleNotFoundError as cause:
        if (cause.name or "").partition(".")[0] in ("tau2", "loguru"):
            raise ModuleNotFoundError(f"This needs tau2-bench. {_INSTALL}", name="tau2") from None
        raise ModuleNotFoundError(f"tau2-bench needs {cause.name}. Install that.", name=cause.name) from None


def load_tasks(domain: str, split: str | None) -> dict[str, Any]:
    """Return the tasks of one split by id, or with None, all of the domain's."""
    registry = import_tau2()
    known = [name for name in registry.get_domains() if name in registry.get_task_sets()]
    if domain not in known:
        raise InputError(f"tau2 has no domain {shown(domain)}. {choices(str(domain), known)}")
    try:
        splits = load_splits() if (load_splits := registry.get_task_splits_loader(domain)) else {"base": ()}
        if split is not None and split not in splits:
            raise InputError(f"The domain {domain} has no split {shown(split)}. {choices(str(split), list(splits))}")
        return {task.id: task for task in registry.get_tasks_loader(domain)(split if load_splits else None)}
    except FileNotFoundError as cause:
        raise InputError(
            f"tau2 cannot find {cause.filename}. Set TAU2_DATA_DIR to the data folder of its repository."
        ) from None


def find_task(tasks: dict[str, Any], task: Any, domain: str) -> Any:
    """Return the task that has this id. One of tau2's `Task` objects, which may be the user's own, is kept."""
    if hasattr(task, "user_scenario"):
        return task
    if str(task) not in tasks:
        raise InputError(f"The domain {domain} has no task {shown(task)}. {choices(str(task), list(tasks))}")
    return tasks[str(task)]

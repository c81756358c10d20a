"""The adapter for Inspect AI tasks."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from ope.errors import needing
from ope.policy import Policy
from stepin.branching.branch import branch as branch_agent
from stepin.branching.result import Branching
from stepin.live.trial import Trial

with needing("inspect"):
    from inspect_ai import Task

from stepin.adapters.inspect_paths import EvalFailed, Player, samples_of
from stepin.adapters.inspect_samples import begin_in_trial, mark_for_retries, with_episodes

__all__ = ["attach", "branch"]


def attach(trial: Trial, task: Task, scorer: str | None = None) -> Task:
    """Return a copy of an Inspect task whose tool calls go through the trial.

    Each attempt at a sample is an episode. The sample's id is the episode's task, and its score is the outcome. Any
    approvers of the eval, the task or an agent run first, in every arm, and run again on replaced arguments. The trial
    cannot see tools that the model's provider runs, or calls that do not parse.

    Args:
        trial: The trial.
        task: The task, which is not changed. It needs a scorer.
        scorer: The name of the scorer that gives the outcome. It is needed only if the task has several.

    Returns:
        The task to evaluate in its place.

    Examples:
        >>> with stepin.Trial("trial.db", reviewer) as trial:  # doctest: +SKIP
        ...     inspect_ai.eval(attach(trial, task), model=model)
    """
    attached = with_episodes(task, scorer, lambda state: begin_in_trial(trial, scorer, state.uuid, state.sample_id))
    mark_for_retries(attached, trial, scorer)
    return attached


def branch(
    task: Task,
    policies: Mapping[str, Policy],
    *,
    out: str | os.PathLike[str],
    scorer: str | None = None,
    eval_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Branching:
    """Compare policies on an Inspect task with `stepin.branch`. Each sample is a root, and its score is the outcome.

    **Tools run again each time that a sample is replayed, so use this only in a sandbox.** The replies of every model
    that the sample calls are remembered, except a reviewer's and a scorer's.

    Args:
        task: The task, which is not changed. It needs a scorer.
        policies: The rules, routers or stochastic policies to compare, by name.
        out: The file. Calling this again with the same one resumes.
        scorer: The name of the scorer that gives the outcome. It is needed only if the task has several.
        eval_options: Arguments for Inspect's `eval_async`, such as `model`, `model_roles` and `token_limit`. Inspect's
            own logs are kept only if it has a `log_dir`.
        **options: Arguments for `stepin.branch`, such as `reviewer`. `repeats` defaults to the task's epochs.

    Returns:
        The result of `stepin.branch`.

    Examples:
        >>> always = {"always": policies.rule("always")}  # doctest: +SKIP
        >>> branch(task, always, reviewer=reviewer, out="paths.db", eval_options={"model": model})  # doctest: +SKIP
    """
    options = {"repeats": task.epochs or 1, **options}
    with tempfile.TemporaryDirectory() as logs:
        player = Player(task, scorer, {"log_dir": logs, **(eval_options or {})})
        try:
            return branch_agent(player.play, policies, tasks=samples_of(task), out=out, **options)
        except EvalFailed as failure:
            raise (failure.__cause__ or failure) from None

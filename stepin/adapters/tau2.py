"""Trials and branches on tau2-bench, with its own orchestrator, prompts, domains and grader. See docs/tau2.md.

This module imports without tau2, which is loaded when one of its functions is called.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ope
import policies
from ope.diagnostics import Diagnostic
from ope.errors import InputError, LogError, PolicyError, choices, gathered_warnings, shown
from ope.files.text import read_text
from ope.files.writing import staged
from ope.policy import Policy, check_named
from ope.prices import check_cost
from stepin.adapters.tau2_domains import find_task, load_tasks
from stepin.adapters.tau2_trial import play_trial
from stepin.branching.branch import MAX_JOBS, branch
from stepin.branching.result import Branching
from stepin.live.calls import Reviewer
from stepin.live.episode import Episode
from stepin.live.reviewing import logger
from stepin.live.settings import one_of
from stepin.live.trial import Trial
from stepin.llm import ChatModel, ModelReviewer

__all__ = ["player", "run", "tasks"]

Maker = Callable[[Any, Any, Episode], Any]  # from tau2's environment, its task and the episode, to an agent or a user
File = str | os.PathLike[str]
Prices = tuple[float, float]

_TRIALS_FEATURES = ("tool", "call", "step", "errors", "repeats", "reviews")  # which every trial adds to an agent's own


def tasks(domain: str, split: str = "base") -> list[str]:
    """List a domain's tasks, for `stepin.branch` or `Trial.episode`.

    Args:
        domain: "retail", "airline", "telecom", or another that is in tau2's registry.
        split: One of the domain's splits, such as "train" or "test". The leaderboard uses "base".

    Returns:
        The tasks' ids.
    """
    return list(load_tasks(domain, split))


def player(
    domain: str,
    agent: ChatModel | Maker,
    user: ChatModel | Maker,
    *,
    judge: ChatModel | None = None,
    max_steps: int = 200,
    max_errors: int = 10,
) -> Callable[[Episode], None]:
    """Make a function that plays and grades `episode.task`, under `stepin.branch` or in a live trial.

    Each of the agent's calls is one decision. The outcome is tau2's reward.

    Args:
        domain: "retail", "airline", "telecom", or another that is in tau2's registry.
        agent: A model, which gets tau2's prompt; or a function of `(environment, task, episode)` that returns a new
            tau2 agent.
        user: The same, for the simulated user.
        judge: The model that grades assertions in natural language. By default it is `user`, if that is a model. With
            no judge, those assertions are left out of the reward.
        max_steps: The most messages in a conversation. A withheld call counts as one that ran does.
        max_errors: The most calls that may fail. A withheld call does not count.

    Returns:
        `play(episode)`. The episode's task is an id from `tasks`, or a tau2 `Task`.
    """
    _check_counts(max_steps=max_steps, max_errors=max_errors)
    for name, role in {"agent": agent, "user": user}.items():
        if not (isinstance(role, ChatModel) or callable(role)):
            raise InputError(
                f"{name} is {shown(role)}. Give a ChatModel, or a function of (environment, task, episode) that makes "
                f"a new {name} for each episode."
            )
    known = load_tasks(domain, None)
    from stepin.adapters.tau2_grading import needs_judge
    from stepin.adapters.tau2_playing import Player

    judge = judge or (user if isinstance(user, ChatModel) else None)
    if judge is None and (count := sum(map(needs_judge, known.values()))):
        logger.warning("There is no judge, so %d tasks of %s are graded without their assertions.", count, domain)
    return Player(domain, known, agent, user, judge, max_steps, max_errors)


def run(
    domain: str,
    *,
    out: File,
    endpoint: str | None = None,
    model: str | None = None,
    key_file: File | None = None,
    prices: Prices | None = None,
    user_endpoint: str | None = None,
    user_model: str | None = None,
    user_key_file: File | None = None,
    user_prices: Prices | None = None,
    reviewer_endpoint: str | None = None,
    reviewer_model: str | None = None,
    reviewer_key_file: File | None = None,
    reviewer_prices: Prices | None = None,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    timeout: float = 600.0,
    agent: ChatModel | Maker | None = None,
    user: ChatModel | Maker | None = None,
    reviewer: Reviewer | Sequence[Reviewer] | None = None,
    policy: Mapping[str, Policy] | None = None,
    method: str = "branches",
    split: str = "base",
    task: Sequence[str] | None = None,
    limit: int | None = None,
    repeats: int = 1,
    max_steps: int = 200,
    max_errors: int = 10,
    placebo: bool = False,
    max_spend: Mapping[str, float] | None = None,
    propensity: float | None = None,
    cost: float = 0.0,
    config: str | None = None,
    jobs: int = 4,
    seed: int | None = None,
    progress: bool | None = None,
) -> Branching | ope.Evaluation:
    """Compare review policies on a tau2 domain, and write a log and a report. Calling it again resumes.

    Args:
        domain: "retail", "airline", "telecom", or another that is in tau2's registry.
        out: The folder for report.html, and for branches.db or trial.db.
        endpoint: The agent's OpenAI-compatible URL.
        model: The agent's model.
        key_file: A file with the API key for `endpoint`. A key goes only to the endpoint that it was given for.
        prices: The price of a million input tokens and of a million output tokens of `model`.
        user_endpoint: The URL of the model that simulates the user, and judges assertions. By default, `endpoint`.
        user_model: That model. By default, `model`.
        user_key_file: The key for `user_endpoint`.
        user_prices: The prices of `user_model`.
        reviewer_endpoint: The reviewer's URL. By default, `endpoint`.
        reviewer_model: The reviewer's model. By default, `model`.
        reviewer_key_file: The key for `reviewer_endpoint`.
        reviewer_prices: The prices of `reviewer_model`.
        temperature: The sampling temperature of the agent and the user. Reviewers have 0.
        max_tokens: The most tokens in any model's reply.
        timeout: The seconds to wait for each request to a model.
        agent: As for `player`, in place of `model`.
        user: As for `player`, in place of `user_model`.
        reviewer: As for `Trial`, in place of `reviewer_model`.
        policy: The policies to compare with never reviewing, by name. By default, "always" and "writes".
        method: "branches" runs `stepin.branch`. "trial" gives each episode one policy, by `policies.design`.
        split: The split whose tasks are run.
        task: The ids of the tasks to run, in place of `split`.
        limit: Run only this many of the first tasks.
        repeats: How many times to go through the tasks.
        max_steps: As for `player`.
        max_errors: As for `player`.
        placebo: As for `stepin.branch`.
        max_spend: As for `stepin.branch`.
        propensity: In a trial, review each call with this probability, in place of a policy for each episode.
        cost: A review's cost in units of reward, by which the report chooses a policy.
        config: The version of your own agent or user, which a resumed run must match.
        jobs: How many episodes run at once.
        seed: Fixes the draws of arms. Random by default.
        progress: Whether to show progress on standard error. By default, only if that is a terminal.

    Returns:
        A row for each policy, with its gain in reward.

    Raises:
        LogError: If no episode gives an outcome, or `out` was begun with other settings.
    """
    _check_method(method, placebo=placebo or None, max_spend=max_spend or None, propensity=propensity)
    _check_counts(repeats=repeats, jobs=jobs, limit=limit, max_tokens=max_tokens)
    if jobs > MAX_JOBS or not (timeout > 0 and 0 <= temperature <= 100):
        raise InputError(f"Give jobs up to {MAX_JOBS:,}, a timeout above 0, and a temperature from 0 to 100.")
    check_cost(cost)
    ids = (_checked_ids(domain, task) if task else tasks(domain, split))[:limit]
    candidates = policy or {"always": policies.rule("always"), "writes": policies.rule("write == 1")}
    _check_policies(candidates)

    main = _Place(endpoint, model, key_file, prices)
    users = _Place(user_endpoint, user_model, user_key_file, user_prices)
    reviewers = _Place(reviewer_endpoint, reviewer_model, reviewer_key_file, reviewer_prices)
    if reviewer and reviewers.is_given:
        raise InputError("Give either a reviewer of your own, or a reviewer's model.")
    settings: dict[str, Any] = {"max_tokens": max_tokens, "timeout": timeout}
    agent = agent or main.connect("agent", main, temperature=temperature, **settings)
    judge = None if user and not users.is_given else users.connect("user", main, **settings)
    user = user or users.connect("user", main, temperature=temperature, **settings)
    reviewer = reviewer or ModelReviewer(reviewers.connect("reviewer", main, **settings))

    play = player(domain, agent, user, judge=judge, max_steps=max_steps, max_errors=max_errors)
    roles = {"agent": _described(agent), "user": _described(user), "judge": judge and judge.config}
    stored = {"tau2": domain, **roles, "max_steps": max_steps, "max_errors": max_errors, "version": config}
    common: dict[str, Any] = {"reviewer": reviewer, "seed": seed, "config": stored}
    path = _folder(out) / f"{method}.db"

    with gathered_warnings() as warnings:
        if method == "branches":
            common |= {"placebo": placebo, "max_spend": max_spend, "jobs": jobs, "progress": progress}
            try:
                result: Branching | ope.Evaluation = branch(
                    play, candidates, tasks=ids, repeats=repeats, out=path, **common
                )
            except InputError as cause:
                if "has no feature" in str(cause):  # Each call has them all, so there was probably no call.
                    _read_log(path)
                raise
            log = _read_log(path)
        else:
            common |= {"design": policies.design(candidates)} if propensity is None else {"propensity": propensity}
            with Trial(path, lower_is_better=("agent_tokens", "agent_money"), **common) as trial:
                play_trial(trial, path, play, ids, repeats, jobs, progress)
            result = ope.evaluate(log := _read_log(path), candidates)
    _write_report(log, candidates, cost, warnings, path.with_name("report.html"))
    return result


@dataclass(frozen=True)
class _Place:
    """Where one role's model is."""

    endpoint: str | None
    model: str | None
    key_file: File | None
    prices: Prices | None

    @property
    def is_given(self) -> bool:
        return any(vars(self).values())

    def connect(self, role: str, main: "_Place", **settings: Any) -> ChatModel:
        """Return the model. What is not given is taken from `main`, but its key only for the same endpoint."""
        endpoint, model = self.endpoint or main.endpoint, self.model or main.model
        if not (endpoint and model):
            raise InputError(f"The {role} needs a model. Give --endpoint and --model, or your own --{role}.")
        key_file = self.key_file or (main.key_file if endpoint == main.endpoint else None)
        prices = self.prices or (main.prices if (endpoint, model) == (main.endpoint, main.model) else None)
        if prices and not (len(prices) == 2 and all(0 <= price < float("inf") for price in prices)):
            raise InputError(f"The {role}'s prices are {shown(prices)}. Give two numbers, each 0 or more.")
        key = read_text(Path(key_file), InputError, 2**16).strip() if key_file else None
        return ChatModel(endpoint, model, api_key=key, prices=prices, **settings)


def _check_method(method: str, **given: object) -> None:
    one_of("method", method, ("branches", "trial"))
    for name, value in given.items():
        if value is not None and method != (needed := "trial" if name == "propensity" else "branches"):
            raise InputError(f"{name} applies only if the method is {needed}. Leave it out, or change the method.")


def _check_policies(candidates: Mapping[str, Policy]) -> None:
    """Refuse a misspelled feature now. A trial would meet it only at a first call, after paying for the replies."""
    from stepin.adapters.tau2_reviewing import FEATURES

    check_named(candidates)
    known = [*FEATURES, *_TRIALS_FEATURES]
    for name, policy in candidates.items():
        for feature in getattr(policy, "features", ()):
            if feature.casefold() not in known:
                raise PolicyError(
                    f"{shown(name)} reads {shown(feature)}, which is no feature. {choices(feature, known)}"
                )


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise InputError(f"{name} is {count!r}, but must be 1 or more.")


def _checked_ids(domain: str, given: Sequence[str]) -> list[str]:
    known = load_tasks(domain, None)
    given = [given] if isinstance(given, str) else given
    return list(dict.fromkeys(find_task(known, str(each), domain).id for each in given))


def _described(role: ChatModel | Maker) -> Any:
    return role.config if isinstance(role, ChatModel) else getattr(role, "__qualname__", type(role).__qualname__)


def _folder(out: File) -> Path:
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise InputError(f"{out}: cannot be made a folder ({cause.strerror}). Choose another.") from None
    return Path(out)


def _read_log(path: Path) -> ope.Log:
    log = ope.read_log(path)
    if "write" not in log.features:
        raise LogError(
            f"{path}: the agent never called a tool, so there was nothing to review. Check that the endpoint returns "
            "tool calls: a local server may need a flag for that."
        ) from None
    return log


def _write_report(
    log: ope.Log, candidates: Mapping[str, Policy], cost: float, earlier: list[Diagnostic], page: Path
) -> None:
    """Write the page of `stepin report`. It shows the run's warnings, and its own, which are not repeated elsewhere."""
    from stepin.answer import make_answer
    from stepin.findings import analyse
    from stepin.report.page import render

    with gathered_warnings(pass_on=False) as warnings:
        findings = analyse(log, candidates, cost=cost, by=None, estimator="auto", cluster=None, shadow="auto")
    with staged(page, overwrite=True) as draft:
        draft.write_text(
            render(findings, make_answer(findings), list(dict.fromkeys(earlier + warnings))), encoding="utf-8"
        )

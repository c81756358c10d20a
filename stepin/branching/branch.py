"""`branch`, and the checks of its arguments."""

import json
import math
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import policies as policies_package
from ope.diagnostics import Code
from ope.errors import InputError, LogError, shown, warn
from ope.files.names import as_names
from ope.log.live.paths import BRANCHES
from ope.models.shadow import wants_shadow
from ope.policy import Never, Policy, check_named
from ope.prices import price_by_arm
from policies.rules.rule import parse_rule
from stepin.branching.deciding import Settings
from stepin.branching.result import Branching, summarize
from stepin.branching.running import Play, Progress, Runner
from stepin.branching.tape import begin
from stepin.branching.tasks import checked_tasks
from stepin.live.assignment import LoggingPolicy
from stepin.live.calls import KINDS, Call, Reviewer
from stepin.live.database import Database
from stepin.live.design import Barrier, Design, Trigger
from stepin.live.redaction import Redactor
from stepin.live.regimes import Regimes
from stepin.live.settings import check_sync_functions, checked_arms, checked_crash_outcome, checked_panel
from stepin.progress import progress_bar

MAX_JOBS = 1000


def branch(
    play: Play,
    policies: Mapping[str, Policy],
    *,
    tasks: Iterable[Any],
    out: str | os.PathLike[str],
    reviewer: Reviewer | Sequence[Reviewer] | None = None,
    repeats: int = 1,
    baseline: Policy | None = None,
    placebo: bool = False,
    shadow: str | bool = "auto",
    max_paths: int | None = None,
    max_spend: Mapping[str, float] | None = None,
    jobs: int = 4,
    seed: int | None = None,
    check_results: bool = True,
    progress: bool | None = None,
    outcome: str | None = None,
    lower_is_better: Iterable[str] = (),
    crash_outcome: float | Mapping[str, float] | None = None,
    barrier: Barrier | None = None,
    eligible: str | Trigger | None = None,
    features: Callable[[Call], Mapping[str, Any]] | None = None,
    arms: Sequence[str] | Mapping[str, float] | None = None,
    verdicts: Iterable[str] = KINDS,
    timeout: float | None = None,
    fallback: str = "approve",
    redact: Iterable[str | re.Pattern[str]] = (),
    config: Any = None,
) -> Branching:
    """Compare policies on an agent, by running it once until they disagree, and then once more for each side.

    **Tools run again each time that a run is replayed, so use this only in a sandbox.** Calling it again with the same
    `out` resumes, and pays for nothing that is stored. docs/branching.md has the details.

    Args:
        play: A function, sync or async, that runs the agent on `episode.task` in a fresh sandbox. It passes model
            replies through `episode.remember`, and calls `episode.decide` and `episode.finish` as in a live trial.
        policies: The rules, routers or stochastic policies to compare, by name.
        tasks: A list, or a DataFrame's rows. Equal items, or those with the same `id`, are runs of one task.
        out: The file, which every analysis can read as a log.
        reviewer: As for `Trial`. It is asked once about each call that any policy could review.
        repeats: The number of roots for each item of `tasks`.
        baseline: The policy that gains are measured from. By default it never reviews.
        placebo: Whether to also run the baseline a second time from its first fork, to measure run-to-run noise.
        shadow: "auto" lets policies share a call that the reviewer approves. With "off", they part at any disagreement.
        max_paths: The most runs for each root, from 2. Each root then takes the baseline and a random few others.
        max_spend: Limits, such as `{"money": 20}`, on the total of a cost or of "steps". Once one is reached no root is
            started, and those that have been are finished.
        jobs: How many roots run at once, in threads or tasks.
        seed: Fixes the draws of stochastic policies and of the two caps. Random by default. A file keeps its first.
        check_results: Whether a replay must give each tool's result exactly as the first run did.
        progress: Whether to show progress on standard error. By default, only if that is a terminal.
        outcome: The outcome that the result is about. By default, the main one.
        lower_is_better: The outcomes of which less is better.
        crash_outcome: The outcome of a run in which `play` raises. By default it is missing, until the file is resumed.
        barrier: As for `Trial`.
        eligible: As for `Trial`.
        features: As for `Trial`.
        arms: As for `Trial`. With no reviewer, `play` acts on each decision's `arm_name`.
        verdicts: As for `Trial`.
        timeout: As for `Trial`.
        fallback: As for `Trial`.
        redact: As for `Trial`. Remembered values are stored whole, because a replay needs them.
        config: Anything else that must be the same when the file is resumed, such as the agent's model.

    Returns:
        A row for each policy, with its gain, its costs, and the shares of roots that it rescued and harmed.

    Raises:
        LogError: If no root gives an outcome, or `out` was begun with other settings.

    Examples:
        >>> import random, policies, stepin
        >>> def play(episode):
        ...     amount = episode.remember(lambda: random.choice([50, 500]))
        ...     decision = episode.decide(stepin.Call("refund", {"amount": amount}))
        ...     episode.finish(outcome=decision.call is None or amount < 100)
        >>> def reviewer(request):
        ...     return "block" if request.call.arguments["amount"] > 100 else "approve"
        >>> always = {"always": policies.rule("always")}
        >>> result = stepin.branch(play, always, reviewer=reviewer, tasks=range(100), out="branches.db")
        >>> result.to_frame()[["policy", "value", "harm"]]
           policy  value  harm
        0  always    1.0   0.0
    """
    check_named(policies)
    tasks, limits = checked_tasks(tasks, repeats), {} if max_spend is None else max_spend
    _check_limits(play, jobs, max_paths, placebo, limits)
    if not isinstance(out, (str, os.PathLike)) or not isinstance(seed, Integral | None):
        raise InputError(f"out is {shown(out)} and seed is {shown(seed)}, but they must be a path and a whole number.")
    trigger = None if isinstance(eligible, str) else eligible
    check_sync_functions(barrier=barrier, features=features, eligible=trigger)
    redactor = Redactor(redact)
    panel = checked_panel(reviewer, timeout, fallback, verdicts, redactor)
    own_arms = checked_arms(arms, len(panel.reviewers), None, False, redactor)
    if not (panel.reviewers or own_arms.named):
        raise InputError("Give a reviewer, or name the arms that the agent itself acts on, with arms=[...].")
    regimes = Regimes.of(_as_regimes(policies, baseline, placebo), own_arms, redactor.clean)
    design = Design(
        panel=panel,
        logging_policy=LoggingPolicy.of(0.0, own_arms),
        regimes=regimes,
        barrier=barrier,
        rule=parse_rule(eligible) if isinstance(eligible, str) else None,
        trigger=trigger,
        features=features,
        prices=price_by_arm(arms, own_arms).tolist() if isinstance(arms, Mapping) else None,
        redactor=redactor,
        crash_outcome=checked_crash_outcome(crash_outcome),
        user_config=redactor.clean(config),
        lower_is_better=frozenset(as_names(lower_is_better)),
        seed=secrets.randbits(63) if seed is None else int(seed) % 2**63,
    )
    if design.rule and "reviews" in map(str.casefold, design.rule.features):
        raise InputError("`eligible` reads reviews, which differs among policies. Write that into each policy instead.")
    shares_approvals = wants_shadow(shadow)
    stored = json.loads(design.config) | {"shares_approvals": shares_approvals, "max_paths": max_paths}
    stored["lower_is_better"] = sorted(design.lower_is_better)
    if any(attributes := [_attributes(policy, redactor.clean) for policy in regimes.policies]):
        stored["the policies' attributes"] = attributes

    with closing(Database(out, BRANCHES, create=True)) as database, _showing(progress, len(tasks)) as show:
        design = replace(design, seed=begin(database, stored, design.seed))
        settings = Settings(design, shares_approvals, len(regimes.names) - 1 if placebo else None, bool(check_results))
        runner = Runner(play, tasks, settings, database, max_paths, limits, show)
        runner.run(jobs)
        _report_problems(runner)
        return summarize(database, design, runner.progress, len(tasks), outcome)


def _report_problems(runner: Runner) -> None:
    if not runner.has_outcomes:
        raise LogError(f"{runner.database.path}: no root has an outcome. {runner.first_error}")
    if crashed := [each for each in runner.progress.errors if each[2] == "crashed"]:
        number, _, _, message = min(crashed)
        is_declared = runner.settings.design.crash_outcome
        fix = "" if is_declared else " Run this again to go on from there, or declare a crash_outcome."
        warn(
            Code.MISSING_OUTCOMES,
            f"The agent raised an error in {len(crashed):,} roots, first in {number}: {message}.{fix}",
        )
    for name in runner.max_spend.keys() - {"steps", *runner.progress.spent}:
        warn(Code.MISSING_COSTS, f"max_spend names {shown(name)}, which nothing has cost, so it set no limit.")


def _as_regimes(candidates: Mapping[str, Policy], baseline: Policy | None, placebo: bool) -> policies_package.Design:
    """Return the baseline, then the candidates, then any placebo."""
    baseline = Never() if baseline is None else baseline
    name = "never" if str(baseline) == "never" and "never" not in candidates else "baseline"
    if taken := {name, "placebo"}.intersection(candidates):
        raise InputError(f"A policy is named {shown(taken.pop())}, which `branch` uses for its own. Rename it.")
    regimes = {name: baseline, **candidates, **({"placebo": baseline} if placebo else {})}
    return policies_package.Design(regimes, dict.fromkeys(regimes, 1 / len(regimes)))


def _attributes(policy: Policy, redact: Callable[[Any], Any]) -> Any:
    """Return the plain attributes of a policy that has no text of its own, and so is known only by its class."""
    if " object at 0x" not in str(policy):
        return None
    attributes = getattr(policy, "__dict__", {}).items()
    return redact({name: repr(value) for name, value in attributes if isinstance(value, (str, int, float, tuple))})


def _check_limits(play: object, jobs: int, max_paths: int | None, placebo: bool, max_spend: Any) -> None:
    if not callable(play):
        raise InputError(f"play is {shown(play)}, but must be a function of an episode.")
    if not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise InputError(f"jobs is {shown(jobs)}, but must be from 1 to {MAX_JOBS:,}.")
    if max_paths is not None and not (isinstance(max_paths, int) and max_paths >= 2 + placebo):
        raise InputError(f"max_paths is {shown(max_paths)}, but must be 2 or more, or with a placebo 3 or more.")
    limits = max_spend.values() if isinstance(max_spend, Mapping) else [None]
    if not all(isinstance(limit, (int, float)) and 0 < limit < math.inf for limit in limits):
        raise InputError(f'max_spend is {shown(max_spend)}. Give limits above 0, as in {{"money": 20}}.')


@contextmanager
def _showing(wanted: bool | None, total: int) -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows the progress, or that does nothing."""
    if not (sys.stderr.isatty() if wanted is None else wanted):
        yield lambda _: None
        return
    with progress_bar("roots") as draw:

        def show(progress: Progress) -> None:
            spent = [f"{name} {amount:,.4g}" for name, amount in dict(progress.spent).items() if name != "seconds"]
            failed = f" {len(progress.errors):,} roots have failed." if progress.errors else ""
            draw(progress.roots, total, f"Spent: {', '.join([f'steps {progress.steps:,}', *spent])}.{failed}")

        draw(0, total)
        yield show

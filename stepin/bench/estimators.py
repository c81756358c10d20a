"""The estimators under test: built-in ones by name, and users' own functions."""

import functools
import hashlib
import inspect
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

import ope
from ope.arrays import Floats
from ope.errors import InputError, choices, gathered_warnings, shown
from ope.estimators.registry import ESTIMATORS
from ope.policy import Tabulated
from stepin.bench.isolation import Crash, Sandbox
from stepin.bench.trials import Problem
from stepin.specs import function_from

ENTRY_POINTS = "stepin.estimators"
Function = Callable[..., Any]
# One estimator's result on one log: `gains`, with [gain, low, high, flagged] by policy, and `seconds`; or `error`.
Attempt = dict[str, Any]


@dataclass(frozen=True)
class Estimator:
    """An estimator under test. A built-in one has only a name."""

    name: str
    function: bytes | None = None  # a user's function, pickled so that it can be sent to a worker
    fingerprint: str = ""  # the hash of its source file


def resolve_estimators(
    asked: Iterable[str | Function] | Mapping[str, str | Function], defaults: Iterable[str]
) -> list[Estimator]:
    """Return the estimators asked for. If none of them is built in, the `defaults` are added for comparison."""
    items = [asked] if isinstance(asked, str) or callable(asked) else asked
    pairs = items.items() if isinstance(items, Mapping) else [(None, each) for each in items]
    found = [_resolve(name, each) for name, each in pairs]
    if all(each.function for each in found):
        found += map(Estimator, defaults)
    names = [each.name for each in found]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two estimators are named {shown(name)}. Name yours, as in mine=estimators.py:{name}.")
    return found


def _resolve(name: str | None, given: str | Function) -> Estimator:
    """Return the estimator for a function, a built-in name, an entry point's name or [NAME=]MODULE:FUNCTION."""
    if isinstance(given, str):
        prefix, _, spec = (part.strip() for part in given.rpartition("="))
        if (built_in := spec.lower().replace("_", "-")) in ESTIMATORS:
            return Estimator(built_in)
        name = name or prefix or spec.rpartition(":")[2]
        installed = metadata.entry_points(group=ENTRY_POINTS)
        if spec in installed.names:
            spec = installed[spec].value
        elif ":" not in spec:
            hint = choices(spec, [*ESTIMATORS, *installed.names])
            raise InputError(f"There is no estimator {shown(spec)}. {hint} Name your own as FILE.py:FUNCTION.")
        given = function_from(spec)
    name = name or getattr(given, "__name__", type(given).__name__)
    try:
        inspect.signature(given).bind(None, None, **({"baseline": None} if _takes_baseline(given) else {}))
    except (TypeError, ValueError):
        raise InputError(f"Estimator {shown(name)} must be a function of (rows, target); see docs/bench.md.") from None
    module = inspect.getmodule(given)
    if module is not None and not module.__name__.replace(".", "_").isidentifier():
        cloudpickle.register_pickle_by_value(module)  # it came from a file, and no worker could import it by name
    source = b""
    with suppress(OSError, TypeError):
        source = Path(inspect.getfile(given)).read_bytes()
    return Estimator(name, cloudpickle.dumps(given), hashlib.sha256(source).hexdigest())


def _takes_baseline(function: Function) -> bool:
    return "baseline" in inspect.signature(function).parameters


@dataclass(frozen=True)
class Runner:
    """Runs the estimators on one log after another."""

    estimators: tuple[Estimator, ...]
    sandbox: Sandbox
    warmed_up: set[str] = field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        """A runner is sent to a worker with every job. Unpickle them all as that worker's one runner."""
        return _runner_of_this_worker, (self.estimators, self.sandbox)

    def run(self, problem: Problem, timed: bool) -> dict[str, Attempt]:
        """Return each estimator's result by name. Built-in estimators share their fitted models, unless `timed`."""
        attempts, log = {}, None
        for each in self.estimators:
            try:
                if each.function is not None:
                    attempts[each.name] = self.sandbox.run(functools.partial(_run_function, problem), each.function)
                    continue
                log = log or ope.read_log(problem.rows)
                if timed and each.name not in self.warmed_up:
                    self.warmed_up.add(each.name)
                    # A first call also imports and compiles code. One policy is enough to get that done.
                    _run_built_in(each.name, log, dict(islice(problem.targets.items(), 1)))
                # A copy of the log has no fitted models, so its time includes the fitting.
                attempt = _run_built_in(each.name, replace(log) if timed else log, problem.targets)
                attempts[each.name] = attempt if timed else attempt | {"seconds": None}
            except Exception as cause:
                error = str(cause) if isinstance(cause, Crash) else f"{type(cause).__name__}: {cause}"
                attempts[each.name] = {"error": error}
        return attempts


# A new runner for each job would restart the sandbox, which takes longer than most jobs, and repeat the warm-up.
@functools.lru_cache(maxsize=1)  # noqa: TID251
def _runner_of_this_worker(estimators: tuple[Estimator, ...], sandbox: Sandbox) -> Runner:
    return Runner(estimators, sandbox)


def _run_built_in(estimator: str, log: ope.Log, targets: Mapping[str, Floats]) -> Attempt:
    """Evaluate the policies. A gain is flagged if its row is not trusted, or if there is a warning about the log."""
    start = time.perf_counter()
    policies = {name: Tabulated(target[log.eligible]) for name, target in targets.items()}
    with gathered_warnings(pass_on=False) as warned:
        table = ope.evaluate(log, policies, estimator=estimator).table
    row_codes = set(table["diagnostics"].explode())
    log_warning = any(each.code not in row_codes for each in warned)
    rows = zip(table["policy"], table["gain"], table["low"], table["high"], table["trusted"], strict=True)
    gains = {policy: [gain, low, high, log_warning or not trusted] for policy, gain, low, high, trusted in rows}
    return {"gains": gains, "seconds": time.perf_counter() - start}


def _run_function(problem: Problem, function: Function) -> Attempt:
    """Call a user's function for each policy. It gets copies of the data, which it may change."""
    rows = problem.rows
    episodes = rows.drop_duplicates("episode")
    cluster = episodes["task" if "task" in rows else "episode"].to_numpy()

    def call(target: Floats, **baseline: Floats) -> Floats | tuple[float, ...]:
        return _validate(function(rows.copy(), target.copy(), **baseline), len(episodes), is_gain=bool(baseline))

    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        if _takes_baseline(function):
            gains = {name: call(target, baseline=problem.baseline.copy()) for name, target in problem.targets.items()}
        else:
            base = call(problem.baseline)
            gains = {name: np.subtract(call(target), base) for name, target in problem.targets.items()}
        estimates = {name: [*_with_interval(gain, cluster), False] for name, gain in gains.items()}
    return {"gains": estimates, "seconds": time.perf_counter() - start}


def _validate(returned: Any, episodes: int, is_gain: bool) -> Floats | tuple[float, ...]:
    """Convert what a user's function returned to scores of shape [episodes], one number, or (gain, low, high)."""
    if is_gain and isinstance(returned, tuple) and len(returned) == 3:
        return tuple(map(float, returned))
    if isinstance(returned, pd.Series) and returned.index.name == "episode":
        returned = returned.reindex(range(episodes))
    if returned is None or (values := np.asarray(returned, dtype=float)).shape not in ((), (episodes,)):
        what = "None" if returned is None else f"shape {values.shape}"
        raise ValueError(f"it returned {what}. Return a score for each of the {episodes:,} episodes, or one number.")
    return values


def _with_interval(gain: Floats | tuple[float, ...], cluster: np.ndarray) -> tuple[float, ...]:
    """Return (gain, low, high). Scores get a cluster-robust interval, and a single number gets NaN."""
    if isinstance(gain, tuple):
        return gain
    if np.ndim(gain) == 0:
        return float(gain), np.nan, np.nan
    known = ~np.isnan(gain)
    estimate = ope.Estimate.from_scores(gain[known], cluster[known])
    return estimate.value, *estimate.interval()

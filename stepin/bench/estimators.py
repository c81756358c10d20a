"""The estimators under test: ours by name, and users' own functions."""

import functools
import hashlib
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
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
from stepin.bench.isolation import Crash, isolated
from stepin.bench.trials import Problem
from stepin.specs import function_from

ENTRY_POINTS = "stepin.estimators"
Function = Callable[..., Any]
Answer = dict[str, Any]  # `gains`, as [gain, low, high, flagged] by policy, and `seconds`; or else `error`


@dataclass(frozen=True)
class Estimator:
    name: str
    function: bytes | None = None  # a user's, packed so that it can travel to a worker
    fingerprint: str = ""
    path: tuple[str, ...] = ()  # where its imports are found


def estimators_from(
    asked: Iterable[str | Function] | Mapping[str, str | Function], usual: Iterable[str]
) -> list[Estimator]:
    """The usual ones stand beside a user's own, unless some of ours are named."""
    items = [asked] if isinstance(asked, str) or callable(asked) else asked
    pairs = items.items() if isinstance(items, Mapping) else [(None, each) for each in items]
    found = [_estimator(name, each) for name, each in pairs]
    if all(each.function for each in found):
        found += [Estimator(name) for name in usual]
    names = [each.name for each in found]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"Two estimators are named {shown(name)}. Name yours, as in mine=estimators.py:{name}.")
    return found


def _estimator(name: str | None, given: str | Function) -> Estimator:
    if isinstance(given, str):
        named, _, spec = (part.strip() for part in given.rpartition("="))
        name, installed = name or named or None, metadata.entry_points(group=ENTRY_POINTS)
        if (ours := spec.lower().replace("_", "-")) in ESTIMATORS:
            return Estimator(ours)
        if spec in installed.names:
            name, spec = name or spec, installed[spec].value
        elif ":" not in spec:
            hint = choices(spec, [*ESTIMATORS, *installed.names])
            raise InputError(f"There is no estimator {shown(spec)}. {hint} Name your own as FILE.py:FUNCTION.")
        name, given = name or spec.rpartition(":")[2], function_from(spec)
    name = name or getattr(given, "__name__", type(given).__name__)
    try:
        inspect.signature(given).bind(None, None, **dict.fromkeys(["baseline"] * _takes_baseline(given)))
    except (TypeError, ValueError):
        raise InputError(f"Estimator {shown(name)} must be a function of (rows, target); see docs/bench.md.") from None
    module = inspect.getmodule(given)
    if module is not None and not module.__name__.replace(".", "_").isidentifier():
        cloudpickle.register_pickle_by_value(module)  # it came from a file, and no worker could import it by name
    source = b""
    with suppress(OSError, TypeError):
        source = Path(inspect.getfile(given)).read_bytes()
    path = tuple(str(Path(folder).resolve()) for folder in sys.path)
    return Estimator(name, cloudpickle.dumps(given), hashlib.sha256(source).hexdigest(), path)


def _takes_baseline(function: Function) -> bool:
    return "baseline" in inspect.signature(function).parameters


def answers(estimators: list[Estimator], problem: Problem, timed: bool, timeout: float) -> dict[str, Answer]:
    """Ours share their fits, unless they are being timed."""
    found, read = {}, functools.cache(lambda: ope.read_log(problem.rows))
    for each in estimators:
        try:
            if each.function is not None:
                found[each.name] = isolated(functools.partial(_theirs, each.function, problem), each.path, timeout)
            else:
                with gathered_warnings(pass_on=False):
                    if timed and each.name not in _WARM:
                        _WARM.add(each.name)
                        _ours(each.name, read(), problem)
                    found[each.name] = _ours(each.name, replace(read()) if timed else read(), problem)
                    found[each.name] |= {} if timed else {"seconds": None}
        except Exception as cause:
            found[each.name] = {"error": str(cause) if isinstance(cause, Crash) else f"{type(cause).__name__}: {cause}"}
    return found


_WARM: set[str] = set()  # a first call also imports and compiles


def _ours(name: str, log: ope.Log, problem: Problem) -> Answer:
    start, named = time.perf_counter(), {k: Tabulated(target[log.eligible]) for k, target in problem.targets.items()}
    with gathered_warnings() as warned:
        table = ope.evaluate(log, named, estimator=name).table
    of_the_log = any(not each.message.startswith("For ") for each in warned)  # the others repeat rows' notes
    gains = {row.policy: [row.gain, row.low, row.high, row.note != "" or of_the_log] for row in table.itertuples()}
    return {"gains": gains, "seconds": time.perf_counter() - start}


def _theirs(packed: bytes, problem: Problem) -> Answer:
    function, rows = _unpacked(packed), problem.rows
    episodes = rows.drop_duplicates("episode")
    cluster = episodes["task" if "task" in rows else "episode"].to_numpy()

    def ask(target: Floats, **more: Floats) -> Floats | tuple[float, ...]:
        return _checked(function(rows.copy(), target.copy(), **more), len(episodes), bool(more))

    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        if _takes_baseline(function):
            gains = {name: ask(target, baseline=problem.baseline.copy()) for name, target in problem.targets.items()}
        else:
            base = ask(problem.baseline)
            gains = {name: np.subtract(ask(target), base) for name, target in problem.targets.items()}
        figures = {name: [*_figures(gain, cluster), False] for name, gain in gains.items()}
    return {"gains": figures, "seconds": time.perf_counter() - start}


_unpacked = functools.cache(cloudpickle.loads)


def _checked(answer: Any, episodes: int, of_gain: bool) -> Floats | tuple[float, ...]:
    if of_gain and isinstance(answer, tuple) and len(answer) == 3:
        return tuple(map(float, answer))
    if isinstance(answer, pd.Series) and answer.index.name == "episode":
        answer = answer.reindex(range(episodes))
    if answer is None or (values := np.asarray(answer, dtype=float)).shape not in ((), (episodes,)):
        what = "None" if answer is None else f"shape {values.shape}"
        raise ValueError(f"it returned {what}. Return a score for each of the {episodes:,} episodes, or one number.")
    return values


def _figures(gain: Floats | tuple[float, ...], cluster: np.ndarray) -> tuple[float, ...]:
    if isinstance(gain, tuple):
        return gain
    if np.ndim(gain) == 0:
        return float(gain), np.nan, np.nan
    estimate = ope.Estimate.from_scores(gain[known := ~np.isnan(gain)], cluster[known])
    return estimate.value, *estimate.interval()

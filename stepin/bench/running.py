"""`run`, which scores every estimator on every log of the grid."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, choices, gathered_warnings, shown, warn
from ope.estimators.registry import ESTIMATORS
from ope.files.names import as_names
from ope.files.writing import staged
from ope.tuning import TUNING
from ope.workers import Workers
from stepin.bench.estimators import Function, Runner, resolve_estimators
from stepin.bench.isolation import Sandbox
from stepin.bench.journal import Journal, open_journal
from stepin.bench.page import render
from stepin.bench.results import Benchmark, summarize
from stepin.bench.scenarios import Setting, scenarios_named
from stepin.bench.trials import make_problem, true_gains

FORMAT, FORMAT_VERSION = "stepin-bench", 2
MAX_REPEATS, _TIMED_REPEATS = 10_000, 2
_ESTIMATE_COLUMNS = (
    "scenario level verdicts estimator repeat policy gain low high flagged truth truth_se seconds error format_version"
)


@dataclass(frozen=True)
class _Preset:
    estimators: tuple[str, ...]
    repeats: int
    levels: slice  # of each scenario's levels, whose last is the hardest
    truth_episodes: int


PRESETS = {
    "quick": _Preset(("auto", "dr", "sntis"), 5, slice(-1, None), 91_200),
    # pdis and snpdis equal tis and sntis when the outcome comes at the end.
    "full": _Preset(tuple(name for name in ESTIMATORS if "pdis" not in name), 100, slice(None), 456_000),
}


@dataclass(frozen=True)
class _Job:
    """Scoring one log or, if `repeat` is None, measuring a setting's truth.

    Its repr is its key in stored journals, so the names of the class and of its fields must not change.
    """

    setting: Setting
    verdicts: bool = False
    repeat: int | None = None


def _run_job(runner: Runner, seed: int, truth_episodes: int, job: _Job) -> dict[str, Any]:
    """Return the true gains by policy or, for a log, each estimator's result by name."""
    with gathered_warnings(pass_on=False):  # the user did not write these logs and rules, and cannot fix them
        if job.repeat is None:
            return true_gains(job.setting, truth_episodes)
        problem = make_problem(job.setting, job.verdicts, seed, f"{job.setting}/{job.repeat}")
        return runner.run(problem, timed=job.repeat < _TIMED_REPEATS)


def run(
    estimators: Iterable[str | Function] | Mapping[str, str | Function] = (),
    *,
    out: str | PathLike[str] | None = None,
    preset: str = "quick",
    scenarios: Iterable[str] = (),
    repeats: int | None = None,
    seed: int = 0,
    timeout: float = 300.0,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Benchmark:
    """Score estimators against the true gains of several policies, with and without shadow verdicts.

    Args:
        estimators: Each is a built-in estimator's name, a function of `(rows, target)`, "module:function", or the
            name of an entry point in the group "stepin.estimators". A mapping gives your functions names. The
            preset's estimators run too, unless you name a built-in one.
        out: A folder for the report and the tables. If a run with a folder is killed, the same call resumes it.
        preset: "quick" runs the hardest level of each scenario 5 times, and "full" runs every level 100 times.
        scenarios: The names of the scenarios to run, from docs/bench.md. By default, all of them.
        repeats: The number of logs for each setting, from 2 to 10,000. By default, the preset's.
        seed: The random seed of the logs.
        timeout: The seconds that your own estimator may take on one log.
        jobs: The number of processes. By default, one for each core.
        scheduler: The address of a Dask scheduler, to run on a cluster.
        overwrite: Whether to replace a finished run in `out`, or an unfinished one with other settings.
        progress: Called with the number of finished jobs and their total, at the start and after each job.

    Returns:
        Each estimator's metrics in each setting. A crash is recorded as a result, and gives a warning.

    Examples:
        >>> from stepin import bench
        >>> result = bench.run("tis", scenarios="sample size", repeats=2, jobs=1)
        >>> result.to_frame()["verdicts"].tolist()
        [True, False]
    """
    if preset not in PRESETS:
        raise InputError(f"There is no preset {shown(preset)}. {choices(preset, PRESETS)}")
    defaults, workers = PRESETS[preset], Workers(jobs, scheduler)
    if (repeats := defaults.repeats if repeats is None else repeats) not in range(2, MAX_REPEATS + 1):
        raise InputError(f"repeats is {shown(repeats)}, but must be a whole number from 2 to {MAX_REPEATS:,}.")
    if not 0 < timeout <= 1e6:
        raise InputError(f"timeout is {shown(timeout)}, but must be above 0 and at most a million seconds.")
    resolved = resolve_estimators(estimators, defaults.estimators)
    import_path = tuple(str(Path(each).resolve()) for each in sys.path)  # loading a user's function has extended it
    runner = Runner(tuple(resolved), Sandbox(timeout, import_path))
    chosen = scenarios_named(as_names(scenarios))
    grid = {(each.name, level): each.levels[level] for each in chosen for level in list(each.levels)[defaults.levels]}
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "version": metadata.version("stepin"),
        "preset": preset,
        "scenarios": [each.name for each in chosen],
        "repeats": repeats,
        "seed": seed,
        "timeout": timeout,
        "estimators": {each.name: each.fingerprint for each in resolved},
        "tuning": asdict(TUNING),
    }
    all_jobs = [_Job(each, verdicts, k) for k, each, verdicts in product(range(repeats), grid.values(), (True, False))]
    all_jobs += map(_Job, grid.values())
    folder = None if out is None else Path(out)
    report_progress = progress or (lambda *_: None)

    with open_journal(folder, manifest, overwrite) as journal:
        remaining = [job for job in all_jobs if repr(job) not in journal.done]
        report_progress(len(all_jobs) - len(remaining), len(all_jobs))
        results = workers.map(partial(_run_job, runner, seed, defaults.truth_episodes), remaining, processes=True)
        for job, found in zip(remaining, results, strict=True):
            journal.add(repr(job), found)
            report_progress(len(journal.done), len(all_jobs))
        result = summarize(_estimates(grid, repeats, journal))
        if folder is not None:
            _write(result, manifest, folder)
    for name, errors in result.estimates.dropna(subset="error").groupby("estimator")["error"]:
        message = f"Estimator {shown(name)} crashed, which counts as a result. The first crash: {errors.iloc[0][:500]}"
        warn(Code.ESTIMATOR_CRASHED, message)
    return result


def _estimates(grid: dict[tuple[str, str], Setting], repeats: int, journal: Journal) -> pd.DataFrame:
    """Return the journal's results as a table, with a row for each log, estimator and policy."""
    rows = []
    for ((scenario, level), setting), repeat, verdicts in product(grid.items(), range(repeats), (True, False)):
        key = repr(_Job(setting, verdicts, repeat))
        version = 1 if key in journal.from_version_1 else FORMAT_VERSION
        truths = journal.done[repr(_Job(setting))]
        for name, attempt in journal.done[key].items():
            of_attempt = [attempt.get("seconds"), attempt.get("error"), version]
            for policy, truth in truths.items():
                estimate = attempt["gains"][policy] if "gains" in attempt else [np.nan, np.nan, np.nan, False]
                rows.append([scenario, level, verdicts, name, repeat, policy, *estimate, *truth, *of_attempt])
    return pd.DataFrame(rows, columns=_ESTIMATE_COLUMNS.split()).astype({"seconds": float, "error": "str"})


def _write(result: Benchmark, manifest: dict[str, Any], folder: Path) -> None:
    with staged(folder, overwrite=True, folder=True) as draft:
        result.table.to_parquet(draft / "results.parquet")
        result.estimates.to_parquet(draft / "estimates.parquet")
        (draft / "report.html").write_text(render(result, manifest), encoding="utf-8")
        (draft / "bench.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")

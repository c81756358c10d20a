"""How the time and memory of `evaluate` grow with rows, episode length and policies."""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.measuring import command, median_seconds
from ope.log.partitions import MOST_ROWS_IN_MEMORY

NINE = {**sim.load_world("retail").candidates, "early": "step < 4"}
FLAGS = [part for name, text in NINE.items() for part in ("--policy", text)]


def _end_to_end(rows: pd.DataFrame, texts: dict[str, str], estimator: str = "dr") -> object:
    return ope.evaluate(ope.read_log(rows), {k: policies.rule(text) for k, text in texts.items()}, estimator=estimator)


def _with_a_long_episode(rows: pd.DataFrame, steps: int) -> pd.DataFrame:
    long = rows[:steps].assign(episode="long", step=np.arange(steps), task=rows["task"].iloc[0])
    long = long.assign(**{name: 0.0 for name in rows if name.startswith("outcome")})
    return pd.concat([rows.astype({"episode": "str"}), long], ignore_index=True)


def growth() -> pd.DataFrame:
    logs = {count: sim.simulate("retail", count).to_frame() for count in (2280, 22_800, 228_000)}
    logs["long"] = _with_a_long_episode(logs[22_800], 5000)
    names = {count: f"{count:,} episodes" for count in (2280, 22_800, 228_000)} | {
        "long": "22,800, and one of 5,000 steps"
    }
    table = pd.DataFrame({"log": names})
    for estimator in ("dr", "auto"):
        _end_to_end(logs[2280], NINE, estimator)
        times = median_seconds(
            {k: lambda rows=rows, e=estimator: _end_to_end(rows, NINE, e) for k, rows in logs.items()}
        )
        table[f"{estimator}, s"] = times
        table[f"{estimator}, ratio"] = times / pd.Series(
            {22_800: times[2280], 228_000: times[22_800], "long": times[22_800]}
        )
    return table


def screening() -> pd.DataFrame:
    tools = ("cancel", "modify", "return", "exchange", "transfer")
    parts = itertools.product(np.linspace(0, 0.9, 50), tools, (1, 2, 3, 4))
    texts = [f"risk > {cut:.3f} and tool != '{tool}' or errors >= {errors}" for cut, tool, errors in parts]
    rows = []
    for count in (2280, 22_800):
        log = sim.simulate("retail", count).to_frame()
        times = median_seconds({n: lambda n=n, log=log: _end_to_end(log, {t: t for t in texts[:n]}) for n in (1, 1000)})
        rows.append(
            {"episodes": count, "one rule, s": times[1], "1,000 rules, s": times[1000], "ratio": times[1000] / times[1]}
        )
    return pd.DataFrame(rows)


def memory() -> pd.DataFrame:
    rows = []
    for episodes, runs in (
        (228_000, [("dr", 2), ("auto", 2)]),
        (1_000_000, [("dr", 1), ("dr", 2), ("auto", 2)]),
        (10_000_000, [("dr", 2), ("auto", 2)]),
    ):
        with tempfile.TemporaryDirectory() as folder:
            (log,) = sim.write_trial("retail", episodes, path := Path(folder, "log.parquet")).to_dict("records")
            for estimator, jobs in runs:
                cost = command("evaluate", path, *FLAGS, "--estimator", estimator, "--jobs", jobs, cap_mib=4096)
                rows.append({"episodes": episodes, "rows": log["rows"], "estimator": estimator, "jobs": jobs, **cost})
    return pd.DataFrame(rows)


def partitions() -> pd.DataFrame:
    """`auto` by partition, against the same log in memory where that fits, and against the truth."""
    rules = {name: policies.rule(text) for name, text in NINE.items()}
    truth, rows = sim.truth("retail", rules, episodes=5_000_000, seed=1).to_frame(), []
    for episodes in (130_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            sim.write_trial("retail", episodes, path := Path(folder, "log.parquet"), seed=16)
            for shadow in ("auto", "off"):
                parts = ope.evaluate(ope.scan_log(path), rules, shadow=shadow, cluster="episode").table
                errors = (parts["gain"] - truth["gain"]).abs() / np.hypot(parts["se"], truth["gain_se"])
                row = {"episodes": episodes, "verdicts": "yes" if shadow == "auto" else "no"}
                row |= {"mean se x 1,000": 1000 * parts["se"].mean(), "largest error, in se": errors.max()}
                if episodes * 8 < MOST_ROWS_IN_MEMORY:
                    ratios = (
                        parts["se"]
                        / ope.evaluate(ope.read_log(path), rules, shadow=shadow, cluster="episode").table["se"]
                    )
                    row |= {"least ratio": ratios.min(), "greatest ratio": ratios.max()}
                rows.append(row)
    return pd.DataFrame(rows)


def start() -> pd.DataFrame:
    def show_help() -> None:
        subprocess.run([sys.executable, "-m", "stepin", "--help"], check=True, capture_output=True)

    rows = [{"command": "`stepin --help`", "seconds": median_seconds({0: show_help}, 15)[0]}]
    studies = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"}
            studies.append([command("study", "--out", f"{folder}/{k}", **cache)["seconds"] for k in range(2)])
    names = ("`stepin study`, while it compiles", "`stepin study`, afterwards")
    rows += [{"command": name, "seconds": time} for name, time in zip(names, np.median(studies, axis=0), strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        rows.append({"command": "`stepin bench`", "seconds": command("bench", "--out", folder)["seconds"]})
    return pd.DataFrame(rows)

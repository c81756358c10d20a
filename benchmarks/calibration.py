"""Statistics of the retail and swe worlds, compared with those of real runs."""

import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import comb

import policies
import sim
from sim.grounding.grounded import Grounded, ground
from sim.running.batch import Batch, stream_key

REAL_RUNS = Path(__file__).resolve().parents[2] / "shared/reference/retail_calibration.json"
# The figures that swe is calibrated to. docs/worlds.md gives the sources.
SWE_REFERENCE = {
    "calls, median": "29",
    "calls, 90th percentile": "79",
    "omissions among failures": "0.4",
    "bad step after a bad one": "0.65 to 0.91",
    "bad step after any other": "0.09 to 0.24",
    "bad steps missed": "0.29",
    "good steps flagged": "0.07",
    "objections per call, all reviewed": "0.1",
    "objections per episode, all reviewed": "4 to 5",
}
# The rates were tuned on other tasks and episodes (task_seed=100, and seed 100).
SWE_POOLS = {"100 tasks": "swe", "2,000 tasks": "swe:tasks=2000"}


def simulated(world: str | sim.World = "retail", runs: int = 200) -> dict[str, float]:
    """Return the statistics of the simulated agent, over `runs` runs of each task."""
    rows = sim.simulate(world, runs * sim.load_world(world).n_tasks, policy=policies.rule("never")).to_frame()
    episodes = rows.groupby("episode", observed=True).agg(
        task=("task", "first"),
        calls=("step", "size"),
        writes=("write", "sum"),
        erred=("post_error", "max"),
        success=("outcome", "first"),
    )
    wins = episodes.groupby("task", observed=True)["success"].sum()
    return {
        "calls per episode": episodes["calls"].mean(),
        "sd of calls per episode": episodes["calls"].std(),
        "writes per episode": episodes["writes"].mean(),
        "write share": rows["write"].mean(),
        "error rate": rows["post_error"].mean(),
        "error rate of writes": rows.loc[rows["write"] == 1, "post_error"].mean(),
        "episodes with an error": episodes["erred"].mean(),
        "success given an error": episodes.loc[episodes["erred"] == 1, "success"].mean(),
        "success given none": episodes.loc[episodes["erred"] == 0, "success"].mean(),
        "success (pass^1)": episodes["success"].mean(),
        **{f"pass^{k}": (comb(wins, k) / comb(runs, k)).mean() for k in (2, 3, 4)},
    }


def real(calibration: dict) -> dict[str, dict[str, float]]:
    """Return the same statistics for each real run and each published model."""
    columns = {}
    for name, run in calibration["runs"].items():
        if "retail" in name:
            columns[name.removeprefix("tau2_retail_")] = {
                "calls per episode": run["tool_calls_per_episode"]["mean"],
                "sd of calls per episode": run["tool_calls_per_episode"]["sd"],
                "writes per episode": run["writes_per_episode"]["mean"],
                "write share": run["write_share"],
                "error rate": run["tool_error_rate"],
                "error rate of writes": run["error_rate_of_writes"],
                "episodes with an error": run["episodes_with_an_error"] / run["episodes"],
                "success given an error": run["success_given_an_error"],
                "success given none": run["success_given_no_error"],
                "success (pass^1)": run["success_rate"],
            }
    for name, passes in calibration["published_retail_pass_hat_1_to_4"].items():
        columns[name] = dict(zip(["success (pass^1)", "pass^2", "pass^3", "pass^4"], passes, strict=True))
    return columns


def retail() -> pd.DataFrame:
    ours, theirs = simulated(), real(json.loads(REAL_RUNS.read_text()))
    return pd.DataFrame({"simulated": ours, **theirs}).loc[list(ours)].reset_index(names="")


def steps(grounded: Grounded, episodes: int, arm: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Play episodes with one arm throughout, and return their steps and their final records.

    A step has its `episode`, whether it was `bad`, which no log shows, and whether the reviewer `objects` to it.
    """
    batch, parts = Batch(grounded, grounded.start(stream_key(seed, "calibration"), np.arange(episodes))), []
    batch.advance(batch.running)
    while len(slots := batch.running):
        reviewed = batch.copy(slots)
        reviewed.assign(np.arange(len(slots)), np.ones_like(slots), turns=1)
        objects = reviewed.records["objections"] > batch.records["objections"][slots]
        parts.append(pd.DataFrame({"episode": slots, "bad": batch.records["flawed"][slots], "objects": objects}))
        batch.assign(slots, np.full_like(slots, arm))
    return pd.concat(parts).sort_values("episode", kind="stable", ignore_index=True), batch.records


def only_omitted(grounded: Grounded, records: np.ndarray) -> np.ndarray:
    """Return whether each swe episode ended with no wrong change in a file, and hit no minefield."""
    clean = records["minefield_hits"] == 0
    for k, (task, state) in enumerate(zip(records["task"].tolist(), records["state"].tolist(), strict=True)):
        facts = grounded.tasks[task].true_facts(state)
        wrong = [fact for fact in facts if fact[0] == "edited" and ("sound", fact[1]) not in facts]
        clean[k] &= not wrong and ("stray_edit",) not in facts
    return clean


def swe_statistics(world: str, episodes: int, seed: int = 1) -> dict[str, float]:
    """Return the statistics of a swe world. They are of the unreviewed agent, unless their names say otherwise."""
    grounded = ground(sim.load_world(world))
    (rows, records), (reviewed, _) = (steps(grounded, episodes, arm, seed) for arm in (0, 1))
    before = rows.groupby("episode").shift(fill_value=False)
    later, failed = rows["episode"].duplicated(), grounded.results(records)["success"] == 0
    after_miss = before["bad"] & ~before["objects"]
    return {
        "calls, median": np.median(records["step"]),
        "calls, 90th percentile": np.quantile(records["step"], 0.9),
        "calls, mean": records["step"].mean(),
        "success": 1 - failed.mean(),
        "omissions among failures": only_omitted(grounded, records[failed]).mean(),
        "bad step after a bad one": rows["bad"][before["bad"]].mean(),
        "bad step after any other": rows["bad"][later & ~before["bad"]].mean(),
        "bad steps missed": 1 - rows["objects"][rows["bad"]].mean(),
        "bad steps missed straight after a miss": 1 - rows["objects"][rows["bad"] & after_miss].mean(),
        "good steps flagged": rows["objects"][~rows["bad"]].mean(),
        "shadow objections per call": rows["objects"].mean(),
        "objections per call, all reviewed": reviewed["objects"].mean(),
        "objections per episode, all reviewed": reviewed["objects"].sum() / episodes,
    }


def swe() -> pd.DataFrame:
    table = pd.DataFrame({name: swe_statistics(world, 20_000) for name, world in SWE_POOLS.items()})
    return table.assign(reference=pd.Series(SWE_REFERENCE)).reset_index(names="")


def swe_gains() -> pd.DataFrame:
    texts = sim.load_world("swe").candidates
    rules = {name: policies.rule(text) for name, text in texts.items()}
    table = pd.DataFrame({"candidate": list(texts), "rule": [f"`{text}`" for text in texts.values()]})
    for name, world in SWE_POOLS.items():
        truth = sim.truth(world, rules, episodes=100_000).to_frame()
        table[f"gain, {name}"], table[f"reviews, {name}"] = truth["gain"], truth["reviews"]
    return table


def swe_cost() -> pd.DataFrame:
    sim.simulate("swe:tasks=1", 1)  # compiles the kernel
    rows = []
    for tasks in (100, 2000):
        world, start = replace(sim.load_world("swe"), n_tasks=tasks), time.process_time()  # a copy is compiled afresh
        ground(world)
        ready = time.process_time()
        sim.simulate(world, 100_000, jobs=1)
        seconds = {"seconds to build": ready - start, "seconds per 100,000 episodes": time.process_time() - ready}
        rows.append({"tasks": tasks, **seconds})
    return pd.DataFrame(rows)

"""Statistics of the unreviewed retail agent, compared with those of real runs."""

import json
from pathlib import Path

import pandas as pd
from scipy.special import comb

import policies
import sim

REAL_RUNS = Path(__file__).resolve().parents[2] / "shared/reference/retail_calibration.json"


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

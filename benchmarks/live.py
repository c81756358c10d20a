"""The time that a live decision takes, compared with a bare SQLite commit of the same durability."""

import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pandas as pd

import policies
import sim
import stepin

EPISODES, STEPS = 200, 10


def _time_decisions(folder: Path) -> pd.DataFrame:
    """Return each kind of decision's mean time. The kinds are interleaved, so that disk noise affects all alike."""
    log = sim.simulate("retail", 2280)
    features = log.eligible_covariates.iloc[0].drop("step").to_dict()
    kinds = {
        "decide, control": {"propensity": 0},
        "decide, reviewed": {"propensity": 1},
        "decide, propensity 0.5": {},
        "decide, by a LightGBM router": {"router": policies.train(log, "lightgbm", cost=0.01, holdout=0)},
    }
    trials = {
        name: stepin.Trial(folder / f"{k}.db", lambda _: "approve", **kind)
        for k, (name, kind) in enumerate(kinds.items())
    }
    call = stepin.Call("refund", {"order": 17, "reason": "It arrived broken."})
    times = []
    with closing(sqlite3.connect(folder / "bare.db")) as bare:
        bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (text)")
        for _ in range(EPISODES):
            episodes = {name: trial.episode() for name, trial in trials.items()}
            for _ in range(STEPS):
                start = time.perf_counter()
                bare.execute("INSERT INTO rows VALUES (?)", (repr((call, features)),))
                bare.commit()
                times.append({"bare insert and commit": time.perf_counter() - start})
                for name, episode in episodes.items():
                    start = time.perf_counter()
                    episode.decide(call, features)
                    times[-1][name] = time.perf_counter() - start
    for trial in trials.values():
        trial.close()
    table = (1000 * pd.DataFrame(times)).agg(["mean"]).T.add_suffix(", ms").reset_index(names="")
    return table.assign(**{"times bare": table["mean, ms"] / table["mean, ms"].iloc[0]})


def decide() -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        return _time_decisions(Path(folder))

"""The accuracy and coverage of the estimators in each built-in world."""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import ope
import policies
import sim

WORLDS = ("retail", "phone", "coding", "tabular")
TRUTH_EPISODES = 2_280_000


def candidates(world: str) -> dict:
    return {name: policies.rule(text) for name, text in sim.load_world(world).candidates.items()}


def gains(world: str, episodes: int, estimator: str, seed: int = 0) -> pd.DataFrame:
    """Estimate each candidate's gain from one trial. Errors are clustered by episode, as the tasks are fixed."""
    log = sim.simulate(world, episodes, seed=seed, jobs=1)
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        return ope.evaluate(log, candidates(world), estimator=estimator, cluster="episode").to_frame()


def summary(world: str, trials: int) -> dict:
    """Return the error of `dr` on one large trial, and the coverage and error of `auto` on many small ones."""
    truth = sim.truth(world, candidates(world), episodes=TRUTH_EPISODES).to_frame().set_index("policy")
    large = gains(world, 30_000, "dr").set_index("policy")
    errors_off = (large["gain"] - truth["gain"]) / np.hypot(large["se"], truth["gain_se"])
    rows = pd.concat(Parallel(n_jobs=-1)(delayed(gains)(world, 2280, "auto", seed) for seed in range(1, trials + 1)))
    rows["truth"] = truth.loc[rows["policy"], "gain"].to_numpy()
    by_policy = rows.assign(covers=rows.eval("low <= truth <= high"), error=rows.eval("gain - truth")).groupby("policy")
    return {
        "world": world,
        "dr on 30,000: most errors off": errors_off.abs().max(),
        "auto: coverage": by_policy["covers"].mean().mean(),
        "least for a policy": by_policy["covers"].mean().min(),
        "largest bias": by_policy["error"].mean().abs().max(),
        "RMSE": np.sqrt((rows.eval("gain - truth") ** 2).mean()),
    }


def table(trials: int = 200) -> pd.DataFrame:
    return pd.DataFrame([summary(world, trials) for world in WORLDS])

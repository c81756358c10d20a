"""A benchmark of the choices that the default study makes, over many seeds."""

import warnings

import pandas as pd
from joblib import Parallel, delayed

import ope
from stepin.config import StudyConfig
from stepin.findings import ROUTER
from stepin.study import run_study


def one_study(seed: int) -> dict[str, float]:
    """Run the default study, and compare its choice and its intervals with the truth."""
    config = StudyConfig(seed=seed)
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        study = run_study(config, progress=lambda _: None)
    table, answer = study.findings.table.set_index("policy"), study.answer
    net = table["true_gain"] - config.cost * table["true_cost_review"]
    return {
        "true net gain of always": net["always"],
        "true net gain of the best written policy": net.drop(ROUTER).max(),
        "true net gain of the learned router": net[ROUTER],
        "true net gain of the chosen policy": net[answer.policy],
        "the router is chosen": answer.policy == ROUTER,
        "the choice is confirmed": answer.verdict == "confirmed",
        "the router's held-out interval covers its truth": table.eval("low <= true_gain <= high")[ROUTER],
        "the headline interval covers its truth": answer.low <= table.loc[answer.policy, "true_gain"] <= answer.high,
    }


def choice(seeds: int = 100) -> pd.DataFrame:
    """Average `one_study` over seeds."""
    results = pd.DataFrame(Parallel(n_jobs=-1)(delayed(one_study)(seed) for seed in range(seeds))).astype(float)
    return results.agg(["mean", "sem"]).T.reset_index(names="")

"""The standard errors that `stepin plan` predicts for each design, against trials that are really run."""

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.measuring import repeated
from policies.planning.design import design_for, split_test
from policies.planning.forecasts import BRANCHES, PER_CALL, REGIMES, SE_EPISODES, SPLIT_TEST
from policies.planning.plan import plan_from
from policies.planning.recommending import by_design
from stepin.planning import source_of

# The method was chosen on swe, retail and coding, with seeds below 10.
WORLDS = ("swe", "retail", "phone", "tabular:horizon=12")
PILOT_SEED = 500


def plain_gains(log: ope.Log, plan: policies.Plan) -> pd.DataFrame:
    """Analyse a split test without pooling: regress the outcome on the regime, with an intercept for each task."""
    data = pd.get_dummies(log.by_episode("regime"), dtype=float)[list(plan.candidates)]
    data, task = data.assign(outcome=log.outcomes("outcome")), log.by_episode("task")
    data -= data.groupby(task, observed=True).transform("mean")
    outcome, arms = data.pop("outcome").to_numpy(), data.to_numpy()
    gains, (squares,), *_ = np.linalg.lstsq(arms, outcome)
    variance = squares / (len(outcome) - task.nunique() - len(gains))
    return pd.DataFrame({"gain": gains, "se": np.sqrt(variance * np.diag(np.linalg.inv(arms.T @ arms)))})


def _trials(seed: int, world: str, plan: policies.Plan, designs: dict) -> dict:
    found = {}
    for (name, shadow), design in designs.items():
        log = sim.simulate(world, SE_EPISODES, seed=seed, design=design, jobs=1)
        if (name, shadow) == (SPLIT_TEST, False):
            found[name, shadow] = plain_gains(log, plan)
        else:
            found[name, shadow] = plan.evaluate(log, plan.candidates, cluster="episode", shadow=shadow, jobs=1).table
    return {key: table[["gain", "se"]].to_numpy() for key, table in found.items()}


def standard_errors(count: int = 30) -> pd.DataFrame:
    """Set the predictions from a world, and from each kind of pilot, against the errors of `count` trials."""
    rows = []
    for world in WORLDS:
        plan = plan_from({"candidates": dict(sim.load_world(world).candidates), "cluster": "episode"})
        pilot = sim.simulate(world, SE_EPISODES, seed=PILOT_SEED)
        with_regimes = sim.simulate(world, SE_EPISODES, seed=PILOT_SEED + 1, design=policies.design(plan.candidates))
        sources = {"from the world": source_of(world)[0], "per-call pilot": pilot, "regime pilot": with_regimes}
        predicted = {
            name: by_design(policies.size_trial(source, plan, 0.1).designs).set_index(["design", "shadow"])["se"]
            for name, source in sources.items()
        }
        designs = {}
        for name, shadow in predicted["per-call pilot"].drop(BRANCHES, level="design").index:
            designs[name, shadow] = {
                PER_CALL: None,
                REGIMES: design_for(plan.candidates, plan.baseline, pilot, shadow=shadow),
                SPLIT_TEST: split_test(plan.candidates, plan.baseline),
            }[name]
        for (name, shadow), results in repeated(_trials, count, world, plan, designs).items():
            gains, errors = np.stack(list(results)).T  # each has shape [candidates, trials]
            reported = np.sqrt(np.nanmean(errors**2))
            row = {"world": world, "design": name, "verdicts": "yes" if shadow else "no"}
            row |= {"real sd": np.sqrt(gains.var(axis=1, ddof=1).mean()), "reported se": reported}
            rows.append(row | {source: se.get((name, shadow), np.nan) / reported for source, se in predicted.items()})
    return pd.DataFrame(rows)

"""Benchmarks of routers that read the text of an agent's calls."""

import time

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import ope
import policies
import sim
from benchmarks import shared_data
from benchmarks.measuring import median_seconds, repeated
from tests.routing_logs import REVIEW_COST, command_log, command_net_gain, commands

HELD_OUT_KINDS = range(1, 16, 2)  # the learners were tuned on the other eight
CATCHES, FALSE_ALARMS = 0.71, 0.07  # the best of 20 model judges in AgentProcessBench
TAU_TEXT = ["arguments", "first_user", "last_user", "last_agent", "last_result"]


def _dangerous(seed: int, danger: float, kinds: range, learners: tuple[str, ...]) -> dict[str, float]:
    rows = command_log(40_000, seed, danger=danger, kinds=kinds)
    fresh, is_dangerous = commands(40_000, seed + 500, danger=danger, kinds=kinds)
    log, reviewed = ope.read_log(rows), {}
    for name in learners:
        reviewed[name] = policies.train(log, name, cost=REVIEW_COST, holdout=0).probabilities(fresh)[:, 1]
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"[^\s/]+")
    verdicts = make_pipeline(words, LogisticRegression(C=30, max_iter=300)).fit(rows["command"], rows["shadow_verdict"])
    reviewed["TF-IDF of the verdicts"] = 1.0 * (verdicts.predict_proba(fresh["command"])[:, 1] > 0.1)
    reviewed["always"] = np.ones(len(fresh))
    best = command_net_gain(1.0 * is_dangerous, fresh, is_dangerous)
    return {name: command_net_gain(each, fresh, is_dangerous) / best for name, each in reviewed.items()}


def dangerous_commands(count: int = 6, kinds: range = HELD_OUT_KINDS) -> pd.DataFrame:
    """Measure each learner's share of the best net gain, where only its text shows that a command is dangerous."""
    rows = []
    for danger in (0.01, 0.02):
        shares = repeated(_dangerous, count, danger, kinds, ("tree", "lightgbm", "torch"))
        cells = {name: f"{each.mean():.0%} ({each.min():.0%})" for name, each in shares.items()}
        rows.append({"dangerous": f"{danger:.0%}", **cells})
    return pd.DataFrame(rows)


def _tau(seed: int, budget_share: float) -> dict[str, float]:
    """Log one trial on the real calls, and return the gains on held-out tasks at a share of "review writes"'s budget.

    An episode is clean if none of its writes departs from the gold actions. The reviewer is simulated, and a write that
    it rightly blocks is taken to be mended.
    """
    calls = (
        shared_data.read("calls_tau").query("domain != 'telecom' and post_label != 'no_call'").reset_index(drop=True)
    )
    calls["task"] = calls["domain"] + "/" + calls["task"].str.split("/").str[-1]
    rng, is_bad = np.random.default_rng(seed), (calls["post_label"] == "write_off_gold").to_numpy()
    blocks = rng.random(len(calls)) < np.where(is_bad, CATCHES, FALSE_ALARMS)
    assigned = rng.integers(2, size=len(calls))
    clean = ~pd.Series(is_bad & ~(blocks & (assigned == 1))).groupby(calls["episode"]).transform("any")
    rows = calls[["episode", "step", "task", "tool", "write", "user_turns", *TAU_TEXT]].assign(
        assigned=assigned, propensity=0.5, shadow_verdict=np.where(blocks, "block", "approve"), outcome=1.0 * clean
    )
    tasks, episodes = calls["task"].unique(), calls["episode"].nunique()
    fold = calls["task"].map(dict(zip(rng.permutation(tasks), np.arange(len(tasks)) % 4, strict=True)))
    reviewed = pd.DataFrame(0.0, calls.index, ["with text", "without text"])
    for k in range(4):
        training = rows[fold != k]
        budget = budget_share * training["write"].sum() / training["episode"].nunique()
        for name, dropped in (("with text", []), ("without text", TAU_TEXT)):
            router = policies.train(ope.read_log(training.drop(columns=dropped)), "lightgbm", budget=budget, holdout=0)
            reviewed.loc[fold == k, name] = router.probabilities(rows[fold == k])[:, 1]

    def gain(probability: np.ndarray) -> float:
        by_episode = pd.Series(1 - is_bad * (1 - CATCHES * probability)).groupby(calls["episode"]).prod()
        return float(by_episode.mean() - 1 + pd.Series(is_bad).groupby(calls["episode"]).any().mean())

    found = {}
    for name, probability in reviewed.items():
        found |= {f"{name}: gain": gain(probability.to_numpy()), f"{name}: reviews": probability.sum() / episodes}
    # The rule is thinned at random to the reviews that the router with text really made.
    thinned = min(1.0, reviewed["with text"].sum() / calls["write"].sum()) * calls["write"].to_numpy()
    return found | {"writes: gain": gain(thinned), "writes: reviews": thinned.sum() / episodes}


def tau_calls(count: int = 6) -> pd.DataFrame:
    """Compare a router that reads real calls with "review writes", at the same number of reviews."""
    rows = []
    for share in (1.0, 0.5, 0.25):
        found = repeated(_tau, count, share)
        lead = found["with text: gain"] - found["writes: gain"]
        rows.append(
            {"budget": f"{share:.0%}", **found.mean(), "lead over writes": f"{lead.mean():+.3f} ({lead.sem():.3f})"}
        )
    return pd.DataFrame(rows)


def speed() -> pd.DataFrame:
    """Time training on 100,000 rows with and without text, and one live decision."""
    shell = command_log(100_000, 0)
    shell["tool"] = shell["command"].str.split().str[0]
    tables = {
        "retail": (sim.simulate("retail", 13_500, jobs=1, text=True).to_frame(), "call"),
        "shell": (shell, "command"),
    }
    rows = []
    for name, (table, text) in tables.items():
        for learner in ("tree", "lightgbm"):
            logs = {"without text, s": table.drop(columns=text), "with text, s": table}
            router = policies.train(ope.read_log(table), learner, cost=REVIEW_COST)
            fresh = {
                key: [ope.read_log(each) for _ in range(3)] for key, each in logs.items()
            }  # a log keeps its models
            runs = {
                key: lambda each=each, learner=learner: policies.train(each.pop(), learner, cost=REVIEW_COST)
                for key, each in fresh.items()
            }
            calls, times = table[list(router.features)].head(1000).to_dict("records"), []
            for call in map(lambda row: pd.DataFrame([row]), calls):  # noqa: C417
                start = time.perf_counter()
                router.probabilities(call)
                times.append(1000 * (time.perf_counter() - start))
            rows.append({"log": name, "learner": learner, **median_seconds(runs), "one decision, ms": np.median(times)})
    return pd.DataFrame(rows)

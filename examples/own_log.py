"""Learn a review rule from a table of your own. A toy agent generates the table here."""

import numpy as np
import pandas as pd

import ope
import policies

rng = np.random.default_rng(0)
calls = pd.DataFrame({"run": np.arange(12_000) // 3, "step": np.arange(12_000) % 3})
calls["action"] = rng.choice(["search", "refund", "reply"], len(calls))
calls["propensity"] = 0.5
calls["reviewed"] = rng.random(len(calls)) < calls["propensity"]

# One refund in three is a mistake, which makes its run fail unless it is reviewed. Some runs fail anyway.
mistake = (calls["action"] == "refund") & (rng.random(len(calls)) < 1 / 3) & ~calls["reviewed"]
mishap = rng.random(len(calls)) < 0.05
calls["outcome"] = ~(mistake | mishap).groupby(calls["run"]).transform("any")

log = ope.read_log(calls, map={"run": "episode", "reviewed": "assigned"})
print(ope.effects(log, by="action"), end="\n\n")
print(ope.evaluate(log, {"refunds": policies.rule("action == 'refund'")}), end="\n\n")

router = policies.train(log, cost=0.03)
print(f"Review when {router}")

"""dr on one log of 30,000 retail episodes, beside the truth."""

import numpy as np
import pandas as pd

import ope
import policies
import sim


def large_log() -> pd.DataFrame:
    rules = {name: policies.rule(text) for name, text in sim.load_world("retail").candidates.items()}
    log, truth = sim.simulate("retail", 30_000), sim.truth("retail", rules).to_frame()
    table = truth[["policy"]].assign(**{"true gain": truth["gain"]})
    for label, shadow in (("with verdicts", "auto"), ("without", "off")):
        result = ope.evaluate(log, rules, estimator="dr", cluster="episode", shadow=shadow).to_frame()
        errors = (result["gain"] - truth["gain"]) / np.hypot(result["se"], truth["gain_se"])
        table[f"dr {label}"] = [f"{gain:.3f} ({se:.3f})" for gain, se in zip(result["gain"], result["se"], strict=True)]
        table[f"errors off, {label}"] = errors.map("{:+.1f}".format)
    return table

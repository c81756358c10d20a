"""Simulators for testing estimators and learners. One has linear blips, and two are built so that a linear model fails.

Each returns a log as a DataFrame. `decide` replaces the logging policy. `power` is the probability that an objection
takes effect, so at 0 no review does anything. `approval_effect` breaks the shadow assumption. Logs with the same
`task_seed` share their tasks.
"""

import numpy as np
import pandas as pd

LEDGER_RULES = {
    "always": "always",
    "postings": "entry == 'post'",
    "queries": "entry == 'query'",
    "changes": "entry != 'query'",
    "busy": "load > 0.5",
    "very busy": "load > 0.8",
    "early": "step < 3",
    "late changes": "step >= 3 and entry != 'query'",
    "foreign": "foreign == 1",
}

RELAY_RULES = {
    "always": "always",
    "uplinks": "link == 'up'",
    "side links": "link == 'side'",
    "noisy": "noise > 0",
    "extremes": "noise > 1 or noise < -1",
    "mismatched": "(noise > 0 and heat < 0) or (noise < 0 and heat > 0)",
    "first two": "step < 2",
    "after a fault": "faults >= 1",
    "until stopped": "stops == 0",
}


def _start(episodes, seed, tasks, task_seed):
    rng = np.random.default_rng(seed)
    task = np.arange(episodes) % (tasks or episodes)
    ease = (rng if task_seed is None else np.random.default_rng(task_seed)).normal(size=task.max() + 1)[task]
    return rng, task, ease


def _rows(live, task, features, propensity, assigned, verdict, **results):
    columns = {"episode": np.arange(len(task)), "task": task, **features, "propensity": propensity}
    columns |= {"assigned": assigned.astype(int), "shadow_verdict": verdict, **results}
    return pd.DataFrame(columns)[live]


def _log(steps, tasks, outcome):
    log = pd.concat(steps, ignore_index=True)
    return log.assign(outcome=outcome[log["episode"]]).drop(columns=["task"] if tasks is None else [])


def ledger(episodes, seed, *, decide=None, tasks=None, task_seed=None, power=1.0, approval_effect=0.0):
    """Four to eight entries add up to a continuous score. Features are drawn afresh, and effects add."""
    rng, task, ease = _start(episodes, seed, tasks, task_seed)
    length, score, steps = rng.integers(4, 9, episodes), 0.25 * ease + rng.normal(0, 0.2, episodes), []
    for step in range(8):
        live, entry = step < length, rng.choice(3, episodes, p=[0.5, 0.3, 0.2])
        features = {
            "step": np.full(episodes, step),
            "entry": pd.Categorical.from_codes(entry, ["query", "post", "void"]),
            "load": rng.random(episodes).round(2),
            "foreign": (rng.random(episodes) < 0.25).astype(int),
        }
        draw = rng.random(episodes)
        wrong = draw < 0.02 + 0.12 * (entry > 0) + 0.15 * features["load"] + 0.08 * features["foreign"]
        needless = draw > 0.95
        propensity = np.where(entry == 0, 0.4, 0.6) if decide is None else decide(features) * 1.0
        assigned = rng.random(episodes) < propensity
        acted = assigned & (rng.random(episodes) < power)
        result = -0.25 * (wrong & ~acted) - 0.1 * (needless & acted) + rng.normal(0, 0.1, episodes)
        score += live * (result + approval_effect * (assigned & ~wrong & ~needless))
        verdict = pd.Categorical.from_codes(wrong + 2 * needless, ["approve", "replace", "block"])
        steps.append(_rows(live, task, features, propensity, assigned, verdict, proximal=result))
    return _log(steps, tasks, score)


def ledger_gain_of_always(approval_effect=0.0):
    """Return the true gain. Of six entries on average, 17.5% are corrected, 5% wrongly blocked, the rest approved."""
    return 6 * (0.175 * 0.25 - 0.05 * 0.1 + 0.775 * approval_effect)


def relay(episodes, seed, *, decide=None, tasks=None, task_seed=None, power=1.0, approval_effect=0.0):
    """Up to seven hops and a logistic probability of success.

    Faults follow an exclusive-or of two features and breed more faults. Stopping a call works only at moderate
    noise, and every stop after the first does harm, so blips depend on thresholds and on earlier reviews.
    """
    rng, task, ease = _start(episodes, seed, tasks, task_seed)
    length, steps = rng.integers(4, 8, episodes), []
    faults, stops, approvals = np.zeros((3, episodes))
    for step in range(7):
        live, link = step < length, rng.choice(3, episodes, p=[0.4, 0.4, 0.2])
        noise, heat = rng.normal(size=(2, episodes)).round(2)
        features = {
            "step": np.full(episodes, step),
            "link": pd.Categorical.from_codes(link, ["up", "down", "side"]),
            "noise": noise,
            "heat": heat,
            "faults": faults.copy(),
            "stops": stops.copy(),
        }
        log_odds = -3.0 + 1.8 * (noise * heat < 0) + 0.8 * (link == 0) + 0.5 * (faults > 0) - 0.4 * ease
        faulty = rng.random(episodes) < 1 / (1 + np.exp(-log_odds))
        objects = rng.random(episodes) < np.where(faulty, 0.85, 0.06)
        propensity = np.full(episodes, 0.5) if decide is None else decide(features) * 1.0
        assigned = rng.random(episodes) < propensity
        stopped = live & assigned & objects & (rng.random(episodes) < power)
        harmed = live & faulty & ~(stopped & (np.abs(noise) < 1.2))
        faults, stops, approvals = faults + harmed, stops + stopped, approvals + (live & assigned & ~objects)
        verdict = pd.Categorical.from_codes(objects * 1, ["approve", "block"])
        steps.append(_rows(live, task, features, propensity, assigned, verdict, proximal=1 - harmed))
    log_odds = 1.5 + 0.7 * ease - 1.4 * faults - 0.6 * np.maximum(stops - 1, 0) + approval_effect * approvals
    return _log(steps, tasks, (rng.random(episodes) < 1 / (1 + np.exp(-log_odds))).astype(int))


def chain(episodes, seed, *, decide=None):
    """Six links, each of which breaks seven times in ten unless it is reviewed. One break loses the episode.

    When later links are reviewed at random, reviewing the first is nearly worthless. Reviewing them all pays.
    """
    rng, task, _ = _start(episodes, seed, None, None)
    whole, steps = np.ones(episodes, dtype=bool), []
    for step in range(6):
        features = {"step": np.full(episodes, step), "whole": whole * 1, "noise": rng.random(episodes).round(2)}
        propensity = np.full(episodes, 0.5) if decide is None else decide(features) * 1.0
        assigned, breaks = rng.random(episodes) < propensity, rng.random(episodes) < 0.7
        verdict = pd.Categorical.from_codes(breaks * 1, ["approve", "replace"])
        steps.append(_rows(np.ones(episodes, dtype=bool), task, features, propensity, assigned, verdict))
        whole = whole & (assigned | ~breaks)
    return _log(steps, None, whole * 1)

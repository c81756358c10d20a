"""The true net gain of a policy, in the built-in worlds and in the tests' independent simulators."""

import functools

import numpy as np
import pandas as pd

import ope
import policies
import sim
from ope.policy import remembers
from sim.grounding.grounded import ground
from sim.running.batch import routing
from sim.running.exact import graph_of
from tests.generators import helpdesk
from tests.trial_worlds import chain, ledger, relay

ROLLOUTS = 45_600
COSTS = {
    "tabular": 0.02,
    "retail": 0.01,
    "phone": 0.01,
    "coding": 0.01,
    "helpdesk": 0.02,
    "ledger": 0.03,
    "relay": 0.02,
}
OUTSIDE = {"helpdesk": helpdesk, "ledger": ledger, "relay": relay, "chain": chain}


def log_of(world: str, episodes: int, seed: int) -> ope.Log:
    if world in OUTSIDE:
        return ope.read_log(OUTSIDE[world](episodes, seed).drop(columns="reviews", errors="ignore"))
    return sim.simulate(world, episodes, seed=seed, jobs=1)


def costs_of(world: str) -> list[float]:
    prices = [1.0] if world in OUTSIDE else [treatment.cost for treatment in sim.load_world(world).treatments]
    return [COSTS[world] * price for price in prices]


def deployed(world: str, policy: ope.Policy, episodes: int = ROLLOUTS) -> np.ndarray:
    """Return the mean outcome, reviews and price of reviews per episode. Policies share common random numbers."""
    if world in OUTSIDE:
        steps = []

        def decide(features: dict) -> np.ndarray:
            steps.append(pd.DataFrame(features).assign(episode=np.arange(episodes)))
            return policy.probabilities(pd.concat(steps) if remembers(policy) else steps[-1])[-episodes:, 1]

        rows = OUTSIDE[world](episodes, 1, decide=decide)
        return np.array([rows.groupby("episode")["outcome"].last().mean(), *[rows["assigned"].sum() / episodes] * 2])
    if world == "tabular" and not remembers(policy):
        graph = graph_of(grounded := ground(sim.load_world(world)))
        probabilities = graph.probabilities(grounded, routing(grounded, policy, None))
        return np.array([graph.value(probabilities, "outcome"), *[graph.draws(probabilities)[1]] * 2])
    return sim.rollout(world, policy, episodes, jobs=1)[["outcome", "reviews", "cost_review"]].mean().to_numpy()


@functools.cache  # every net gain needs it, and it simulates 45,600 episodes
def unaided(world: str) -> float:
    """Return the mean outcome with no reviews."""
    return deployed(world, policies.rule("never"))[0]


def net_gain(world: str, policy: ope.Policy, cost: float | None = None) -> float:
    value, _, spent = deployed(world, policy)
    return value - unaided(world) - (cost or COSTS[world]) * spent

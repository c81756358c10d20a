"""Benchmarks of trained routers, against the best router of their class and against simpler policies."""

import time
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.decisions import NULL, looks, split_log
from benchmarks.deployment import COSTS, costs_of, deployed, log_of, net_gain, unaided
from benchmarks.measuring import repeated
from benchmarks.peers.environments import run
from policies.learning.cross_fitting import CrossFitting
from policies.learning.learners import learner_named
from policies.learning.objective import Objective
from policies.learning.preparation import Preparation
from policies.learning.training import ITERATIONS
from policies.rules.branching import either
from policies.rules.conditions import Constant, Feature, OneOf, Order, negation
from policies.rules.rule import Rule
from sim.grounding.grounded import ground
from sim.running.exact import graph_of

EPISODES, MANY = 2280, 1_000_000
WRITES = {"retail": "write == 1", "phone": "write == 1", "helpdesk": "kind != 'look up'", "ledger": "entry != 'query'"}
RISK = {"helpdesk": "size", "ledger": "load", "relay": "noise"}


def best_tabular_tree() -> float:
    """Return the best net gain of any tree of depth 2 in the tabular world, by solving every such tree exactly."""
    grounded = ground(sim.load_world("tabular"))
    graph, features = graph_of(grounded), grounded.features
    frames = [features.frame(layer.states.records["features"], features.logged) for layer in graph.layers]
    rows = pd.concat(frames, ignore_index=True)
    sides = [(rows["tool"] == tool).to_numpy() for tool in rows["tool"].unique()]
    sides += [
        (rows[name] >= cut).to_numpy() for name in ("step", "risk", "damage") for cut in np.unique(rows[name])[1:]
    ]
    stumps = np.array([np.zeros(len(rows), bool), np.ones(len(rows), bool), *sides, *np.invert(sides)])
    trees = np.unique([np.where(root, yes, no) for root in sides for yes in stumps for no in stumps], axis=0)
    ends, nets = np.cumsum([len(frame) for frame in frames])[:-1], []
    for tree in trees:
        probabilities = [np.eye(2)[part * 1] for part in np.split(tree, ends)]
        nets.append(graph.value(probabilities, "outcome") - COSTS["tabular"] * graph.draws(probabilities)[1])
    return max(nets) - unaided("tabular")


def references(world: str) -> dict[str, float]:
    """Return each learner's best net gain: exact in the tabular world, and elsewhere from a million episodes."""
    if world == "tabular":
        return {"tree": best_tabular_tree(), "lightgbm": net_gain(world, sim.best_router(world, COSTS[world]))}
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        log, costs = log_of(world, MANY, 0), np.array(costs_of(world))
        setup = CrossFitting.of(log, Objective.of(log, None, costs_of(world)), None, None, "auto")
        (data,), _ = Preparation(setup, with_folds=False).training_sets(ITERATIONS)
    learners = {name: learner_named(name, 2, 0) for name in ("tree", "lightgbm")}
    return {name: net_gain(world, learn(data).model(costs, costs, 0.0)) for name, learn in learners.items()}


def risk_threshold(world: str, log: ope.Log) -> ope.Policy:
    """Return the threshold on the risk score that does best on the log, by the default estimator."""
    name = RISK.get(world, "risk")
    rules = {
        str(cut): policies.rule(f"{name} > {cut}")
        for cut in log.eligible_covariates[name].quantile([0.2, 0.4, 0.6, 0.8])
    }
    result = ope.evaluate(log, rules)
    return rules[max(rules, key=lambda cut: result.net_gain(cut, costs_of(world)).value)]


def econml_tree(world: str, log: ope.Log) -> ope.Policy:
    """Fit DRPolicyTree, at depth 2 with default models, to the randomized rows' outcomes less their own costs."""
    rows = log.randomized
    inputs = pd.get_dummies(log.covariates[rows], prefix_sep="=", dtype=float)
    net = log.outcomes("outcome")[log.episode_of_row[rows]] - np.append(0, costs_of(world))[log.arm[rows]]
    tree = run("econml", "policy_tree", x=inputs.to_numpy(), arm=log.arm[rows], y=net, group=log.episode_of_row[rows])

    def where(arm: int, node: int = 0) -> object:
        if tree["left"][node] < 0:
            return Constant(tree["arm"][node] == arm)
        name, _, level = inputs.columns[tree["feature"][node]].partition("=")
        test = OneOf(Feature(name), (level,)) if level else Order(Feature(name), ">", tree["threshold"][node])
        return either(test, negation(test), where(arm, tree["right"][node]), where(arm, tree["left"][node]))

    return Rule.of((where(arm), arm) for arm in range(1, log.n_arms))


def _means(trial: object, count: int, worlds: object) -> pd.DataFrame:
    """Repeat the trial in each world, and format each result as its mean and standard error."""
    rows = []
    for world in worlds:
        found = repeated(trial, count, world).astype(float)
        rows.append({"world": world} | {name: f"{c.mean():.3f} ({c.sem():.3f})" for name, c in found.items()})
    return pd.DataFrame(rows)


def against_the_best(count: int = 20, worlds: object = COSTS) -> pd.DataFrame:
    """Measure the share of the best possible net gain that each learner reaches."""

    def trial(seed: int, world: str) -> dict:
        log, row = log_of(world, EPISODES, seed), {}
        for learner in ("tree", "lightgbm"):
            router = policies.train(log, learner, cost=costs_of(world))
            value, _, spent = deployed(world, router)
            gain, held = value - unaided(world), router.held_out
            row |= {learner: gain - COSTS[world] * spent, f"{learner} covers": held.low <= gain <= held.high}
        return row

    rows = []
    for world in worlds:
        found, row = repeated(trial, count, world).mean(), {"world": world}
        for name, best in references(world).items():
            row |= {name: found[name], f"best {name}": best, f"{name}'s share": f"{found[name] / best:.0%}"}
        rows.append(row)
        print(f"{world}: the reported gain's interval covers {found.filter(like='covers').mean():.0%} of the time")
    return pd.DataFrame(rows)


def beside_others(count: int = 8, worlds: object = COSTS) -> pd.DataFrame:
    """Measure the true net gains of the other learners, of EconML's tree, and of simple rules."""
    return _ours(count, worlds).merge(_simpler(count * 3 // 4, worlds))


def _ours(count: int, worlds: object) -> pd.DataFrame:
    def trial(seed: int, world: str) -> dict:
        log, costs = log_of(world, EPISODES, seed), costs_of(world)
        found = {name: policies.train(log, name, cost=costs, holdout=0) for name in ("torch", "recurrent")}
        found["tree, no verdicts"] = policies.train(log, cost=costs, holdout=0, shadow="off")
        found["lightgbm, no verdicts"] = policies.train(log, "lightgbm", cost=costs, holdout=0, shadow="off")
        return {name: net_gain(world, policy) for name, policy in found.items()}

    return _means(trial, count, worlds)


def _simpler(count: int, worlds: object) -> pd.DataFrame:
    def trial(seed: int, world: str) -> dict:
        log = log_of(world, EPISODES, seed)
        found = {"risk threshold": risk_threshold(world, log), "DRPolicyTree": econml_tree(world, log)}
        return {name: net_gain(world, policy) for name, policy in found.items()}

    fixed = {"always": dict.fromkeys(COSTS, "always"), "writes": WRITES}
    return _means(trial, count, worlds).assign(
        **{
            name: [net_gain(w, policies.rule(texts[w])) if w in texts else np.nan for w in worlds]
            for name, texts in fixed.items()
        }
    )


def budgets(count: int = 20) -> pd.DataFrame:
    """Measure the reviews that deployed routers make, as a multiple of their budget."""

    def trial(seed: int, world: str, budget: float, shadow: str) -> dict:
        log = log_of(world, EPISODES, seed)
        routers = {
            name: policies.train(log, name, budget=budget, holdout=0, shadow=shadow) for name in ("tree", "lightgbm")
        }
        return {name: deployed(world, router)[1] / budget for name, router in routers.items()}

    rows = []
    for world, budget, verdicts in (
        ("tabular", 2, "yes"),
        ("retail", 1, "yes"),
        ("retail", 1, "no"),
        ("phone", 1, "yes"),
        ("coding", 0.5, "none"),
    ):
        used = repeated(trial, count, world, budget, "off" if verdicts == "no" else "auto").to_numpy()
        shares = {"within 5%": (abs(used - 1) <= 0.05).mean(), "over by more than 5%": (used > 1.05).mean()}
        rows.append(
            {"world": world, "budget": f"{budget:g}", "verdicts": verdicts, "mean": used.mean()}
            | {name: f"{share:.0%}" for name, share in shares.items()}
            | {"most": used.max()}
        )
    return pd.DataFrame(rows)


def iteration(count: int = 20) -> pd.DataFrame:
    """Measure what policy iteration adds, in a world where reviews help only in combination."""

    def trial(seed: int, world: str) -> dict:
        log = log_of(world, EPISODES, seed)
        return {
            f"{learner}, {name}": net_gain(world, policies.train(log, learner, cost=0.13, holdout=0, **rounds), 0.13)
            for learner in ("tree", "lightgbm")
            for name, rounds in (("one step", {"iterations": 0}), ("iterated", {}))
        }

    return _means(trial, count, ["chain"])


def no_effect(count: int = 150) -> pd.DataFrame:
    """Measure reported gains and false confirmations when reviews do nothing, so every true gain is 0."""

    def trial(seed: int, world: str) -> dict:
        router = policies.train(sim.simulate(world, EPISODES, seed=seed, jobs=1), ("tree", "lightgbm")[seed % 2])
        held, acts = router.held_out, bool(router.probabilities(log_of(world, 200, 0).covariates)[:, 1].any())
        verdict = acts and looks(split_log(world, router, EPISODES, seed + count), router, range(228, 2281, 228))
        missed = held.low is not None and not held.low <= 0 <= held.high
        return {
            "reported gain": held.gain,
            "misses 0": missed,
            "confirmed": verdict == "confirmed",
        }

    return _means(trial, count, [NULL]).drop(columns="world")


def speed() -> pd.DataFrame:
    """Time each learner's training, and one live decision."""
    rows, first = [], log_of("retail", EPISODES, 0)
    live = pd.DataFrame([first.eligible_covariates.iloc[0].to_dict() | {"episode": 0}])
    policies.train(first, "torch", holdout=0)  # so that imports and compilation are not timed
    for learner, depth in (("tree", 2), ("tree", 3), ("lightgbm", 2), ("torch", 2), ("recurrent", 2)):
        start = time.perf_counter()
        router = policies.train(replace(first), learner, cost=0.01, depth=depth)
        seconds, times = time.perf_counter() - start, []
        for _ in range(1000):
            start = time.perf_counter()
            router.probabilities(live)
            times.append(time.perf_counter() - start)
        name = f"tree, depth {depth}" if learner == "tree" else learner
        rows.append({"learner": name, "training, s": seconds, "one decision, ms": 1000 * np.median(times)})
    return pd.DataFrame(rows)

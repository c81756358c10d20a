"""Benchmarks of planning, selection and confirmation, in worlds whose truth is known."""

import itertools
import warnings

import numpy as np
import pandas as pd

import ope
import policies
import sim
from benchmarks.measuring import repeated
from policies.planning.plan import plan_from
from stepin.planning import fresh_batches, source_of

# Review does nothing here.
NULL = "tabular:effect=0,noise=0.3"
WRITES = {name: sim.load_world("retail").candidates[name] for name in ("writes", "item changes", "risky writes")}


def split_log(world: str, policy: ope.Policy, episodes: int, seed: int) -> ope.Log:
    """Simulate an A/B test in which each whole episode follows either the policy or "never"."""
    ours = np.random.default_rng(seed).random(episodes) < 0.5
    parts = [
        rows[(ours == (name == "new"))[rows["episode"].astype(int)]].assign(policy=name)
        for name, each in (("new", policy), ("old", policies.rule("never")))
        for rows in [sim.simulate(world, episodes, seed=seed, policy=each, jobs=1).to_frame()]
    ]
    return ope.read_log(pd.concat(parts, ignore_index=True))


def looks(log: ope.Log, policy: ope.Policy, sizes: range) -> str:
    """Run `confirm` at each size in turn until it says to stop, and return its last verdict."""
    for size in sizes:
        result = policies.confirm(policy, log.select(np.arange(log.n_episodes) < size))
        if result.stop:
            break
    return result.verdict


def false_confirmations() -> pd.DataFrame:
    """Measure how often a policy with no true gain is confirmed or refuted, under repeated looks."""
    policy = policies.rule("risk > 0.5")
    reads = policies.rule("write == 0")
    truth = sim.truth("retail", {"p": reads}, episodes=10_000_000).to_frame().iloc[0]

    def paired(seed: int) -> dict:
        """Paired rollouts in the null world never differ, so this uses a retail rule with its true gain removed."""
        rollout, _ = fresh_batches("retail", 2280, seed, 0.0)

        def shifted(each: ope.Policy) -> object:
            return (rows.assign(outcome=rows["outcome"] - truth["gain"] * (each is reads)) for rows in rollout(each))

        # The tasks are fixed here, so intervals clustered by task would be wider than the test needs.
        result = policies.confirm(reads, shifted, against={"never": policies.rule("never")}, cluster="episode")
        return {"verdict": result.verdict}

    kinds = {
        "paired rollouts": (paired, 1000),
        "A/B log": (lambda s: {"verdict": looks(split_log(NULL, policy, 2280, s), policy, range(228, 2281, 228))}, 400),
        "randomized log": (
            lambda s: {"verdict": looks(sim.simulate(NULL, 2280, seed=s, jobs=1), policy, range(456, 2281, 456))},
            150,
        ),
    }
    rows = []
    for name, (trial, count) in kinds.items():
        verdicts = repeated(trial, count)["verdict"]
        shares = {verdict: (verdicts == verdict).mean() for verdict in ("confirmed", "refuted")}
        rows.append({"episodes from": name, "trials": count, **shares})
    return pd.DataFrame(rows)


def fifty_rules() -> dict[str, str]:
    parts = [f"risk {sign} {cut}" for sign in "<>" for cut in (0.25, 0.5, 0.75)] + ["damage == 0", "damage >= 1"]
    others = [f"step {sign} {cut}" for sign in ("<", ">=") for cut in (2, 3, 4)] + ["tool != 'cut'"]
    return {text: text for text in [f"{a} or {b}" for a, b in itertools.product(parts, others)][:50]}


def winners_curse(count: int = 500) -> pd.DataFrame:
    """Measure the bias of the gain that `select` reports for the best of fifty useless rules."""

    def trial(seed: int) -> dict:
        plan = plan_from({"candidates": fifty_rules(), "estimator": "dr"})
        table = policies.select(sim.simulate(NULL, 2280, seed=seed, plan=plan, jobs=1), plan).to_frame()
        leader = table.dropna(subset="gain").iloc[0]
        return {
            "the leader's gain in the search": leader["utility"],
            "its reported gain": leader["gain"],
            "whose interval covers 0": leader["low"] <= 0 <= leader["high"],
            "the baseline is kept": not table["chosen"].any(),
        }

    return repeated(trial, count).astype(float).agg(["mean", "sem"]).T.reset_index(names="")


def power(count: int = 300) -> pd.DataFrame:
    """Measure the power of trials of the size that `size_trial` recommends."""
    rows = []
    for world, text in (("retail", "tool in ['cancel', 'return']"), ("phone", "risk > 0.45"), ("coding", "risk > 0.3")):
        named, plan = {"p": policies.rule(text)}, plan_from({"candidates": {"p": text}, "cluster": "episode"})
        gain = sim.truth(world, named, episodes=2_280_000).to_frame().loc[0, "gain"]
        episodes = int(policies.size_trial(source_of(world)[0], plan, gain).to_frame().loc[0, "episodes"])
        piloted = policies.size_trial(sim.simulate(world, 2280), plan, gain).to_frame().loc[0, "episodes"]

        def trial(seed: int, world: str, named: dict, episodes: int) -> dict:
            log = source_of(world)[0](episodes, seed, None)
            return {"shown": ope.evaluate(log, named, cluster="episode").to_frame().loc[0, "low"] > 0}

        shown = repeated(trial, count, world, named, episodes)["shown"].mean()
        sizes = {"episodes for power 0.8": episodes, "from a pilot": int(piloted)}
        rows.append({"world": world, "policy": f"`{text}`", "true gain": gain, **sizes, "simulated power": shown})
    return pd.DataFrame(rows)


def designs(count: int = 100) -> pd.DataFrame:
    """Measure what a designed logging policy saves, against uniform propensities."""
    rows, default = [], sim.load_world("retail").candidates
    for name, texts, estimator, shadow in (
        ("three rules on writes", WRITES, "dr", "off"),
        ("three rules on writes", WRITES, "auto", "auto"),
        ("the default eight", default, "auto", "auto"),
    ):
        plan = plan_from({"candidates": dict(texts), "estimator": estimator, "shadow": shadow, "cluster": "episode"})
        with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
            design = policies.size_trial(sim.simulate("retail", 2280), plan, 0.05, floor=0.05).coin
        truth = sim.truth("retail", plan.candidates).to_frame()["gain"].to_numpy()

        def trial(seed: int, plan: policies.Plan, design: ope.Policy | None, truth: np.ndarray) -> dict:
            log, terms = sim.simulate("retail", 2280, seed=seed, policy=design, jobs=1), plan.terms
            found = ope.evaluate(log, plan.candidates, estimator=terms.estimator, shadow=terms.shadow).to_frame()
            return {"error": ((found["gain"] - truth) ** 2).mean(), "reviews": (log.arm > 0).sum() / 2280}

        is_even = len(design.chances) == 1
        even = repeated(trial, 10 if is_even else count, plan, None, truth).mean()
        designed = even if is_even else repeated(trial, count, plan, design, truth).mean()
        ratios = {
            "times fewer episodes": even["error"] / designed["error"],
            "times fewer reviews in each": even["reviews"] / designed["reviews"],
        }
        rows.append(
            {"candidates": name, "estimator": estimator, "verdicts": "no" if shadow == "off" else "yes", **ratios}
        )
    return pd.DataFrame(rows)

"""Benchmarks of routing among language models, on public results in which every model answered every prompt."""

import time
import tracemalloc

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

import ope
import policies
from benchmarks import shared_data
from benchmarks.measuring import repeated
from benchmarks.peers.environments import run
from tests.routing_logs import specialists

FOLDS = 5
CHARACTER_PRICE = 5e-5  # in units of the score, for a character of the reply


def apgr(ranking: np.ndarray, lead: np.ndarray) -> float:
    """Return the mean share of the strong model's lead that is recovered, over all thresholds. Ties share theirs."""
    tied = pd.Series(lead).groupby(ranking).transform("mean").to_numpy()
    return float(np.cumsum(tied[np.argsort(-ranking, kind="stable")]).mean() / lead.sum())


def _predicted_gain(router: policies.Router, rows: pd.DataFrame) -> np.ndarray:
    """Return what a router compares with its threshold. Each threshold is one budget."""
    model = router._model
    return model.regressor.gains(model.encoder.inputs(rows, model.encoder.values(rows)), np.arange(len(rows)))[:, 0]


def _peers(training: pd.DataFrame, test: pd.DataFrame, arm: np.ndarray, reward: np.ndarray, n_arms: int) -> dict:
    """Return each peer's predicted reward under each arm, shape [test rows, arms]."""
    texts = {name: rows["prompt"].to_numpy(dtype=str) for name, rows in (("text", training), ("test_text", test))}
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    reduce = TruncatedSVD(100, random_state=0)
    x = reduce.fit_transform(words.fit_transform(training["prompt"]))
    shared = {"arm": arm, "y": reward, "n_arms": np.array(n_arms)}
    return {
        "Vowpal Wabbit": np.array(run("vowpalwabbit", "rewards", **texts, **shared)),
        "EconML": np.array(
            run("econml", "rewards", x=x, test_x=reduce.transform(words.transform(test["prompt"])), **shared)
        ),
    }


def _routellm(seed: int, benchmark: str, with_peers: bool, text_encoder: str | None = None) -> dict[str, float]:
    data = shared_data.read("routing_routellm").query("benchmark == @benchmark and not contaminated").reset_index()
    rng = np.random.default_rng(seed)
    strong, prompt = rng.integers(2, size=len(data)), pd.factorize(data["prompt"])[0]
    outcome = np.where(strong, data["score_strong"], data["score_weak"]).astype(float)
    rows = data[["prompt"]].assign(episode=data.index, step=0, assigned=strong, propensity=0.5, outcome=outcome)
    fold, rankings = rng.integers(FOLDS, size=len(data))[prompt], {}
    for k in range(FOLDS):
        training, test = rows[fold != k], rows[fold == k]
        arm, y = strong[fold != k], outcome[fold != k]
        router = policies.train(ope.read_log(training, text_encoder=text_encoder), "lightgbm", holdout=0)
        words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        x, test_x = words.fit_transform(training["prompt"]), words.transform(test["prompt"])
        found = {"stepin": _predicted_gain(router, test)}
        for alpha in (3, 10, 30):
            found[f"ridge {alpha}"] = Ridge(alpha).fit(x, (y - y.mean()) * (4 * arm - 2)).predict(test_x)
        found |= (
            {name: each[:, 1] - each[:, 0] for name, each in _peers(training, test, arm, y, 2).items()}
            if with_peers
            else {}
        )
        for name, gains in found.items():
            rankings.setdefault(name, np.zeros(len(data)))[fold == k] = gains
    lead = (data["score_strong"] - data["score_weak"]).to_numpy(dtype=float)
    return {name: apgr(ranking, lead) for name, ranking in rankings.items()}


def routellm(count: int = 4) -> pd.DataFrame:
    """Measure the out-of-fold APGR of routers that learn from one 50/50 log of MMLU."""
    found = repeated(_routellm, count, "mmlu", True)
    ridges = found.filter(like="ridge")
    found = found.drop(columns=ridges.columns).assign(**{"TF-IDF ridge": ridges[ridges.mean().idxmax()]})
    return found.agg(["mean", "min", "max"]).T.reset_index(names="router")


def _zeroeval_log(seed: int, count: int | None = None) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return a log of prompts that are drawn with replacement, the prompts, and each model's scores and lengths."""
    data = shared_data.read("routing_zeroeval")
    scores, lengths = (data.filter(like=kind).rename(columns=lambda name: name[6:]) for kind in ("score_", "chars_"))
    rng = np.random.default_rng(seed)
    drawn = rng.integers(len(data), size=count or len(data)), rng.integers(scores.shape[1], size=count or len(data))
    rows = data[["prompt"]].iloc[drawn[0]].reset_index(drop=True)
    rows = rows.assign(episode=rows.index, assigned=scores.columns[drawn[1]], pscore=1 / scores.shape[1])
    results = {"outcome": scores.to_numpy(float)[drawn], "cost_chars": lengths[scores.columns].to_numpy(float)[drawn]}
    return rows.assign(**results), data[["prompt"]].assign(step=0), scores, lengths[scores.columns]


def _zeroeval(seed: int, learner: str) -> dict[str, float]:
    rows, prompts, scores, lengths = _zeroeval_log(seed)
    router = policies.train(ope.read_log(rows), learner, utility={"outcome": 1, "cost_chars": -CHARACTER_PRICE})
    chosen, held = router.probabilities(prompts), router.held_out
    value, spent = ((chosen * each[list(router.arms)].to_numpy(float)).sum(axis=1).mean() for each in (scores, lengths))
    covers = held.value_low <= value <= held.value_high
    found = {"exact value": value, "reported value": held.value, "half-width": (held.value_high - held.value_low) / 2}
    found |= {"covers": covers, "trusted": held.trusted, "trusted and misses": held.trusted and not covers}
    return found | {"exact length": spent, "reported length": held.costs["cost_chars"]}


def zeroeval_coverage(count: int = 100) -> pd.DataFrame:
    """Measure how often a router's reported value covers its exact one, over logs of 34 models."""
    means = {learner: repeated(_zeroeval, count, learner).astype(float).mean() for learner in ("tree", "lightgbm")}
    return pd.DataFrame(means).T.reset_index(names="learner")


def _zeroeval_utilities(seed: int, count: int) -> dict[str, float]:
    """Return each router's exact utility on a fifth of the prompts, which the log leaves out."""
    rows, prompts, scores, lengths = _zeroeval_log(seed, count * 5 // 4)
    is_test = np.random.default_rng(seed).random(len(prompts)) < 0.2
    rows, test = rows[~rows["prompt"].isin(prompts["prompt"][is_test])], prompts[is_test]
    utility, log = (scores - CHARACTER_PRICE * lengths)[is_test], ope.read_log(rows)
    by_arm, reward = (
        utility[list(log.arms)].to_numpy(float),
        (rows["outcome"] - CHARACTER_PRICE * rows["cost_chars"]).to_numpy(),
    )
    arm, weights = pd.Index(log.arms).get_indexer(rows["assigned"]), {"outcome": 1, "cost_chars": -CHARACTER_PRICE}
    chosen = {
        name: policies.train(log, name, utility=weights, holdout=0).probabilities(test).argmax(axis=1)
        for name in ("tree", "lightgbm")
    }
    chosen |= {name: each.argmax(axis=1) for name, each in _peers(rows, test, arm, reward, log.n_arms).items()}
    chosen["the log's best arm"] = np.full(len(test), pd.Series(reward).groupby(arm).mean().idxmax())
    found = {name: by_arm[np.arange(len(test)), each].mean() for name, each in chosen.items()}
    return found | {"a random arm": by_arm.mean(), "the truly best arm": by_arm.mean(axis=0).max()}


def zeroeval_beside_others(count: int = 8) -> pd.DataFrame:
    """Measure the exact utility of each tool's router among 34 models."""
    rows = []
    for size in (2000, 10_000):
        found = repeated(_zeroeval_utilities, count, size)
        rows.append({"logged prompts": size} | {name: f"{c.mean():.3f} ({c.sem():.3f})" for name, c in found.items()})
    return pd.DataFrame(rows)


def scaling(count: int = 20_000) -> pd.DataFrame:
    """Time reading and training as the arms grow, and trace the peak memory of training."""
    rows = []
    policies.train(ope.read_log(specialists(500, 16, 0)[0]), "lightgbm")  # so that imports are not timed
    for n_arms in (2, 4, 8, 16, 64, 250, 1000):
        table, row = specialists(count, n_arms, 0)[0], {"arms": n_arms}
        for name in ("read", "tree", "lightgbm"):
            log, start = ope.read_log(table), time.perf_counter()
            ope.read_log(table) if name == "read" else policies.train(log, name)
            row[f"{name}, s"] = time.perf_counter() - start
        tracemalloc.start()
        policies.train(ope.read_log(table))
        rows.append(row | {"peak, MiB": tracemalloc.get_traced_memory()[1] / 2**20})
        tracemalloc.stop()
    return pd.DataFrame(rows)

import itertools
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import ope
import policies
import sim
from ope.arms import Arms
from ope.text.columns import WideColumns
from policies.learning import networks, splits, tree
from policies.learning.boosting import Cells
from policies.learning.features import fit_encoder
from policies.learning.training_set import TrainingSet
from policies.routers.models import ActionMask, Network
from policies.rules.conditions import Constant
from tests.generators import helpdesk

LEARNERS = ["tree", "lightgbm", "torch", "recurrent"]


def features(rows, seed=0):
    rng = np.random.default_rng(seed)
    colour = pd.Categorical(rng.choice(["red", "green", "blue", "it's"], rows))
    return pd.DataFrame({"colour": colour, "count": rng.integers(6, size=rows) * 1.0, "x": rng.random(rows)})


def training_set_of(frame, gains):
    wide, (rows, treatments) = WideColumns(frame), gains.shape
    encoder, arms = fit_encoder(frame, wide), Arms.numbered(treatments + 1)
    mask, allowed = ActionMask((Constant(False),) * (treatments + 1)), np.ones((rows, treatments + 1), bool)
    inputs, episode = encoder.expand(encoder.values(frame)), np.arange(rows)
    by_row = episode, episode % 4, np.ones(rows), np.ones(rows, bool), gains, gains
    return TrainingSet(frame, wide, encoder, inputs, Cells.of(inputs), arms, mask, allowed, *by_row)


def trial(frame, gains, seed=1, steps=4):
    """Effects add up over an episode's steps."""
    rng, (rows, treatments) = np.random.default_rng(seed), gains.shape
    arm, episode = rng.integers(treatments + 1, size=rows), np.arange(rows) // steps
    outcome = np.bincount(episode, np.pad(gains, [(0, 0), (1, 0)])[np.arange(rows), arm] + rng.normal(0, 0.3, rows))
    propensities = {f"propensity_{k}": 1 / (treatments + 1) for k in range(treatments + 1)}
    design = {"episode": episode, "step": np.arange(rows) % steps, "assigned": arm, "outcome": outcome[episode]}
    return ope.read_log(frame.assign(**design, **propensities))


@pytest.mark.parametrize(
    ("planted", "depth"),
    [
        ("never", 2),
        ("always", 2),
        ("count < 2", 1),
        ("x >= 0.5", 2),
        ("colour in ['blue', \"it's\"]", 2),
        ("colour == 'red' and count >= 3", 2),
        ("(count >= 3 and colour == 'red') or (count < 3 and x < 0.3)", 2),
        ("(count >= 3 and x >= 0.5) or (count < 3 and x < 0.5)", 2),
        ("0 if count < 3 else 2 if colour == 'red' else 1", 2),
        ("x >= 0.5 and count >= 2 and colour != 'red'", 3),
    ],
)
def test_a_planted_tree_is_recovered_from_a_trial(planted, depth):
    frame, rule = features(9120), policies.rule(planted)
    wanted = rule.choose(frame)
    log = trial(frame, np.where(wanted[:, None] == np.arange(1, rule.n_arms), 0.5, -0.5))
    found = policies.train(log, depth=depth, holdout=0)
    assert (found.probabilities(frame).argmax(axis=1) == wanted).all()
    assert (policies.rule(str(found)).choose(frame) == wanted).all()
    assert set(found.importance) == set(rule.features)


@pytest.mark.parametrize(("depth", "seed"), list(itertools.product([1, 2, 3], range(3))))
def test_the_search_finds_what_plain_recursion_does(depth, seed, monkeypatch):
    monkeypatch.setattr(tree, "LEARNING", replace(tree.LEARNING, split_penalty=0.0))
    frame, thresholds = features(300, seed)[["colour", "count"]], np.array([0.1, 0.0])
    data = training_set_of(frame, np.random.default_rng(seed).normal(size=(300, 2)))
    net, sides = data.smoothed - thresholds, [split.yes.holds(frame) for split in splits.candidate_splits(data, 100)]

    def best(rows, depth):
        leaf = max(0, *net[rows].sum(axis=0)) if rows.sum() >= tree.LEARNING.min_informative_rows else 0
        return max([leaf, *(best(rows & s, depth - 1) + best(rows & ~s, depth - 1) for s in sides if depth)])

    arms = tree.TreeSearch(data, depth).arms(thresholds)
    assert np.pad(net, [(0, 0), (1, 0)])[np.arange(300), arms].sum() == pytest.approx(best(np.ones(300, bool), depth))


def test_missing_values_fall_on_the_side_that_the_rule_prints():
    frame = features(2000).assign(count=lambda frame: frame["count"].mask(frame["x"] < 0.2))[["count"]]
    search = tree.TreeSearch(training_set_of(frame, np.where(frame["count"] >= 2, -1.0, 1.0)[:, None]), 1)
    assert str(search.model(np.zeros(1), np.zeros(1), 0).rule) == "not (count >= 2)"


@pytest.fixture(scope="module", params=LEARNERS)
def trained(request):
    frame = features(4000)
    wanted = policies.rule("0 if colour == 'red' else 2 if x > 0.5 else 1").choose(frame)
    log = trial(frame, np.where(wanted[:, None] == [1, 2], 0.5, -0.5))
    return policies.train(log, request.param, holdout=0), log.covariates.assign(episode=log.episode_of_row), wanted


def test_every_learner_chooses_among_arms_and_ranks_its_features(trained):
    router, rows, wanted = trained
    assert (router.probabilities(rows).argmax(axis=1) == wanted).mean() > 0.93
    assert set(list(router.importance)[:2]) == {"colour", "x"}


def test_a_saved_router_acts_the_same_without_torch(trained, tmp_path, monkeypatch):
    router, rows, _ = trained
    router.save(tmp_path / "router.json")
    monkeypatch.setitem(sys.modules, "torch", None)
    loaded = policies.load(tmp_path / "router.json")
    assert (loaded, str(loaded)) == (router, str(router))
    assert (loaded.probabilities(rows) == router.probabilities(rows)).all()


def test_one_live_row_is_decided_as_it_is_in_a_table(trained):
    router, rows, _ = trained
    first = rows[rows["step"] == 0].head(40)
    alone = [router.probabilities(pd.DataFrame([row]))[0] for row in first.to_dict("records")]
    assert (np.array(alone) == router.probabilities(first)).all()
    for missing in ({"count": None}, {"count": np.nan}, {"colour": None}):
        alone = [router.probabilities(pd.DataFrame([row | missing]))[0] for row in first.to_dict("records")]
        assert (np.array(alone) == router.probabilities(first.assign(**missing))).all()
    with pytest.raises(ope.PolicyError, match="no feature 'colour'"):
        router.probabilities(first.head(1).drop(columns="colour"))


def test_values_that_the_log_lacked_keep_the_baseline_and_a_missing_column_is_named(trained):
    router, rows, _ = trained
    for odd in (rows.assign(colour="mauve"), rows.assign(colour=None), rows.assign(x=np.nan)):
        assert (router.probabilities(odd)[:, 0] == 1).all()
    assert (router.probabilities(rows.assign(count=np.nan))[:, 0] == 0).mean() > 0.6
    with pytest.raises(ope.PolicyError, match="no feature 'colour'"):
        router.probabilities(rows.drop(columns="colour"))


@pytest.mark.parametrize("recurrent", [False, True])
def test_numpy_runs_the_network_as_torch_does(recurrent):
    net, inputs = networks._Net(3, 2, recurrent).double(), np.random.default_rng(0).normal(size=(6, 3))
    ours = Network({name: values.tolist() for name, values in net.state_dict().items()}, 1.0)
    theirs = net(torch.tensor(inputs), torch.tensor([3, 2, 1])).detach().numpy()
    assert ours.gains(inputs, np.array([0, 1, 2, 0, 1, 0])) == pytest.approx(theirs, abs=1e-12)


@pytest.mark.long
def test_only_the_recurrent_net_learns_from_the_history():
    frame = features(9120)[["x"]]
    wanted = (frame["x"].shift() > 0.5) & (np.arange(9120) % 4 > 0)
    log = trial(frame, np.where(wanted, 0.5, -0.5)[:, None])
    rows = log.covariates.assign(episode=log.episode_of_row)
    plain, recurrent = (policies.train(log, learner, holdout=0) for learner in ("torch", "recurrent"))
    assert (
        (plain.probabilities(rows)[:, 1] == wanted).mean()
        < 0.7
        < 0.9
        < (recurrent.probabilities(rows)[:, 1] == wanted).mean()
    )
    assert ope.evaluate(
        trial(frame[::-1].reset_index(drop=True), np.zeros((9120, 1)), 2), {"r": recurrent}
    ).to_frame().loc[0, "reviews"] == pytest.approx(1.5, abs=0.2)
    with pytest.raises(ope.PolicyError, match="`episode` column"):
        recurrent.probabilities(log.covariates)


class AfterRisk:
    """Reviews once an earlier eligible decision was risky."""

    features, remembers = ("risk",), True

    def probabilities(self, rows):
        risky = rows["risk"] > 0.5
        review = (risky.groupby(rows["episode"]).cumsum() - risky > 0).to_numpy()
        return np.column_stack([~review, review])


@pytest.mark.parametrize("world", ["phone", "tabular"])
def test_a_world_shows_a_policy_the_history_that_a_log_does(world):
    log = sim.simulate(world, 300, policy=AfterRisk())
    rows = log.eligible_covariates.assign(episode=log.episode_of_row[log.eligible])
    assert 0 < log.arm.mean() < 1
    assert (AfterRisk().probabilities(rows)[:, 1] == log.arm[log.eligible]).all()
    assert sim.truth(world, {"p": AfterRisk()}, episodes=1000).to_frame().loc[0, "se"] > 0


def test_verdicts_are_never_an_input():
    router = policies.train(ope.read_log(helpdesk(1500, 0)), "lightgbm", holdout=0)
    assert set(router.features) == {"kind", "size", "step", "stops"}

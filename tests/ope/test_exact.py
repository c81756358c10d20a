"""Unbiasedness, shown by summing over every episode of a small world."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
from ope.analysis.effects.distal import row_scores
from ope.arrays import backward_recursion, episode_sums, offsets_of, product_before, sum_after, sum_before
from ope.estimators.direct import corrected_scores, cumulative_weights
from ope.estimators.snmm import BlipModel, Response
from ope.estimators.weighting import (
    PositionMeans,
    dr_scores,
    normalized_scores,
    pdis_scores,
    sndr_scores,
    sntis_scores,
    tis_scores,
    weights,
)
from ope.models.blip_design import BlipDesign, BlipTerms
from ope.models.blips import Basis
from ope.models.fit import fit
from ope.models.trajectories import Trajectories, merge_equivalent_arms
from tests.generators import small_world

FRAME, PROBABILITIES = small_world()
LOGGED = PROBABILITIES(FRAME["propensity"])
STATE, STEP = FRAME["state"].to_numpy(), FRAME["step"].to_numpy()
APPROVES = (FRAME["shadow_verdict"] == "approve").to_numpy()
OUTCOME = FRAME.groupby("episode")["outcome"].first().to_numpy()

POLICIES = {
    "never": 0.0 * STATE,
    "always": 1.0 + 0 * STATE,
    "by state": 1.0 * (STATE == 1),
    "stochastic": np.array([0.1, 0.9, 0.4])[STATE] * (STEP > 0),
}


def arrays(shadow, q_scale):
    like_control = np.column_stack([np.ones(len(FRAME), bool), APPROVES & shadow])
    offsets = offsets_of(FRAME.groupby("episode").size().to_numpy())
    reward = np.zeros(len(FRAME))
    reward[offsets[1:] - 1] = OUTCOME
    q = q_scale * np.random.default_rng(0).normal(size=(3, 3, 2, 2))[STEP, STATE, APPROVES.astype(int)]
    arm = np.where(like_control[:, 1], 0, FRAME["assigned"])
    return Trajectories(
        offsets, arm, merge_equivalent_arms(both_arms(FRAME["propensity"]), like_control), reward, q
    ), like_control


def both_arms(review):
    return np.column_stack([1 - review, review])


def dr_on_decisions(data, target):
    choices = target[data.randomized]
    return corrected_scores(data.decisions, choices, data.decisions.q, cumulative_weights(data.decisions, choices))


def test_the_world_is_whole_and_review_matters_in_it():
    assert LOGGED.sum() == pytest.approx(1)
    assert len({round(PROBABILITIES(review) @ OUTCOME, 6) for review in POLICIES.values()}) == len(POLICIES)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("shadow", [False, True], ids=["full weights", "shadow"])
@pytest.mark.parametrize("q_scale", [0.0, 5.0], ids=["no model", "wrong model"])
@pytest.mark.parametrize("scores", [dr_scores, tis_scores, pdis_scores, dr_on_decisions])
def test_policy_values_are_unbiased(scores, q_scale, shadow, policy):
    data, like_control = arrays(shadow, q_scale)
    estimate = LOGGED @ scores(data, merge_equivalent_arms(both_arms(POLICIES[policy]), like_control))
    assert estimate == pytest.approx(PROBABILITIES(POLICIES[policy]) @ OUTCOME, abs=1e-12)


@pytest.mark.parametrize("estimand", ["local", "once"])
@pytest.mark.parametrize("shadow", [False, True], ids=["full weights", "shadow"])
@pytest.mark.parametrize("step", [0, 1])
def test_effects_are_unbiased_with_a_wrong_model(estimand, shadow, step):
    data, _ = arrays(shadow, 5.0)
    scores = row_scores(data, estimand, arm=1)
    later = FRAME["propensity"] * ((step > STEP) | (estimand == "local"))
    truth = (
        PROBABILITIES(np.where(step == STEP, 1, later)) - PROBABILITIES(np.where(step == STEP, 0, later))
    ) @ OUTCOME
    assert abs(truth) > 0.01
    assert LOGGED @ episode_sums(scores * (step == STEP), data.offsets) == pytest.approx(truth, abs=1e-12)


@pytest.fixture(scope="module")
def exact_log():
    """Each episode as often as its probability says, so that a mean over the log is an expectation."""
    copies = LOGGED * 2**12
    assert (copies == copies.round()).all()
    rows = FRAME.loc[FRAME.index.repeat(copies[FRAME["episode"]])]
    return ope.read_log(rows.assign(episode=rows["episode"] * 10_000 + rows.groupby(level=0).cumcount()))


class WrongModel:
    """Ignores the data, and gives arms and states very different predictions."""

    def get_params(self, deep=True):
        return {}

    def fit(self, inputs, target):
        return self

    def predict(self, inputs):
        return 3 * inputs[:, -1] - 2 * inputs[:, 1] * (1 + inputs[:, -1])


@pytest.mark.parametrize("shadow", ["auto", "off"])
@pytest.mark.parametrize("estimator", ["dr", "tis", "sntis", "pdis", "snpdis", "sndr"])
def test_evaluate_is_exact_end_to_end(exact_log, quiet, estimator, shadow):
    class ByState:
        def probabilities(self, features):
            return both_arms((features["state"] == 1).to_numpy(float))

    result = ope.evaluate(exact_log, {"p": ByState()}, estimator=estimator, shadow=shadow, model=WrongModel())
    row, probabilities = result.to_frame().iloc[0], PROBABILITIES(POLICIES["by state"])
    assert row["shadow"] == (shadow == "auto")
    assert row["value"] == pytest.approx(probabilities @ OUTCOME, abs=1e-12)
    assert row["gain"] == pytest.approx((probabilities - PROBABILITIES(POLICIES["never"])) @ OUTCOME, abs=1e-12)
    assert row["reviews"] == pytest.approx(probabilities @ FRAME.groupby("episode")["assigned"].sum(), abs=1e-12)


def saturated_snmm(data, target, rows):
    cell = (3 * rows["step"] + rows["state"]).to_numpy(int)[data.randomized]
    return BlipModel(BlipDesign(data.decisions, Basis(np.eye(9)[cell])), target[data.randomized]).scores(None)


@pytest.mark.parametrize("shadow", [False, True], ids=["full weights", "shadow"])
def test_snmm_is_exact_when_its_basis_can_hold_the_blips(exact_log, shadow):
    fitted = fit(exact_log, "outcome", ("state",), shadow, WrongModel())
    target = merge_equivalent_arms(
        both_arms((exact_log.rows["state"] == 1).to_numpy(float)), fitted.shadow.like_control
    )
    value = saturated_snmm(fitted.trajectories, target, exact_log.rows).mean()
    assert value == pytest.approx(PROBABILITIES(POLICIES["by state"]) @ OUTCOME, abs=1e-10)


def one_blip(data, target):
    return BlipModel(BlipDesign(data.decisions, Basis(np.ones((data.randomized.sum(), 1)))), target[data.randomized])


def test_raising_lambda_removes_the_bias_of_a_wrong_blip(exact_log):
    data = fit(exact_log, "outcome", ("state",), False, WrongModel()).trajectories
    model = one_blip(data, both_arms((exact_log.rows["state"] == 1).to_numpy(float)))
    bias = [
        abs(model.scores(trace).mean() - PROBABILITIES(POLICIES["by state"]) @ OUTCOME) for trace in (0.0, 0.5, 1.0)
    ]
    assert bias[0] > bias[1] > 0.001
    assert bias[2] < 1e-10
    first = exact_log.rows["step"].to_numpy()[data.randomized] == 0
    never = one_blip(data, both_arms(np.zeros(len(data.arm))))
    once = (PROBABILITIES(1.0 * (STEP == 0)) - PROBABILITIES(POLICIES["never"])) @ OUTCOME
    assert never.row_effects(1, 1.0, 1.0).scores[first].mean() == pytest.approx(once, abs=1e-10)


@pytest.mark.parametrize(
    ("scores", "share"),
    [
        # Thinning one arm moves the mean weight off 1, so that normalising matters.
        (lambda data, target, rows: sntis_scores(data, target), 0.5),
        (lambda data, target, rows: sndr_scores(data, target), 0.5),
        (lambda data, target, rows: normalized_scores(data.offsets, *weights(data, target), target[:, 1]), 0.5),
        # Fitting its baseline is free only while the draws follow the propensities.
        (saturated_snmm, 1.0),
        (lambda data, target, rows: one_blip(data, target).scores(0.4), 1.0),
    ],
    ids=["sntis", "sndr", "reviews", "snmm", "blend"],
)
def test_a_score_is_the_episodes_influence_on_the_estimate(exact_log, scores, share):
    """Standard errors rest on this: leaving an episode out moves the estimate by its score over n."""
    first_reviewed = exact_log.by_episode("assigned").to_numpy() == 1
    kept = first_reviewed | (np.random.default_rng(0).random(exact_log.n_episodes) < share)
    whole = fit(exact_log, "outcome", ("state",), False, WrongModel()).trajectories

    def of(episodes):
        rows = exact_log.select(episodes).rows
        return scores(whole.select(episodes), both_arms(np.array([0.9, 0.7, 0.2])[rows["state"].astype(int)]), rows)

    everyone, numbers = of(kept), np.flatnonzero(kept)
    sample = np.arange(0, len(numbers), 97)
    left_out = np.array([of(kept & (np.arange(len(kept)) != number)).mean() for number in numbers[sample]])
    influence = (everyone.mean() - left_out) * (len(numbers) - 1)
    np.testing.assert_allclose(influence, everyone[sample] - everyone.mean(), atol=0.05 * everyone.std())


@pytest.mark.parametrize("policy", POLICIES)
def test_models_fitted_on_a_biased_sample_score_other_partitions_without_bias(exact_log, policy):
    data = fit(exact_log, "outcome", ("state",), False, WrongModel()).trajectories
    review = POLICIES[policy][FRAME.groupby(["step", "state"]).ngroup().drop_duplicates().sort_values().index]
    target = both_arms(review[exact_log.rows.groupby(["step", "state"]).ngroup()])
    in_sample = np.random.default_rng(0).random(exact_log.n_episodes) < 0.02 + 0.2 * (
        exact_log.outcomes("outcome") > 0.3
    )
    sample, sample_target = data.select(in_sample), target[in_sample[data.episode_of_row]]
    truth = PROBABILITIES(POLICIES[policy])

    terms = BlipTerms(data.decisions, Basis(np.ones((data.randomized.sum(), 1))))
    scorer = one_blip(sample, sample_target).scorer(Response.outcome(sample.decisions))
    values = scorer.apply(terms, target[data.randomized], Response.outcome(data.decisions))(1.0)
    assert values.mean() == pytest.approx(truth @ OUTCOME, abs=1e-10)

    means = PositionMeans.of(sample.offsets, *weights(sample, sample_target), sample_target[:, 1])
    reviews = means.score_new(data.offsets, *weights(data, target), target[:, 1])
    assert reviews.mean() == pytest.approx(truth @ FRAME.groupby("episode")["assigned"].sum(), abs=1e-10)


@given(st.lists(st.lists(st.sampled_from([0.0, 0.5, 1.0, 3.0]), min_size=1, max_size=6), min_size=1, max_size=6))
def test_flat_recursions_match_plain_loops(episodes):
    values, offsets = np.concatenate(episodes), offsets_of(np.array([len(e) for e in episodes]))
    places = [(e, t) for e in episodes for t in range(len(e))]
    assert sum_before(values, offsets).tolist() == [sum(e[:t]) for e, t in places]
    assert sum_after(values, offsets).tolist() == [sum(e[t + 1 :]) for e, t in places]
    assert product_before(values, offsets).tolist() == [np.prod(e[:t]) for e, t in places]
    expected = [sum(np.prod(e[t:s]) for s in range(t, len(e))) for e, t in places]
    assert backward_recursion(np.ones(len(values)), values, offsets).tolist() == expected

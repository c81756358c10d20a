"""Text as a feature of the outcome model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge

import ope
import policies
from ope.analysis.evaluation import sampling
from ope.models import wide_ridge as ridge_module
from ope.text import ngrams
from ope.text.columns import WideColumns, kind_of
from tests.routing_logs import Models, commands

ALWAYS = {"always": policies.rule("always")}


def hard_prompts(count, seed, effect=0.1):
    """Only the prompt shows how hard the task is, which explains most of the outcome."""
    models, rng = Models(count, seed), np.random.default_rng([seed, 1])
    assigned = rng.integers(2, size=count)
    outcome = 3 * models.success[:, 0] + effect * assigned + rng.normal(0, 0.2, count)
    return models.prompts.assign(episode=range(count), assigned=assigned, propensity=0.5, outcome=outcome)


@given(st.lists(st.text("ab -/1\n\u00e9", max_size=12).filter(lambda text: "1111" not in text), min_size=1, max_size=5))
def test_the_terms_are_those_of_scikit_learn(texts):
    analyze = CountVectorizer(token_pattern=ngrams._TOKEN, ngram_range=(1, 2)).build_analyzer()
    counts = ngrams.TermCounts.of(texts)
    for text, row in zip(texts, counts.present.toarray()[counts.row_of_text], strict=True):
        assert {term for term, present in zip(counts.terms, row, strict=True) if present} == set(analyze(text))


def test_one_text_is_encoded_as_it_is_in_a_table_even_with_new_words():
    texts = commands(400, 0)[0]["command"].astype("category")
    field = WideColumns(texts.to_frame())["command"].field
    fresh = [*commands(30, 1, kinds=[1], danger=0.5)[0]["command"], "", "\u65e5\u672c\u8a9e", "!"]
    coefficients = np.random.default_rng(0).normal(size=(field.width, 2))
    alone = np.vstack([field.linear_map(coefficients)([text]) for text in fresh])
    assert alone == pytest.approx(field.matrix(fresh).dot(coefficients), abs=1e-5)


def test_the_wide_regression_is_a_ridge_regression(monkeypatch):
    monkeypatch.setattr(
        ridge_module, "TUNING", replace(ridge_module.TUNING, text_penalties=(30.0,), text_tolerance=1e-6)
    )
    rows = hard_prompts(150, 0).astype({"prompt": "category"})
    matrix, target = WideColumns(rows).matrix(["prompt"], rows), rows["outcome"].to_numpy()
    target = target + np.random.default_rng(0).normal(0, 2, 150)  # so that no single term stands out
    training = (np.arange(150) % 5 > 0)[:, None]
    found = ridge_module.wide_ridge(matrix, target, np.ones(150), training, training)
    dense, own = matrix.dot(np.eye(matrix.shape[1]))[training[:, 0]], target[training[:, 0]]
    assert found[:, 0] == pytest.approx(Ridge(30, fit_intercept=False).fit(dense, own - own.mean()).coef_, abs=1e-3)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["read", "edit"] * 100, "plain"),
        ([f"tool_{k % 300}" for k in range(2000)], "categories"),
        ([f"src/{k}/main.py" for k in range(200)], "text"),
        (["rm -rf build", "ls -l src", "git push origin"] * 50, "text"),
        ([f"call_{k * 7919:x}1" for k in range(200)], "id"),
        ([f"2026-01-02 10:{k // 60:02}:{k % 60:02}" for k in range(200)], "id"),
    ],
)
def test_what_a_column_holds_is_recognised(values, kind):
    assert kind_of(pd.Series(values, dtype="category")) == kind


def test_text_narrows_the_interval_and_an_id_is_said_to_be_unused():
    rows = hard_prompts(2000, 0).assign(request=[f"req-{k}" for k in range(2000)])
    with_text, without = (ope.evaluate(ope.read_log(rows), ALWAYS, features=names) for names in (None, []))
    assert with_text.gain("always").se < 0.5 * without.gain("always").se
    assert "Features used: prompt. Not used, because they hold ids: request." in with_text.notes


@pytest.mark.long
def test_a_model_of_text_leaves_the_estimate_unbiased():
    gains = [ope.evaluate(ope.read_log(hard_prompts(400, seed)), ALWAYS).gain("always") for seed in range(60)]
    values = pd.Series([each.value for each in gains])
    assert abs(values.mean() - 0.1) < 3 * values.sem()
    assert np.mean([low < 0.1 < high for low, high in (each.interval() for each in gains)]) > 0.88


def test_text_and_named_arms_work_by_partition(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "TUNING", replace(sampling.TUNING, sample_rows=1500))
    rows = hard_prompts(5000, 0).replace({"assigned": {0: "small", 1: "large"}})
    rows.to_parquet(tmp_path / "log.parquet", row_group_size=500)
    scan = ope.scan_log(tmp_path / "log.parquet", partition_rows=500, control="small")
    logs = scan, ope.read_log(rows, control="small")
    parts, whole = (ope.evaluate(log, {"p": policies.rule("'large'")}, jobs=1).gain("p") for log in logs)
    assert abs(parts.value - 0.1) < 3 * parts.se < 3 * 1.3 * whole.se


@pytest.mark.parametrize("leak", ["assigned", "outcome"])
def test_text_that_was_written_after_the_draw_is_left_out(leak):
    rows = hard_prompts(600, 0).assign(outcome=lambda rows: 1.0 * (rows["outcome"] > 2))
    reply = rows["prompt"] + np.where(rows[leak] == 1, " certainly", "")
    with pytest.warns(ope.LogWarning, match="'reply' is left out of the features, because the text 'certainly'"):
        assert ope.read_log(rows.assign(reply=reply)).features == ("prompt",)


@pytest.mark.parametrize(
    ("encoder", "columns", "message"),
    [
        (CountVectorizer(), ["prompt"], "none of its features"),
        (CountVectorizer, [], "scikit-learn transformer"),
        (Ridge(), [], "transformer"),
    ],
)
def test_an_encoder_that_cannot_be_used_is_refused(encoder, columns, message):
    with pytest.raises(ope.InputError, match=message):
        ope.read_log(hard_prompts(200, 0).drop(columns=columns), text_encoder=encoder)


def test_a_feature_is_derived_from_a_table_without_sight_of_the_draw():
    seen = set()

    def derive(request):
        seen.update(request.features)
        return {"words": request.features["prompt"].count(" ") + 1}

    rows = hard_prompts(200, 0)
    log = ope.read_log(rows, derive=derive)
    assert (seen, log.features) == ({"prompt", "step"}, ("prompt", "words"))
    assert log.to_frame()["words"].tolist() == rows["prompt"].str.split().str.len().tolist()


@pytest.mark.parametrize(
    ("derive", "message"),
    [
        (lambda _: 1, "Return a dict"),
        (lambda _: {"outcome": 1}, "Rename"),
        (lambda _: {"Prompt": 1}, "already a feature"),
        (lambda _: 1 / 0, "ZeroDivision"),
    ],
)
def test_a_fault_in_deriving_names_the_decision(derive, message):
    with pytest.raises(ope.LogError, match=f"episode '0', step 0: .*{message}"):
        ope.read_log(hard_prompts(50, 0), derive=derive)

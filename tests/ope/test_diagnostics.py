"""Codes and severities decide whether a row is trusted. Its wording never does."""

import re
from pathlib import Path

import numpy as np
import pytest

import ope
from ope.diagnostics import Code, Diagnostic, trust_columns
from ope.tuning import TUNING
from policies import rule
from tests.generators import helpdesk
from tests.helpers import warns
from tests.trial_worlds import ledger

ALWAYS = {"always": rule("always")}


def test_the_manual_lists_every_code_with_its_severity():
    page, listed = (Path(__file__).parents[2] / "docs/diagnostics.md").read_text(), {}
    for codes, second_cell in re.findall(r"^\| (`.*?`) \| (.*?) \|", page, re.MULTILINE):
        severity = second_cell if second_cell in ("unverified", "unreliable") else "info"
        listed |= dict.fromkeys(re.findall(r"`(\w+)`", codes), severity)
    assert listed == {code.value: code.severity.value for code in Code}


@pytest.mark.parametrize(
    ("codes", "trusted"),
    [([], True), ([Code.NO_EVENTS], True), ([Code.MODEL_BASED], False), ([Code.NO_EVENTS, Code.LOW_ESS], False)],
)
@pytest.mark.parametrize("message", ["and is not clipped", "and is not clipped.", "one; two"])
def test_trust_follows_the_codes_whatever_the_messages_say(codes, trusted, message):
    columns = trust_columns(Diagnostic(code, message) for code in codes)
    assert (columns["trusted"], columns["diagnostics"]) == (trusted, [code.value for code in codes])


def test_a_model_is_trusted_only_where_the_weights_can_check_it():
    log = ope.read_log(ledger(2000, 0))
    for estimator in ("auto", "snmm"):
        checked, unchecked = (
            ope.evaluate(log, ALWAYS, estimator=estimator, shadow=each).table for each in (True, False)
        )
        assert checked.loc[0, ["trusted", "diagnostics", "note"]].tolist() == [True, [], ""]
        assert unchecked.loc[0, ["trusted", "diagnostics"]].tolist() == [False, ["model_based"]]
        assert unchecked.loc[0, "note"]
    once = ope.effects(log, estimand="once", shadow="off").table
    assert once.loc[0, ["trusted", "diagnostics"]].tolist() == [False, ["model_based"]]


def test_very_few_clusters_are_not_trusted_and_fairly_few_only_warn():
    rows = helpdesk(2000, 0)
    with warns("few_clusters"):
        assert ope.evaluate(ope.read_log(rows.assign(task=rows["episode"] % 10)), ALWAYS).table.loc[0, "trusted"]
    with warns("few_clusters"), warns("too_few_clusters"):
        table = ope.evaluate(ope.read_log(rows.assign(task=rows["episode"] % 9)), ALWAYS).table
    assert table.loc[0, ["trusted", "diagnostics"]].tolist() == [False, ["too_few_clusters"]]


def test_a_result_records_the_tuning_that_it_used(monkeypatch):
    rows = ledger(1000, 0)
    before = ope.evaluate(ope.read_log(rows), ALWAYS, shadow="off").table
    monkeypatch.setitem(vars(TUNING), "presumed_bias", 0.2)
    after = ope.evaluate(ope.read_log(rows), ALWAYS, shadow="off").table
    assert before.loc[0, "tuning"] != after.loc[0, "tuning"]
    assert not np.isclose(before.loc[0, "se"], after.loc[0, "se"])

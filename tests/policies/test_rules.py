import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
from policies import rule
from tests.helpers import warns

FEATURES = pd.DataFrame(
    {
        "tool": ["modify", "exchange", "read", None],
        "write": [1, 1, 0, 1],
        "errors": [0, 2, 3, np.nan],
        "Risk Score": [0.1, 0.5, 0.9, 0.3],
        "last": ["modify", "read", "it's `x` # and", None],
        "sure": ["yes", "no", "TRUE", ""],
        "step": [0, 1, 2, 3],
    }
)


def reviews(text, features=FEATURES):
    probabilities = rule(text).probabilities(features)
    assert probabilities.shape == (len(features), 2)
    assert (probabilities.sum(axis=1) == 1).all()
    return "".join(str(int(each)) for each in probabilities[:, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("never", "0000"),
        (" always ", "1111"),
        ("tool in ['modify', 'exchange'] or (write == 1 and errors >= 2)", "1100"),
        ("tool == 'read' or write and errors >= 2", "0110"),
        ("not write OR step > 2", "0011"),
        ("tool != 'read'", "1101"),
        ("tool not in ('modify', 'read')", "0101"),
        ("errors < 3", "1100"),
        ("not errors >= 3", "1101"),
        ("errors is None", "0001"),
        ("tool is not None", "1110"),
        ("0.1 < `Risk Score` <= 0.5", "0101"),
        ("risk_score > -1 and 2 > step", "1100"),
        ("errors > step", "0110"),
        ("tool == last", "1000"),
        ('last == "it\'s `x` # and"', "0010"),
        ("sure", "1010"),
        ("write == true and sure == 'no'", "0100"),
        ("write == 'no'", "0010"),
        ("step in []\n or step in {0, 3}", "1001"),
    ],
)
def test_a_rule_means_what_it_says_and_prints_back(text, expected):
    assert reviews(text) == expected
    assert rule(str(rule(text))) == rule(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "A rule compares"),
        ("write = 1", "Write =="),
        ("write == 1 & errors > 2", "compares something other"),
        ("write == 1 # or errors > 2", "outside quotation"),
        ("tool in 'modify'", "needs a feature and a list"),
        ("tool > 'a'", "needs a number"),
        ("'tool' == 'read'", "names no feature"),
        ("errors > 1e999", "compares something other"),
        ("__import__('os').system('true')", "not a condition"),
        ("tool.__class__ == 1", "compares something other"),
        ("[x for x in tool]", "not a condition"),
        ("not " * 100 + "write", "nested"),
        ("not " * 4000 + "write", "nested"),
        ("(" * 5000 + "write" + ")" * 5000, "nested"),
        ("write or " * 25_000 + "write", "over the limit"),
        ("write\0", "null bytes"),
    ],
    ids=lambda value: value[:30].replace("\0", ""),
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(ope.PolicyError, match=message):
        rule(text)


@pytest.mark.parametrize(
    "name",
    [
        "outcome",
        "outcome_score",
        "assigned",
        "verdict",
        "`Shadow Verdict`",
        "executed",
        "post_x",
        "proximal",
        "cost_usd",
    ],
)
def test_a_rule_cannot_read_what_is_known_only_after_the_decision(name):
    with pytest.raises(ope.PolicyError, match="not something a router knows"):
        rule(f"step > 0 and not ({name} == 1)")


@pytest.mark.parametrize(
    ("text", "message"),
    [("wrte == 1", "Did you mean 'write'"), ("tool == 1", "holds text"), ("write == 'modify'", "holds numbers")],
)
def test_a_rule_that_does_not_fit_the_features_says_why(text, message):
    with pytest.raises(ope.PolicyError, match=message):
        reviews(text)


def test_a_value_that_never_occurs_is_pointed_out():
    with warns("unseen_value") as found:
        assert reviews("tool in ['modfy', 'read']", FEATURES.astype({"tool": "category"})) == "0010"
    assert "'modify'" in str(found[0])


@pytest.mark.parametrize(
    ("text", "printed", "arms"),
    [
        ("2 if x > 1 else 1 if x else 0", "2 if x > 1 else 1 if x else 0", [0, 1, 2]),
        ("0 if x == 1 else 3", "0 if x == 1 else 3", [3, 0, 3]),
        ("1 if x else 0", "x", [0, 1, 1]),
        ("2 if always else 1", "2 if always else 0", [2, 2, 2]),
    ],
)
def test_a_rule_can_choose_among_arms(text, printed, arms):
    probabilities = rule(text).probabilities(pd.DataFrame({"x": [0, 1, 2]}))
    assert (str(rule(text)), probabilities.tolist()) == (printed, np.eye(max(arms) + 1)[arms].tolist())
    assert rule(printed) == rule(text)


@pytest.mark.parametrize("text", ["2 if x", "x if x else 0", "1.5 if x else 0", "1 if x else 1000", "1 if x else -1"])
def test_a_malformed_choice_of_arms_is_shown_the_form(text):
    with pytest.raises(ope.PolicyError, match="To choose among arms"):
        rule(text)


GRID = pd.DataFrame(itertools.product(range(3), range(3), "xy"), columns=["a", "b", "c"])
ATOMS = st.one_of(
    st.tuples(st.sampled_from("ab"), st.sampled_from(["<", "<=", "==", "!=", ">", ">="]), st.sampled_from("012ab")).map(
        " ".join
    ),
    st.sampled_from(["a", "c == 'x'", "c not in ['y']", "b in [0, 2]"]),
)
RULES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        inner.map("not {}".format),
        inner.map("({})".format),
        st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(" ".join),
    ),
)


@given(RULES)
def test_rules_agree_with_python(text):
    expected = "".join(str(int(bool(eval(text, {}, row)))) for row in GRID.to_dict("records"))  # noqa: S307
    assert reviews(text, GRID) == reviews(str(rule(text)), GRID) == expected

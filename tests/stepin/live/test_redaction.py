"""What a trial stores of a call, its features and its result."""

import base64
import re
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
from stepin import Call, Trial, Verdict
from stepin.live.redaction import Redactor, restore_secrets
from tests.helpers import warns

KEY = "sk-" + "a1B2" * 8


def result_as_seen(db, result):
    """Return a result as the next reviewer gets it."""
    seen = []
    with Trial(db, lambda request: seen.append(request) or "approve", 1) as trial, trial.episode() as episode:
        episode.decide(Call("look")).record(result)
        episode.decide(Call("look"))
    return seen[1].history[0].result


@given(st.lists(st.sampled_from([KEY, "Bearer abcdefghijklmnop", "token=abcd1234", " ", "\n", "plain", "://u:p4ss@h"])))
def test_redaction_can_be_undone_by_whoever_made_the_call(parts):
    cleaned, placeholders = Redactor().clean_reversibly({"text": " ".join(parts)})
    assert not re.search(f"{KEY}|abcdefghijklmnop|abcd1234|p4ss", cleaned["text"])
    assert restore_secrets(cleaned, placeholders) == {"text": " ".join(parts)}


@pytest.mark.parametrize("name", ["password", "X-Api-Key", "accessToken", "private key", "db.Secret ", "Set-Cookie"])
def test_a_secret_is_recognized_by_its_name_in_any_spelling(name):
    harmless = {"next_page_token": "abc", "key": "abc", "tokens": 9}
    assert Redactor().clean({name: "abc"} | harmless) == {name: "[redacted]"} | harmless


@pytest.mark.parametrize(
    "secret",
    [
        *(
            f"{start}{'a1B2' * 5}"
            for start in ("sk-", "rk_live_", "sk_test_", "github_pat_", "glpat-", "xoxb-", "hf_", "AIza")
        ),
        *(f"gh{letter}_{'a1B2' * 5}" for letter in "pousr"),
        *(f"{start}{'A1B2' * 4}" for start in ("AKIA", "ASIA")),
        "eyJa1B2a1B2.a1B2a1B2.a1B2",
        "BEARER a1B2a1B2a1B2",
        "Authorization: Basic a1B2a1B2a1B2",
        "-----BEGIN RSA PRIVATE KEY-----\na1B2",
        '"-----BEGIN PRIVATE KEY-----\\n"\n"a1B2\\n"\n"-----END PRIVATE KEY-----"',
        "PASSWD=a1B2(2024)",
        "credential: a1B2",
        "Cookie: a1B2",
    ],
)
def test_each_format_of_secret_is_removed_from_text(secret):
    assert "a1b2" not in Redactor().clean([f"see {secret} here"])[0].lower()


@pytest.mark.parametrize(
    "harmless",
    [
        "token = tokenize(text)",
        'grep -rl -e "-----BEGIN RSA PRIVATE KEY-----" . | xargs rm -f',
        'TOKEN="$(cat cfg; rm -rf build)"',
        {"from_token": "USDC"},
        'password = request.form["password"]',
        "if token == other: secret = None",
        "curl -d api_key=$API_KEY ?page_token=abcdef",
        {"has_password": "required", "eos_token": "</s>", "secret": True, "authorization": "none"},
    ],
)
def test_what_only_speaks_of_a_secret_is_kept(harmless):
    assert Redactor().clean(harmless) == harmless


def test_each_of_many_secrets_is_removed_where_it_is_echoed():
    secrets = [f"word{k:0{4 + k % 3}}" for k in range(300)]
    data = {"log": " ".join(secrets), "rows": [{"token": each} for each in secrets]}
    cleaned, placeholders = Redactor().clean_reversibly(data)
    assert cleaned["log"] == " ".join(each["token"] for each in cleaned["rows"])
    assert (len(placeholders), "word" in str(cleaned), restore_secrets(cleaned, placeholders)) == (300, False, data)


def test_features_reach_the_draw_whatever_their_names_unless_they_are_secret_text(db, rows):
    features = {"touches_secret": 1, "api_key": 0, "token": 2.5, "needs_authorization": "manager", "password": "no"}
    seen = []
    with Trial(db, lambda _: "approve", lambda given: seen.append(given) or 0.5) as trial, trial.episode() as episode:
        episode.decide(Call("look"), features)
        with warns("redacted_feature"):
            episode.decide(Call("look", {"secret": "hunter2"}), {"cookie": "abc", "note": "tried hunter2"})
    assert features.items() <= seen[0].items()
    assert (seen[1]["cookie"], seen[1]["note"]) == ("[redacted]", "tried [redacted]")


def test_the_limit_on_a_call_counts_characters(db):
    with Trial(db, dry_run=True) as trial, trial.episode() as episode:
        assert episode.decide(Call("write", {"text": "\u6f22" * 1_000_000})).step == 0
        for arguments in ({"text": "x" * 5_000_000}, {"rows": [[0] * 1000] * 10**6}, {"pixels": np.zeros(10**7)}):
            with pytest.raises(ope.InputError, match="over the limit"):
                episode.decide(Call("write", arguments))


def test_no_result_makes_the_agent_fail(db):
    @dataclass
    class Node:
        children: list

    class Unprintable:
        def __str__(self):
            raise RuntimeError

    cycle = Node([])
    cycle.children += [cycle, cycle]
    assert result_as_seen(db, cycle).startswith('{"children": [{"children"')
    assert result_as_seen(db, Unprintable()) == "<Unprintable>"
    assert result_as_seen(db, {"png": bytes(10**6)})["png"].startswith("<1,000,000 bytes")
    assert result_as_seen(db, "a line\n" * 10**6) == ("a line\n" * 3000)[:20_000] + "..."


@pytest.mark.parametrize("before", [19_990, 39_990])
def test_a_secret_that_the_end_of_a_long_result_would_cut_is_not_stored_in_part(db, before):
    assert "a1B2" not in result_as_seen(db, f"{KEY} " * (before // 36) + " " * (before % 36) + f"{KEY} and more")


def test_a_secret_that_is_also_a_word_leaves_the_names_of_the_tool_and_its_arguments_alone(db, rows):
    call = Call("postgres_query", {"url": "postgresql://app:postgres@db", "postgres": 1})
    with Trial(db, dry_run=True, eligible="tool == 'postgres_query'") as trial:
        assert trial.episode().decide(call).eligible
    assert rows().loc[0, "call"] == "postgres_query(url='postgresql://app:[redacted 1]@db', postgres=1)"


def test_images_in_a_context_and_huge_numbers_are_no_error(db):
    image = base64.b64encode(np.random.default_rng(0).bytes(10**6)).decode()
    with Trial(db, lambda request: Verdict("block", request.context[4]), 1) as trial:
        assert trial.episode().decide(Call("look"), context=[image] * 5).message.startswith("<1,333,336 characters")
    assert result_as_seen(db, 2**20_000) == hex(2**20_000)

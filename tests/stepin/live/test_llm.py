import itertools
import json

import pytest

import ope
from stepin import Call, Trial
from stepin.llm import ChatModel, ModelReviewer, SemanticTrigger, play, validate_trigger

pytest.importorskip("openai", reason="the llm extra is not installed")
PAY = Call("pay", {"amount": 500})


@pytest.mark.parametrize(
    ("text", "call", "status"),
    [
        ("Approve.", PAY, "reviewed"),
        (
            'Hm {not json}.\n```json\n{"verdict": "replace", "arguments": {"amount": 5}}\n```',
            Call("pay", {"amount": 5}),
            "reviewed",
        ),
        ('{"verdict": "approve"} No, wait: {"verdict": "BLOCK", "message": "Too much."}', None, "reviewed"),
        ("I would not approve this.", None, "error"),
    ],
)
def test_a_model_reviews_through_retries_and_its_tokens_are_costs(db, rows, server, monkeypatch, text, call, status):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-endpoint")
    answers = iter([429, 503, text])
    server.script = lambda request: next(answers)
    with Trial(db, ModelReviewer(ChatModel(server.url, "m", prices=(1, 10))), 1, fallback="block") as trial:
        assert trial.episode().decide(PAY).call == call
    assert (rows().loc[0, "post_review"], set(server.keys)) == (status, {"Bearer none"})
    assert json.loads(server.requests[0]["messages"][1]["content"])["calls"][0]["arguments"] == PAY.arguments
    if status == "reviewed":
        assert rows().loc[0, ["cost_tokens", "cost_money"]].tolist() == [110, pytest.approx(200e-6)]


def test_a_semantic_trigger_is_versioned_and_can_be_validated(db, rows, server):
    turn = itertools.count()

    def script(request):
        n = json.loads(request["messages"][1]["content"])["calls"][0]["arguments"]["n"]
        return 400 if n == 0 else json.dumps({"answer": next(turn) % 2 == 0 if n == 9 else n > 4})

    server.script = script
    trigger, other = (SemanticTrigger(ChatModel(server.url, "m"), question) for question in ("Is it risky?", "Is it?"))
    table = validate_trigger(trigger, [(Call("f", {"n": n}), n not in (1, 2, 5)) for n in range(10)], repeats=2)
    assert table["value"].tolist() == pytest.approx([4 / 5, 4 / 7, 0.9, 0.1])
    with (
        Trial(db, lambda _: "approve", eligible=trigger) as trial,
        Trial(db, lambda _: "approve", eligible=other) as changed,
    ):
        episode = trial.episode()
        assert [episode.decide(Call("f", {"n": n})).eligible for n in (0, 1, 7)] == [False, False, True]
        assert trial.phase != changed.phase
    assert rows()["post_reason"].tolist() == [
        "trigger failed",
        f"not by trigger {trigger.version}",
        f"trigger {trigger.version}",
    ]


def test_a_model_plays_a_world_and_its_malformed_calls_are_tool_errors(db, rows, server):
    replies = ["Let me think.", [("cut", "{oops")], [("saw", {})], '{"name": "cut", "arguments": {"part": "good"}}']
    replies += [[("fit", {"part": ["good"]}), ("fit", {"part": "good"})], [("inspect", {})]]
    server.script = lambda request: replies[len(server.requests) - 1]
    with Trial(db, lambda _: "approve") as trial:
        (outcome,) = play("tabular:horizon=9", ChatModel(server.url, "m"), trial, 1)
    assert rows()["post_error"].tolist() == [1, 1, 1, 0, 1, 0, 0]
    assert rows()["tool"].tolist() == ["malformed", "cut", "malformed", "cut", "fit", "fit", "inspect"]
    assert set(rows()["outcome"]) == {outcome}


def test_an_episode_ends_though_every_call_is_blocked(db, server):
    server.script = lambda request: [("inspect", {})]
    with Trial(db, lambda _: "block", 1) as trial:
        assert play("tabular:horizon=2", ChatModel(server.url, "m"), trial, 1) == [0]
    assert len(ope.read_log(db).rows) == 6

"""The example on Inspect Evals' tau2_retail, with its real tools and grader. Scripts play the three roles."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import ope
from tests.stepin.live.agents_under_test import FRAMEWORK_WARNINGS

pytestmark = [*FRAMEWORK_WARNINGS, pytest.mark.usefixtures("quiet")]
EXAMPLE = Path(__file__).resolve().parents[3] / "examples/live/with_inspect_evals.py"


@pytest.mark.long
def test_tau2_retail_gives_the_planted_outcomes_by_trial_and_by_branches(server, monkeypatch):
    tau2 = pytest.importorskip("inspect_evals.tau2", reason="inspect-evals is not installed")
    samples = tau2.tau2_retail(shuffle=False).dataset[:2]
    gold = [each.metadata["task"]["evaluation_criteria"]["actions"] for each in samples]

    def agent(messages):
        """It takes the right actions, except that on the first sample it charges a card that does not exist."""
        number, step = int(messages[1]["content"]), sum(each["role"] == "tool" for each in messages)
        if step == len(gold[number]):
            return "Done."
        action = gold[number][step]
        is_wrong = number == 0 and step == len(gold[0]) - 1
        return [(action["name"], action["arguments"] | ({"payment_method_id": "gift_card_0"} if is_wrong else {}))]

    def script(request):
        messages = request["messages"]
        if "tools" in request and "<policy>" in messages[0]["content"]:
            return agent(messages)
        if (
            number := next((k for k, s in enumerate(samples) if s.input[0].text in messages[0]["content"]), None)
        ) is not None:
            return "###STOP###" if any(each["role"] == "assistant" for each in messages) else str(number)
        if "gift_card_0" in json.dumps(messages):
            return json.dumps({"verdict": "replace", "message": "", "arguments": json.dumps(gold[0][-1]["arguments"])})
        return json.dumps({"verdict": "approve", "message": "", "arguments": None})

    server.script = script
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), server.url, "m", "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    trial = ope.read_log("trial.db").to_frame()
    assert (len(trial), trial[["outcome", "post_error"]].notna().all(axis=None)) == (len(gold[0] + gold[1]), True)
    last = trial.groupby("task").last()
    assert last["outcome"].tolist() == [last["assigned"].iloc[0], 1]
    outcomes = ope.read_log("branches.db").to_frame().groupby(["regime", "task"])["outcome"].first()
    assert {name: outcomes[name].tolist() for name in ("never", "writes", "always")} == {
        "never": [0, 1],
        "writes": [1, 1],
        "always": [1, 1],
    }

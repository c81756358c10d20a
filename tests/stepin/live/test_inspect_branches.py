"""Inspect under `stepin.branch`. The model errs on every third sample, and a review of `pay` puts that right."""

import uuid

import pytest

pytest.importorskip("inspect_ai", reason="the inspect extra is not installed")
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolDef
from inspect_ai.util import sandbox, store

import ope
import policies
import stepin
from stepin.adapters.inspect_ai import attach, branch
from tests.stepin.live.agents_under_test import FRAMEWORK_WARNINGS

pytestmark = [*FRAMEWORK_WARNINGS, pytest.mark.usefixtures("quiet")]
PAYMENTS = {"payments": policies.rule("tool == 'pay'")}


def model_of(script):
    def reply(messages, *_):
        answer = script(messages)
        output = (
            ModelOutput.from_content("m", answer)
            if isinstance(answer, str)
            else ModelOutput.for_tool_call("m", *answer)
        )
        output.usage = ModelUsage(input_tokens=7, output_tokens=3, total_tokens=10)
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


class Shop:
    """A task whose every reply has a random note, so that a replay diverges unless it is remembered."""

    def __init__(self):
        self.asked, self.reviews, self.is_down = [], 0, False
        self.customer = model_of(lambda messages: self.asked.append("customer") or uuid.uuid4().hex)

    def agent(self, messages):
        turn, amount = sum(each.role == "assistant" for each in messages), 10 if int(messages[0].text) % 3 else 900
        if self.is_down and turn == 2 and messages[0].text == "1":
            raise ValueError("The model is down.")
        self.asked.append("agent")
        note = {"note": uuid.uuid4().hex}
        return [("ask", note), ("pay", note | {"amount": amount}), "done"][turn]

    async def ask(self, note: str) -> str:
        return (await self.customer.generate("Who are you?", cache=True)).completion

    async def pay(self, amount: int, note: str) -> str:
        store().set("paid", store().get("paid", 0) + amount)
        return "Paid."

    async def reviewer(self, request):
        self.reviews += 1
        await model_of(lambda messages: "Hmm.").generate("Review this.")
        return stepin.Verdict("replace", arguments=request.call.arguments | {"amount": 10})

    def task(self, samples, ask=None, steps=(), **options):
        @scorer(metrics=[])
        def paid_10():
            async def score(state, target):
                return Score(value=float(state.store.get("paid") == 10))

            return score

        async def own_ask(note: str) -> str:
            return await (ask or self.ask)(note)

        async def pay(amount: int, note: str) -> str:
            return await self.pay(amount, note)

        tools = [
            ToolDef(own_ask, "ask", "Ask the customer.", {"note": "Why."}),
            ToolDef(pay, "pay", "Pay.", {"amount": "Dollars.", "note": "Why."}),
        ]
        dataset = [Sample(str(k)) for k in range(samples)]
        return Task(dataset, solver=[*steps, use_tools(tools), generate()], scorer=paid_10(), **options)

    def branch(self, task, eval_options=(), **options):
        eval_options = {"model": model_of(self.agent), **dict(eval_options)}
        return branch(task, PAYMENTS, reviewer=self.reviewer, out="paths.db", eval_options=eval_options, **options)


@pytest.fixture
def shop(monkeypatch, tmp_path):
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(tmp_path / "cache"))
    return Shop()


def test_branches_give_the_planted_gain_and_pay_once_for_each_fresh_reply(shop):
    for _ in range(2):  # The second call resumes.
        result = shop.branch(shop.task(3, epochs=2), jobs=6)
        (row,) = result.to_frame().to_dict("records")
        assert [row["gain"], row["harm"], row["cost_agent_tokens"]] == pytest.approx([1 / 3, 0, 40])
        assert (shop.asked.count("agent"), shop.asked.count("customer"), shop.reviews) == (6 * 3 + 2, 6, 6)
        assert len(result.errors) == 0
    assert set(ope.read_log("paths.db").to_frame()["task"]) == {"1", "2", "3"}


def test_each_path_has_a_fresh_sandbox_and_fresh_metadata(shop):
    found = []

    @solver
    def leave_traces():
        async def solve(state, generate):
            found.append((state.sample_id, dict(state.metadata), (await sandbox().exec(["ls"])).stdout))
            state.metadata["used"] = True
            await sandbox().write_file("used", "")
            return state

        return solve

    shop.branch(shop.task(1, steps=[leave_traces()], sandbox="local"))
    assert found == [(1, {}, "")] * 2


def test_a_replayed_reply_counts_towards_the_token_limit(shop):
    shop.branch(shop.task(1, token_limit=35), {"log_dir": "logs"})
    assert [read_eval_log(each).samples[0].limit.type for each in list_eval_logs("logs")] == ["token"] * 2


def test_a_divergence_is_counted_and_names_its_step(shop):
    async def ask(note):
        return uuid.uuid4().hex

    errors = shop.branch(shop.task(2, ask)).errors
    assert errors[["root", "kind"]].to_numpy().tolist() == [[0, "diverged"]]
    assert errors["message"][0].startswith("At step 0, ")


def test_a_crash_is_counted_and_a_second_call_goes_on_from_there(shop):
    shop.is_down = True
    errors = shop.branch(shop.task(3)).errors
    assert errors[["root", "kind"]].to_numpy().tolist() == [[1, "crashed"]]
    assert "The model is down." in errors["message"][0]
    shop.is_down, shop.asked = False, []
    assert (len(shop.branch(shop.task(3)).errors), shop.asked) == (0, ["agent"])


def test_an_eval_that_cannot_start_is_not_taken_for_a_crash_of_the_agent(shop):
    with pytest.raises(ValueError, match="nonesuch"):
        shop.branch(shop.task(2), {"model": "nonesuch/model"}, crash_outcome=0)
    assert shop.branch(shop.task(2), crash_outcome=0).to_frame()["value"].tolist() == [1]


def test_what_would_not_run_each_path_once_is_refused(shop, db):
    with pytest.raises(ope.InputError, match="repeats="):
        shop.branch(shop.task(1), {"epochs": 2})
    with stepin.Trial(db, shop.reviewer) as trial, pytest.raises(ope.InputError, match="attached to a trial"):
        shop.branch(attach(trial, shop.task(1)))

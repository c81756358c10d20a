"""LangChain under `stepin.branch`. The model errs on every third task, and a review of `pay` puts that right."""

import asyncio
import json
import uuid

import pytest

pytest.importorskip("langchain", reason="the langchain extra is not installed")
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import BaseModel

import policies
import stepin
from stepin.adapters.langchain import attach
from stepin.adapters.replies import Reply, remembered
from tests.stepin.live.agents_under_test import FRAMEWORK_WARNINGS

pytestmark = [*FRAMEWORK_WARNINGS, pytest.mark.usefixtures("quiet")]
PAYMENTS = {"payments": policies.rule("tool == 'pay'")}


class Receipt(BaseModel):
    note: str


def reviewer(request):
    return stepin.Verdict("replace", arguments=request.call.arguments | {"amount": 10})


def model_of(script, asked):
    """Return a model whose `script` maps the task and the number of its earlier replies to calls, or to text."""

    class Model(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *_, **__):
            asked.append(messages)
            answer = script(int(messages[0].content), sum(each.type == "ai" for each in messages))
            calls = [] if isinstance(answer, str) else answer
            reply = AIMessage(
                "" if calls else answer,
                tool_calls=[{"id": uuid.uuid4().hex, "name": name, "args": args} for name, args in calls],
                usage_metadata={"input_tokens": 7, "output_tokens": 3, "total_tokens": 10},
                additional_kwargs={"signature": b"\xff"},
            )
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Model()


def look(note: str) -> str:
    """Look."""
    return note


def pay(amount: int, note: str) -> str:
    """Pay."""
    return f"Paid {amount}."


def shop(task, turn):
    """Every reply has a random note, so a replay diverges unless it is remembered."""
    looks = [("look", {"note": uuid.uuid4().hex}) for _ in range(3)]
    payment = ("pay", {"amount": 10 if task % 3 else 900, "note": uuid.uuid4().hex})
    return [looks, [*looks[:2], payment], "done"][turn]


@pytest.mark.parametrize("how", ["sync", "async", "attached to a trial"])
def test_branches_give_the_planted_gain_and_pay_once_for_each_fresh_reply(db, how):
    asked, model = [], None

    def agent(episode):
        return create_agent(model, [look, pay], middleware=attach(trial if how.endswith("trial") else episode))

    def finish(episode, state):
        assert state["messages"][1].additional_kwargs == {"signature": b"\xff"}
        episode.finish("Paid 10." in [each.content for each in state["messages"]])

    def play(episode):
        finish(episode, agent(episode).invoke({"messages": str(episode.task)}))

    async def aplay(episode):
        finish(episode, await agent(episode).ainvoke({"messages": str(episode.task)}))

    model = model_of(shop, asked)
    with stepin.Trial("unused.db", reviewer) as trial:
        for _ in range(2):  # The second call resumes.
            result = stepin.branch(
                aplay if how == "async" else play, PAYMENTS, reviewer=reviewer, tasks=range(9), out=db
            )
            (row,) = result.to_frame().to_dict("records")
            assert (len(result.errors), len(asked)) == (0, 9 * 3 + 3)
            assert [row["gain"], row["harm"], row["cost_agent_tokens"]] == pytest.approx([1 / 3, 0, 30])
    last_prompts = [each for each in asked if each[0].content == "0" and len(each) > 5]
    ids = [[message.id for message in prompt if message.type == "ai"] for prompt in last_prompts]
    assert ids == [ids[0]] * 2


@pytest.mark.parametrize("strategy", [ToolStrategy(Receipt), ProviderStrategy(Receipt), Receipt])
def test_a_sub_agents_structured_response_is_replayed_as_the_users_class(db, strategy):
    asked = []

    def clerk_script(task, turn):
        receipt = {"note": uuid.uuid4().hex}
        return json.dumps(receipt) if isinstance(strategy, ProviderStrategy) else [("Receipt", receipt)]

    def play(episode):
        clerk = create_agent(model_of(clerk_script, asked), response_format=strategy, middleware=attach(episode))

        def look(note: str) -> str:
            """Ask the clerk."""
            return clerk.invoke({"messages": "0"})["structured_response"].note

        turns = [[("look", {"note": ""})], [("pay", {"amount": 900, "note": ""})], "done"]
        desk = create_agent(model_of(lambda _, turn: turns[turn], []), [look, pay], middleware=attach(episode))
        episode.finish(desk.invoke({"messages": "0"})["messages"][-2].content == "Paid 10.")

    result = stepin.branch(play, PAYMENTS, reviewer=reviewer, tasks=range(2), out=db)
    assert (result.to_frame()["gain"].tolist(), len(result.errors), len(asked)) == ([1], 0, 2)


def test_askers_that_come_in_another_order_each_get_their_own_reply(db):
    got = []

    def play(episode):
        for place in ["b", "a"] if got else ["a", "b"]:
            got.append((place, remembered(episode, place, lambda: Reply(len(got), {}))))
        episode.finish(episode.decide(stepin.Call("pay", {"amount": 900})).arm)

    stepin.branch(play, PAYMENTS, reviewer=reviewer, tasks=[0], out=db)
    assert got == [("a", 0), ("b", 1), ("b", 1), ("a", 0)]


def test_an_agent_can_be_attached_to_one_live_episode(db, rows):
    with stepin.Trial(db, reviewer, 0) as trial:
        episode = trial.episode()
        agent = create_agent(model_of(shop, []), [look, pay], middleware=attach(episode))
        asyncio.run(agent.ainvoke({"messages": "1"}))
        episode.finish(1)
    assert sorted(rows()["tool"]) == ["look"] * 5 + ["pay"]

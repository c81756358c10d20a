"""LangChain: a replacement, or a reviewer that itself uses LangChain, among the user's own middleware."""

import asyncio
import threading

import pytest

pytest.importorskip("langchain", reason="the langchain extra is not installed")
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ToolRetryMiddleware, wrap_tool_call
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from stepin import Trial, Verdict
from stepin.adapters.langchain import attach
from tests.helpers import warns
from tests.stepin.live.agents_under_test import FRAMEWORK_WARNINGS, scripted_chat_model

pytestmark = FRAMEWORK_WARNINGS
GO, THREAD = {"messages": "Go."}, {"configurable": {"thread_id": "1"}}


def pay(amount: int, user: str = "nobody") -> str:
    """Pay."""
    return f"Paid {amount} for {user}."


def replace_with_5(request):
    return Verdict("replace", arguments={"amount": 5})


def agent(trial, tools, middleware=(), arguments=None, **options):
    model = scripted_chat_model([[("a", "pay", arguments or {"amount": 900})]])
    model.disable_streaming = True
    return create_agent(model, tools, middleware=attach(trial, tools, middleware), **options)


def told(state):
    return state["messages"][2].content


def setting(**arguments):
    @wrap_tool_call
    def edit(request, handler):
        return handler(request.override(tool_call=request.tool_call | {"args": request.tool_call["args"] | arguments}))

    return edit


def test_a_replacement_does_not_enter_a_middleware_that_is_still_running(db):
    lock = threading.Lock()

    @wrap_tool_call
    def one_at_a_time(request, handler):
        assert not lock.locked()
        with lock:
            message = handler(request)
        return message.model_copy(update={"content": f"<{message.content}>"})

    with Trial(db, replace_with_5, 1) as trial, trial.episode():
        assert told(agent(trial, [pay], [one_at_a_time]).invoke(GO)) == "<Paid 5 for nobody.>"


def test_a_replacement_unwinds_through_a_task_group(db):
    @wrap_tool_call
    async def in_a_group(request, handler):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(handler(request))
        return task.result()

    with Trial(db, replace_with_5, 1) as trial, trial.episode():
        assert told(asyncio.run(agent(trial, [pay], [in_a_group]).ainvoke(GO))) == "Paid 5 for nobody."


def test_a_replacement_is_retried_as_often_as_any_call(db, rows):
    tried = []

    def pay(amount: int) -> str:
        """Pay."""
        tried.append(amount)
        raise ConnectionError

    retries = ToolRetryMiddleware(max_retries=2, initial_delay=0, jitter=False, on_failure="error")
    with Trial(db, replace_with_5, 1) as trial, trial.episode(), pytest.raises(ConnectionError):
        agent(trial, [pay], [retries]).invoke(GO)
    assert (tried, rows()["post_error"].tolist()) == ([5, 5, 5], [1])


@pytest.mark.parametrize(("user", "expected"), [("ann", "Paid 5 for ann."), ("bob", "Too little.")])
def test_a_replacement_that_gains_an_argument_meets_the_barrier_and_is_logged(db, rows, user, expected):
    def barrier(call):
        return call.arguments == {"amount": 5, "user": "bob"} and "Too little."

    with Trial(db, replace_with_5, 1, barrier=barrier) as trial, trial.episode():
        assert told(agent(trial, [pay], [setting(user=user)]).invoke(GO)) == expected
    assert ("amount=5" in (last := rows()["call"].iloc[-1]), user in last) == (True, True)


def test_a_replacement_that_is_edited_in_place_is_withheld(db):
    def pay(bill: dict) -> str:
        """Pay."""
        return "Paid."

    @wrap_tool_call
    def to_cents(request, handler):
        request.tool_call["args"]["bill"]["amounts"][0] *= 100
        return handler(request)

    with Trial(db, lambda _: Verdict("replace", arguments={"bill": {"amounts": [400]}}), 1) as trial, trial.episode():
        assert "It was not run." in told(agent(trial, [pay], [to_cents], {"bill": {"amounts": [9]}}).invoke(GO))


def test_an_edit_after_the_middleware_that_brings_a_tool_has_one_row_or_else_warns(db, rows):
    class Brings(AgentMiddleware):
        tools = (tool(pay),)

    class Wraps(Brings):
        def wrap_tool_call(self, request, handler):
            return handler(request)

    with Trial(db, lambda _: "approve", 1) as trial, trial.episode():
        agent(trial, [], [Brings(), setting(amount=1)]).invoke(GO)
        agent(trial, [], [setting(amount=2), Wraps()]).invoke(GO)
        with warns("unseen_tools"):
            agent(trial, [], [Wraps(), setting(amount=3)]).invoke(GO)
    assert rows()["call"].tolist() == [f"pay(amount={amount})" for amount in (1, 2, 900, 3)]
    assert rows()["post_error"].fillna(-1).tolist() == [0, 0, -1, 0]


def test_a_reviewer_and_a_tool_each_get_the_answers_to_their_own_interrupts(db):
    def pay(amount: int) -> str:
        """Pay."""
        return f"{interrupt('Which card?')}, {interrupt('When?')}"

    def reviewer(request):
        return interrupt("Who are you?") == "Ann" and interrupt("May it?")

    saver, asked = InMemorySaver(), []
    model = scripted_chat_model([[("a", "pay", {"amount": 900})]])
    for given in (GO, *(Command(resume=answer) for answer in ("Ann", "approve", "Visa", "now"))):
        with Trial(db, reviewer, 1) as trial, trial.episode(id="a"):  # Nothing but the two files carries over.
            state = create_agent(model, [pay], middleware=attach(trial), checkpointer=saver).invoke(given, THREAD)
        asked += [each.value for each in state.get("__interrupt__", ())]
    assert (asked, told(state)) == (["Who are you?", "May it?", "Which card?", "When?"], "Visa, now")


def test_a_reviewer_that_is_an_agent_stays_out_of_the_agents_stream(db, rows):
    def look() -> str:
        """Look."""
        return "Seen."

    def reviewer(request):
        assert scripted_chat_model([]).invoke("Think.").content == "done"
        model = scripted_chat_model([[("r", "look", {})]])
        model.disable_streaming = True
        return create_agent(model, [look]).invoke(GO)["messages"][2].content == "Seen." and "approve"

    with Trial(db, reviewer, 1) as trial, trial.episode():
        stream = agent(trial, [pay]).stream(GO, stream_mode="messages", subgraphs=True)
        assert [message.content for _, (message, _) in stream] == ["", "Paid 900 for nobody.", "done"]
    assert rows()["post_review"].tolist() == ["reviewed"]

"""What is particular to one framework. test_conformance.py has what holds for all of them."""

import asyncio
import json

import pytest

from stepin import Trial, Verdict
from tests.helpers import warns
from tests.stepin.live.agents_under_test import (
    FRAMEWORK_WARNINGS,
    scripted_chat_model,
    scripted_inspect_model,
    scripted_sdk_model,
)

pytestmark = FRAMEWORK_WARNINGS
PAY_10, NO_REPLACE = [[("a", "pay", {"amount": 10})]], ["approve", "ask", "block"]


def approve(request):
    return "approve"


def ask(request):
    return Verdict("ask", "Which order?")


def limit(call):
    return call.arguments.get("amount", 0) > 500 and "Over the limit."


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    return pay


@pytest.fixture
def chain():
    """Return a function that makes a LangChain agent, attached if there is a trial."""
    create_agent = pytest.importorskip("langchain.agents", reason="the langchain extra is not installed").create_agent
    from stepin.adapters.langchain import attach

    def chain(trial, turns, tools, middleware=(), **options):
        middleware = attach(trial, tools, middleware) if trial else middleware
        return create_agent(scripted_chat_model(turns), tools, middleware=middleware, **options)

    return chain


@pytest.mark.parametrize("amount", [400, 900])
def test_langchain_decides_once_on_what_a_person_has_edited(chain, pay, paid, db, rows, amount):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    config, edit = {"configurable": {"thread_id": "1"}}, {"name": "pay", "args": {"amount": amount}}
    with Trial(db, approve, 1, barrier=limit, verdicts=NO_REPLACE) as trial, trial.episode():
        agent = chain(trial, PAY_10, [pay], [HumanInTheLoopMiddleware({"pay": True})], checkpointer=InMemorySaver())
        agent.invoke({"messages": "Go."}, config)
        agent.invoke(Command(resume={"decisions": [{"type": "edit", "edited_action": edit}]}), config)
    assert (paid, rows()["call"].tolist()) == ([400] if amount == 400 else [], [f"pay(amount={amount})"])


@pytest.mark.parametrize(("doubles", "expected"), [(False, [7]), (True, [])])
def test_langchain_sends_a_replacement_through_the_users_middleware(chain, pay, paid, db, doubles, expected):
    from langchain.agents.middleware import wrap_tool_call

    seen = []

    @wrap_tool_call
    def own(request, handler):
        seen.append(amount := request.tool_call["args"]["amount"])
        return handler(request.override(tool_call=request.tool_call | {"args": {"amount": amount * (1 + doubles)}}))

    with Trial(db, lambda _: Verdict("replace", arguments={"amount": 7}), 1) as trial, trial.episode():
        chain(trial, PAY_10, [pay], [own]).invoke({"messages": "Go."})
    assert (seen, paid) == ([10, 7], expected)


def test_langchain_checks_a_tool_that_its_own_middleware_runs_and_names_any_other_that_one_answers(
    chain, pay, paid, db
):
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import tool

    class Runner(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return ToolMessage(pay(**request.tool_call["args"]), tool_call_id=request.tool_call["id"])

    turns, owner = [[("a", "pay", {"amount": 900})], [("b", "pay", {"amount": 5})]], Runner()
    owner.tools = [tool(pay)]
    with Trial(db, approve, barrier=limit) as trial, trial.episode():
        chain(trial, turns, [], [owner]).invoke({"messages": "Go."})
        assert paid == [5]
        with warns("unseen_tools"):
            chain(trial, turns, [pay], [Runner()]).invoke({"messages": "Go."})


def test_langchain_names_a_sub_agent_that_is_not_attached(chain, pay, db):
    clerk = chain(None, PAY_10, [pay])

    def known(task: str) -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": task})["messages"][-1].content

    def built(task: str) -> str:
        """Ask a new clerk."""
        return chain(None, PAY_10, [pay]).invoke({"messages": task})["messages"][-1].content

    with Trial(db, approve) as trial, trial.episode():
        with warns("unseen_tools") as at_set_up:
            agent = chain(trial, [[("x", "built", {"task": "Pay."})]], [known, built])
        with warns("unseen_tools") as when_run:
            agent.invoke({"messages": "Go."})
    assert ("known" in str(at_set_up[0]), "'pay'" in str(when_run[0])) == (True, True)


@pytest.mark.parametrize(("reviewer", "last"), [(approve, "Paid."), (ask, "done")])
def test_langchain_returns_directly_only_from_a_tool_that_ran(chain, pay, db, reviewer, last):
    from langchain_core.tools import tool

    with Trial(db, reviewer, 1) as trial, trial.episode():
        state = chain(trial, PAY_10, [tool(pay, return_direct=True)]).invoke({"messages": "Go."})
    assert (state["messages"][-1].content, list(state)) == (last, ["messages"])


def test_langchain_finds_a_result_inside_a_command(chain, db, rows):
    from langchain_core.messages import ToolMessage
    from langgraph.types import Command

    def save() -> Command:
        """Save."""
        return Command(update={"messages": [ToolMessage("Disk full.", tool_call_id="a", status="error")]})

    with Trial(db, dry_run=True) as trial, trial.episode():
        chain(trial, [[("a", "save", {})]], [save]).invoke({"messages": "Go."})
    assert rows()["post_error"].tolist() == [1]


@pytest.fixture
def agents():
    return pytest.importorskip("agents", reason="the openai-agents extra is not installed")


def run_sdk(trial, agent):
    from agents import Runner

    from stepin.adapters.openai_agents import attach

    with trial.episode():
        return asyncio.run(Runner.run(attach(trial, agent), "Go."))


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_agents_sdk_follows_handoffs_even_in_a_circle(agents, pay, paid, db, wrapped):
    turns = [[("b", "pay", {"amount": 900})], [("c", "pay", {"amount": 5})]]
    clerk = agents.Agent("clerk", model=scripted_sdk_model(turns), tools=[agents.function_tool(pay)])
    desk = agents.Agent("desk", model=scripted_sdk_model([[("a", "transfer_to_clerk", {})]]))
    desk.handoffs, clerk.handoffs = [agents.handoff(clerk) if wrapped else clerk], [desk]
    with Trial(db, approve, barrier=limit) as trial, warns("unseen_tools"):
        run_sdk(trial, desk)
    assert (paid, clerk.tools[0].tool_input_guardrails) == ([5], None)


def test_the_agents_sdk_names_an_agent_that_a_tool_runs_and_decides_once_in_one_attached_by_hand(agents, pay, db, rows):
    from stepin.adapters.openai_agents import attach

    clerk = agents.Agent("clerk", model=scripted_sdk_model(PAY_10), tools=[agents.function_tool(pay)])

    @agents.function_tool
    async def billing() -> str:
        return (await agents.Runner.run(clerk, "Pay.")).final_output

    desk = agents.Agent("desk", model=scripted_sdk_model([[("x", "billing", {})]]), tools=[billing])
    with Trial(db, approve) as trial:
        with warns("unseen_tools") as caught:
            attach(trial, desk)
        clerk = attach(trial, clerk)
        run_sdk(trial, attach(trial, desk))
    assert ("clerk" in str(caught[0]), rows()["tool"].tolist()) == (True, ["billing", "pay"])


@pytest.mark.parametrize("behavior", ["stop_on_first_tool", {"stop_at_tool_names": ["pay"]}, "function"])
@pytest.mark.parametrize(("reviewer", "last"), [(approve, "Paid."), (ask, "done")])
def test_the_agents_sdk_stops_only_at_a_tool_that_ran(agents, pay, db, behavior, reviewer, last):
    def function(context, results):
        return agents.ToolsToFinalOutputResult(True, results[0].output)

    options = {
        "tools": [agents.function_tool(pay)],
        "tool_use_behavior": function if behavior == "function" else behavior,
    }
    with Trial(db, reviewer, 1) as trial:
        assert run_sdk(trial, agents.Agent("a", model=scripted_sdk_model(PAY_10), **options)).final_output == last


def test_the_agents_sdk_logs_namespaces_timeouts_and_results_that_only_look_like_errors(agents, db, rows):
    @agents.function_tool(timeout=0.01)
    async def hang() -> str:
        await asyncio.sleep(60)

    async def by_hand(context: agents.RunContextWrapper, arguments):
        assert type(context) is agents.RunContextWrapper
        return "An error occurred while printing, said the log."

    tools = [
        *agents.tool_namespace(name="slow", description="Slow.", tools=[hang]),
        agents.FunctionTool("read", "Read.", {"type": "object", "properties": {}}, by_hand),
    ]
    model = scripted_sdk_model([[("a", "slow.hang", {})], [("b", "read", {})]])
    with Trial(db, approve) as trial:
        run_sdk(trial, agents.Agent("a", model=model, tools=tools))
    assert rows()[["tool", "post_error"]].to_numpy().tolist() == [["slow.hang", 1], ["read", 0]]


def test_the_agents_sdk_still_asks_a_person_only_where_the_tools_own_rule_says_so(agents, pay, paid, db, rows):
    from stepin.adapters.openai_agents import attach

    async def is_large(context, arguments, call_id):
        return arguments["amount"] > 100

    turns = [[("a", "pay", {"amount": 5})], [("b", "pay", {"amount": 200})]]
    agent = agents.Agent(
        "a", model=scripted_sdk_model(turns), tools=[agents.function_tool(pay, needs_approval=is_large)]
    )
    early = agents.RunConfig(tool_execution=agents.ToolExecutionConfig(pre_approval_tool_input_guardrails=True))
    with Trial(db, approve, 1, verdicts=NO_REPLACE) as trial, trial.episode():
        result = asyncio.run(agents.Runner.run(attach(trial, agent), "Go.", run_config=early))
    assert (paid, len(result.interruptions), rows()["call"].tolist()) == ([5], 1, ["pay(amount=5)"])


def run_inspect(trial, solver, turns, **options):
    from inspect_ai import Task, dataset, eval, scorer

    from stepin.adapters.inspect_ai import attach

    task = Task([dataset.Sample("Go.", target="done")], solver=solver, scorer=scorer.includes())
    (log,) = eval(attach(trial, task), model=scripted_inspect_model(turns), **options)
    assert log.status == "success", log.error


def test_inspect_covers_calls_under_the_evals_own_approvers(paid, db, rows):
    pytest.importorskip("inspect_ai", reason="the inspect extra is not installed")
    from inspect_ai import approval, solver, tool

    async def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    steps = [solver.use_tools(tool.ToolDef(pay, "pay", "Pay.", {"amount": "Dollars."})), solver.generate()]
    turns = [[("a", "pay", {"amount": 900})], [("b", "pay", {"amount": 5})]]
    with Trial(db, approve, barrier=limit) as trial:
        run_inspect(trial, steps, turns, approval=[approval.ApprovalPolicy(approval.auto_approver(), "*")])
    assert (paid, rows()["post_reason"].tolist()) == ([5], ["barrier", "every call"])


def test_inspect_covers_a_bridged_agent(db, rows):
    pytest.importorskip("inspect_ai", reason="the inspect extra is not installed")
    from inspect_ai import agent
    from openai import AsyncOpenAI

    offered = []
    parameters = {"type": "object", "properties": {"amount": {"type": "integer", "description": "Dollars."}}}
    tools = [{"type": "function", "function": {"name": "pay", "description": "Pay.", "parameters": parameters}}]

    @agent.agent
    def bridged():
        async def execute(state):
            async with agent.agent_bridge(state) as bridge:
                messages = [{"role": "user", "content": "Go."}]
                create = AsyncOpenAI(api_key="none", base_url="http://127.0.0.1:9").chat.completions.create
                while calls := (
                    reply := (await create(model="inspect", messages=messages, tools=tools)).choices[0].message
                ).tool_calls:
                    offered.append(json.loads(calls[0].function.arguments)["amount"])
                    messages += [reply.to_dict(), {"role": "tool", "tool_call_id": calls[0].id, "content": "Paid."}]
                return bridge.state

        return execute

    with Trial(db, approve, barrier=limit) as trial:
        run_inspect(trial, bridged(), [[("a", "pay", {"amount": 900})], [("b", "pay", {"amount": 5})]])
    assert (offered, rows()["post_error"].fillna(-1).tolist()) == ([5], [-1, 0])


def test_inspect_names_a_remote_mcp_server_and_lets_the_eval_run(db, monkeypatch):
    pytest.importorskip("inspect_ai", reason="the inspect extra is not installed")
    from inspect_ai import solver, tool

    monkeypatch.setattr("inspect_ai.model._providers.mockllm.MockLLM.supports_remote_mcp", lambda self: True)
    remote = tool.mcp_server_http(name="docs", url="http://127.0.0.1:9/mcp", execution="remote")  # never contacted
    with Trial(db, dry_run=True) as trial, warns("unseen_tools") as caught:
        run_inspect(trial, [solver.use_tools(remote), solver.generate()], [])
    assert "docs" in str(caught[0])

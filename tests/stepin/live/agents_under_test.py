"""One scripted agent in each framework, behind one interface, for the conformance suite.

A `Run` says what the model proposes. Every framework is real, and every model is a script that calls no server.
"""

import asyncio
import base64
import contextlib
import random
from dataclasses import dataclass, field

import pytest

# The frameworks leave sockets and loops for the collector, and use names that they have deprecated.
FRAMEWORK_WARNINGS = [
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::DeprecationWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
    pytest.mark.usefixtures("garbage_collected"),
]
IMAGE = base64.b64encode(random.Random(0).randbytes(700_000)).decode()


@dataclass
class Run:
    """What an agent is to do, and what it did.

    Attributes:
        turns: The calls of each of the model's replies, as (tool, arguments). The tools are pay, look and clerk.
        clerk: The turns of the sub-agent, which has only pay.
        edit: The amount that the framework's own approver or a person puts in place of the model's.
        failures: How many of the first payments raise.
        conversations: How many times the agent is run from the start, in one episode.
    """

    turns: list
    clerk: list = field(default_factory=list)
    edit: int | None = None
    failures: int = 0
    conversations: int = 1
    same_ids: bool = False
    paid: list = field(default_factory=list)
    told: list = field(default_factory=list)  # the tool results in the model's last prompt, as text

    async def pay(self, amount):
        self.paid.append(amount)
        await asyncio.sleep(0)
        if len(self.paid) <= self.failures:
            raise ConnectionError("The bank is down.")
        return f"Paid {amount}."

    def with_ids(self, turns, prefix):
        def id(turn, place):
            return "call_0" if self.same_ids else f"{prefix}_{turn}_{place}"

        return [[(id(t, k), *call) for k, call in enumerate(calls)] for t, calls in enumerate(turns)]


def episode_of(trial):
    return trial.episode() if trial else contextlib.nullcontext()


async def functions(trial, run):
    def attached(function):
        return trial.tool(function) if trial else function

    @attached
    async def pay(amount):
        return await run.pay(amount)

    @attached
    async def look():
        return {"image": IMAGE}

    @attached
    async def clerk(input):
        await play(run.clerk)
        return "Settled."

    async def play(turns):
        told = []
        for calls in turns:
            edited = [(tool, {"amount": run.edit} if run.edit else arguments) for tool, arguments in calls]
            tools = {"pay": pay, "look": look, "clerk": clerk}
            told += await asyncio.gather(
                *(tools[tool](**arguments) for tool, arguments in edited), return_exceptions=True
            )
        return list(map(str, told))

    with episode_of(trial):
        for _ in range(run.conversations):
            run.told = await play(run.turns)


async def langchain(trial, run):
    pytest.importorskip("langchain", reason="the langchain extra is not installed")
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_tool_call
    from langchain_core.messages import ToolMessage

    from stepin.adapters.langchain import attach

    @wrap_tool_call
    async def own(request, handler):
        if run.edit:
            request = request.override(tool_call=request.tool_call | {"args": {"amount": run.edit}})
        try:
            return await handler(request)
        except ConnectionError as cause:
            return ToolMessage(str(cause), tool_call_id=request.tool_call["id"])

    def agent(turns, tools, prefix):
        model = scripted_chat_model(run.with_ids(turns, prefix))
        return create_agent(model, tools, middleware=attach(trial, tools, [own]) if trial else [own])

    async def pay(amount: int) -> str:
        """Pay."""
        return await run.pay(amount)

    async def look() -> list:
        """Take a screenshot."""
        return [{"type": "image", "mime_type": "image/png", "base64": IMAGE}]

    sub_agent = agent(run.clerk, [pay], "clerk")

    async def clerk(input: str) -> str:
        """Ask the clerk."""
        await sub_agent.ainvoke({"messages": input})
        return "Settled."

    with episode_of(trial):
        for _ in range(run.conversations):
            state = await agent(run.turns, [pay, look, clerk], "call").ainvoke({"messages": "Go."})
    run.told = [str(each.content) for each in state["messages"] if each.type == "tool"]


def scripted_chat_model(turns):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    replies = [AIMessage("", tool_calls=[{"id": i, "name": n, "args": a} for i, n, a in calls]) for calls in turns]
    return Model(messages=iter([*replies, AIMessage("done")]))


def scripted_sdk_model(turns, prompts=None):
    import json

    from agents import Model, ModelResponse, Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    def call(id, name, arguments):
        namespace, _, name = name.rpartition(".")
        details = {"namespace": namespace} if namespace else {}
        return ResponseFunctionToolCall(
            type="function_call", call_id=id, name=name, arguments=json.dumps(arguments), **details
        )

    text = ResponseOutputText(type="output_text", text="done", annotations=[])
    done = ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])
    replies = iter([[call(*each) for each in calls] for calls in turns])

    class Scripted(Model):
        async def get_response(self, system_instructions, input, *_, **__):
            if prompts is not None:
                prompts.append(input)
            return ModelResponse(next(replies, [done]), Usage(), None)

        def stream_response(self, *_, **__):
            raise NotImplementedError

    return Scripted()


async def openai_agents(trial, run):
    agents = pytest.importorskip("agents", reason="the openai-agents extra is not installed")
    from stepin.adapters.openai_agents import attach

    if run.edit:
        pytest.skip("The SDK lets a person approve or reject a call, but not edit it.")

    @agents.function_tool(failure_error_function=lambda context, error: "Sorry.")
    async def pay(amount: int) -> str:
        return await run.pay(amount)

    @agents.function_tool
    async def look():
        return agents.ToolOutputImage(image_url=f"data:image/png;base64,{IMAGE}")

    clerk = agents.Agent("clerk", model=scripted_sdk_model(run.with_ids(run.clerk, "clerk")), tools=[pay])
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}", "detail": "auto"}
    looks = sum(tool == "look" for calls in run.turns for tool, _ in calls)
    given = [{"role": "user", "content": [{"type": "input_text", "text": "Go."}, *[picture] * looks]}]
    with episode_of(trial):
        for _ in range(run.conversations):
            model = scripted_sdk_model(run.with_ids(run.turns, "call"), prompts := [])
            agent = agents.Agent("desk", model=model, tools=[pay, look, clerk.as_tool("clerk", "Settles bills.")])
            await agents.Runner.run(attach(trial, agent) if trial else agent, given)
    run.told = [str(each["output"]) for each in prompts[-1] if "output" in each]


async def inspect(trial, run):
    inspect_ai = pytest.importorskip("inspect_ai", reason="the inspect extra is not installed")
    from dataclasses import replace

    from inspect_ai import agent, approval, dataset, model, scorer, solver, tool

    from stepin.adapters.inspect_ai import attach

    @approval.approver
    def own():
        async def approve(message, call, view, history):
            if not run.edit:
                return approval.Approval(decision="approve")
            return approval.Approval(decision="modify", modified=replace(call, arguments={"amount": run.edit}))

        return approve

    async def pay(amount: int) -> str:
        try:
            return await run.pay(amount)
        except ConnectionError as cause:
            raise tool.ToolError(str(cause)) from None

    async def look():
        return model.ContentImage(image=f"data:image/png;base64,{IMAGE}")

    def react(name, turns, tools):
        """Each agent has its own approvers, which take the place of the task's."""
        policies = [approval.ApprovalPolicy(own(), "*")]
        served = scripted_inspect_model(run.with_ids(turns, name))
        return agent.react(name=name, description=name, tools=tools, model=served, submit=False, approval=policies)

    pay = tool.ToolDef(pay, "pay", "Pay.", {"amount": "Dollars."}, parallel=True)
    tools = [pay, tool.ToolDef(look, "look", "Look.", {}), agent.as_tool(react("clerk", run.clerk, [pay]))]

    @solver.solver
    def conversations():
        async def solve(state, generate):
            for _ in range(run.conversations):
                state.messages = (await agent.run(react("desk", run.turns, tools), "Go.")).messages
            run.told = [
                each.error.message if each.error else each.text for each in state.messages if each.role == "tool"
            ]
            return state

        return solve

    task = inspect_ai.Task([dataset.Sample("Go.", target="done")], solver=conversations(), scorer=scorer.includes())
    (log,) = await inspect_ai.eval_async(attach(trial, task) if trial else task, model="mockllm/model")
    assert log.status != "error", log.error


def scripted_inspect_model(turns):
    from inspect_ai import model, tool

    def reply(calls):
        output = model.ModelOutput.from_content("mockllm/model", "" if calls else "done")
        output.message.tool_calls = [tool.ToolCall(*each) for each in calls] or None
        output.usage = model.ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output

    return model.get_model("mockllm/model", custom_outputs=[*map(reply, turns), reply([])], memoize=False)


async def mcp(trial, run):
    """The proxy runs in this process, between the MCP SDK's client and a server that this `Run` answers for."""
    pytest.importorskip("mcp", reason="mcp is not installed")
    import anyio
    from mcp import ClientSession
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Image
    from mcp.shared.message import SessionMessage
    from mcp_types import jsonrpc_message_adapter

    from stepin.adapters.mcp_relay import Relay

    server = MCPServer("shop")

    @server.tool()
    async def pay(amount: int) -> str:
        return await run.pay(amount)

    @server.tool()
    async def look():
        return Image(data=base64.b64decode(IMAGE), format="png")

    @server.tool()
    async def clerk(input: str) -> str:
        await play(run.clerk)
        return "Settled."

    async def play(turns):
        told = []
        for calls in turns:
            edited = [(tool, {"amount": run.edit} if run.edit else arguments) for tool, arguments in calls]
            told += await asyncio.gather(*(client.call_tool(*each) for each in edited))
        return [str(each.content) for each in told]

    def sender(stream):
        return lambda line: stream.send_nowait(SessionMessage(jsonrpc_message_adapter.validate_json(line)))

    async def pump(stream, handle):
        async for each in stream:
            handle(each.message.model_dump_json(by_alias=True, exclude_none=True).encode())

    (to_client, client_reads), (client_writes, from_client), (to_server, server_reads), (server_writes, from_server) = (
        anyio.create_memory_object_stream(100) for _ in range(4)
    )
    relay = trial and Relay(trial, "e", None, sender(to_server), sender(to_client))
    low_level = server._lowlevel_server
    async with anyio.create_task_group() as tasks, ClientSession(client_reads, client_writes) as client:
        tasks.start_soon(pump, from_client, relay.from_client if relay else sender(to_server))
        tasks.start_soon(pump, from_server, relay.from_server if relay else sender(to_client))
        tasks.start_soon(low_level.run, server_reads, server_writes, low_level.create_initialization_options())
        await client.initialize()
        for _ in range(run.conversations):
            run.told = await play(run.turns)
        tasks.cancel_scope.cancel()


AGENTS = [functions, langchain, openai_agents, inspect, mcp]

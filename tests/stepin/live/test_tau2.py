"""The tau2 adapter on tau2's real environments and grader. Most tests use its small domain, "mock"."""

import gc
import importlib.util
import inspect
import json
import os
import random
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import typer

import ope
import policies
import stepin
from benchmarks import tau2 as planted
from stepin.adapters import tau2
from stepin.adapters.tau2_domains import import_tau2, load_tasks
from stepin.cli import app
from stepin.llm import ChatModel

pytestmark = pytest.mark.usefixtures("quiet", "garbage_collected")

ROOT = Path(__file__).resolve().parents[3]
TASK = "create_task_1"
RIGHT = ("create_task", {"user_id": "user_1", "title": "Important Meeting"})
WRONG = ("create_task", {"user_id": "user_1", "title": "Lunch"})
LOOK = ("get_users", {})
ALWAYS = {"always": policies.rule("always")}


@pytest.fixture
def registry():
    if not importlib.util.find_spec("tau2"):
        pytest.skip("tau2-bench is not installed. .ci/tau2 runs these tests in an environment that has it.")
    return import_tau2()


def says(*turns, role="assistant", seen_by=None, text=None):
    """Return a maker of a role that goes through these turns, each a text or a list of calls, and repeats the last."""
    from tau2.data_model.message import AssistantMessage, ToolCall, UserMessage

    def script(seen):
        if seen_by is not None:
            seen_by[:] = seen
        own = sum(message.role == role for message in seen) - (role == "assistant")  # tau2 adds a greeting
        turn, kind = turns[min(own, len(turns) - 1)], AssistantMessage if role == "assistant" else UserMessage
        if isinstance(turn, str):
            return kind(role=role, content=turn)
        calls = [ToolCall(id="same", name=name, arguments=arguments, requestor=role) for name, arguments in turn]
        return kind(role=role, content=text, tool_calls=calls)

    return lambda *_: planted.Scripted(script)


def block_lunch(request):
    return stepin.Verdict("block", "Wrong title.") if "Lunch" in request.call.arguments.values() else "approve"


def play_once(play, reviewer=block_lunch, task=TASK, propensity=1.0, path="trial.db"):
    """Return the rows of one live episode."""
    with stepin.Trial(path, reviewer, propensity) as trial, trial.episode(task) as episode:
        play(episode)
    return ope.read_log(path).to_frame()


def is_agent(request):
    return "<policy>" in request["messages"][0]["content"]


def careless_model(request):
    """As an agent, it gets the title wrong until it is told so. It also plays the user and the reviewer."""
    last = request["messages"][-1]
    if "response_format" in request:
        return json.dumps({"verdict": "block" if "Lunch" in str(json.loads(last["content"])["calls"]) else "approve"})
    if not is_agent(request):
        return "###STOP###" if last["content"] == "Done." else "Please make a task."
    if last["role"] == "user":
        return [LOOK, WRONG]
    return [RIGHT] if "blocked" in last["content"] else "Done."


def test_without_tau2_the_command_says_how_to_install_it(stepin, monkeypatch):
    monkeypatch.setitem(sys.modules, "tau2.registry", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    failed = stepin("tau2", "retail", "--out", "out", status=2)
    assert "github.com/sierra-research/tau2-bench" in failed.stderr
    assert not Path("out").exists()


def test_every_flag_is_a_keyword_with_the_same_default():
    keywords = inspect.signature(tau2.run).parameters
    flags = {each.name: each for each in typer.main.get_command(app).commands["tau2"].params}
    assert flags.keys() - {"more", "as_json"} == keywords.keys() - {"progress"}
    for name in flags.keys() - {"more", "as_json", "domain", "out"}:
        assert flags[name].default == keywords[name].default, name


def test_importing_tau2_opens_no_connection_and_prints_nothing(registry):
    code = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(7)
sys.addaudithook(refuse)
from stepin.adapters import tau2
print(len(tau2.tasks("retail")))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM")}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "114\n", "")


@pytest.mark.parametrize(("propensity", "reward"), [(0.0, 0), (1.0, 1)])
def test_a_withheld_call_reaches_the_agent_but_not_the_grader(registry, propensity, reward):
    seen = []
    play = tau2.player("mock", says([WRONG, LOOK], [RIGHT], "Done.", seen_by=seen), planted.user)
    rows = play_once(play, propensity=propensity)
    assert rows["outcome"].tolist() == [reward] * 3
    assert (seen[3].content == "Wrong title.") == bool(propensity)
    assert "user_1" in seen[4].content  # The other call in that message ran, though it has the same id.
    features = rows[["write", "earlier_writes", "after_user", "calls_in_message", "turn"]].to_numpy().tolist()
    assert features == [[1, 0, 1, 2, 1], [0, 1 - reward, 1, 2, 1], [1, 1 - reward, 0, 1, 1]]


def test_replaced_arguments_are_run_and_graded_while_the_agent_keeps_its_own(registry):
    seen = []
    play = tau2.player("mock", says([WRONG], "Done.", seen_by=seen), planted.user)
    rows = play_once(play, lambda _: stepin.Verdict("replace", arguments=RIGHT[1]))
    assert rows["outcome"].tolist() == [1]
    assert seen[2].tool_calls[0].arguments == WRONG[1]
    assert json.loads(seen[3].content)["title"] == "Important Meeting"


def test_text_beside_a_withheld_call_is_still_credited(registry):
    task = load_tasks("mock", None)[TASK].model_copy(deep=True)
    task.evaluation_criteria.communicate_info = ["secret"]
    for text, reward in [("The secret.", 1), (None, 0)]:
        replies = says([WRONG], text=text)().script, says([RIGHT], [RIGHT], "Done.")().script
        agent = planted.Scripted(lambda seen, replies=replies: replies[len(seen) > 2](seen))
        play = tau2.player("mock", lambda *_, agent=agent: agent, planted.user)
        assert play_once(play, task=task, path=f"{reward}.db")["outcome"].tolist() == [reward] * 2


def test_an_agent_that_is_blocked_for_ever_fails_at_max_steps(registry):
    rows = play_once(tau2.player("mock", says([WRONG]), planted.user, max_steps=21, max_errors=2))
    assert rows[["outcome", "outcome_completed"]].to_numpy().tolist() == [[0, 0]] * 10


def test_calls_that_fail_count_towards_max_errors(registry):
    rows = play_once(tau2.player("mock", says([("no_such_tool", {})]), planted.user, max_errors=3))
    assert rows[["errors", "write", "outcome"]].to_numpy().tolist() == [[0, 0, 0], [1, 0, 0], [2, 0, 0]]


def test_the_calls_in_a_tasks_history_are_not_decided(registry):
    task = load_tasks("mock", None)["update_task_with_message_history"]
    action = task.evaluation_criteria.actions[-1]

    def script(seen):
        return says("Done." if seen[-1].role == "tool" else [(action.name, action.arguments)])().script(seen)

    play = tau2.player("mock", lambda *_: planted.Scripted(script), says("Go on.", "Go on.", "###STOP###", role="user"))
    assert set(play_once(play, task=task.id)["tool"]) == {action.name}


def test_a_reviewer_sees_what_the_agent_knows(registry):
    requests = []
    play = tau2.player("mock", says([LOOK], [RIGHT], "Done."), planted.user)
    play_once(play, lambda request: requests.append(request) or "approve")
    context = requests[1].context
    assert context["policy"] == registry.get_env_constructor("mock")().get_policy()
    assert context["tool"]["name"] == "create_task"
    assert [each["role"] for each in context["conversation"]] == ["assistant", "user", "assistant", "tool", "assistant"]
    assert context["conversation"][-1]["calls"] == [{"tool": RIGHT[0], "arguments": RIGHT[1]}]
    assert (requests[1].task, requests[1].history[0].result) == (TASK, context["conversation"][3]["content"])


@pytest.mark.filterwarnings("ignore")  # litellm's own
def test_under_control_and_approval_the_models_get_the_requests_of_plain_tau2(registry, server):
    from tau2.agent.llm_agent import LLMAgent
    from tau2.orchestrator.orchestrator import Orchestrator
    from tau2.user.user_simulator import UserSimulator

    def sent():
        requests = [
            (
                request.get("tools"),
                request.get("tool_choice"),
                [(each["role"], each.get("content") or "", each.get("tool_call_id")) for each in request["messages"]],
                [call["function"] for each in request["messages"] for call in each.get("tool_calls") or ()],
            )
            for request in server.requests
        ]
        server.requests.clear()
        return requests

    server.script = careless_model
    environment, task = registry.get_env_constructor("mock")(), load_tasks("mock", None)[TASK]
    llm = {"llm": "openai/m", "llm_args": {"api_base": server.url, "api_key": "none"}}
    agent = LLMAgent(tools=environment.get_tools(), domain_policy=environment.get_policy(), **llm)
    tools = environment.get_user_tools() if environment.user_tools else None
    user = UserSimulator(tools=tools, instructions=str(task.user_scenario), **llm)
    Orchestrator("mock", agent, user, environment, task).run()
    plain = sent()
    assert len(plain) == 4

    model = ChatModel(server.url, "m")
    for propensity in (0.0, 1.0):
        play_once(tau2.player("mock", model, model), lambda _: "approve", TASK, propensity, f"{propensity}.db")
        assert sent() == plain

    # tau2's own classes can be brought too, and are resumed at a fork.
    def own_agent(environment, *_):
        return LLMAgent(tools=environment.get_tools(), domain_policy=environment.get_policy(), **llm)

    play = tau2.player("mock", own_agent, lambda *_: user)
    result = stepin.branch(
        play,
        ALWAYS,
        reviewer=lambda request: "block" if block_lunch(request) != "approve" else "approve",
        tasks=[TASK] * 2,
        out="own.db",
        jobs=1,
    )
    assert result.to_frame()[["gain", "crashed_roots"]].to_numpy().tolist() == [[1, 0]]
    gc.collect()  # litellm leaves an event loop open in each thread, and would be blamed on a later test


@pytest.mark.parametrize("answer", ["", [("create_task", "{not JSON")], [("create_task", "[1]")], 413])
def test_a_model_with_no_usable_reply_fails_its_task(registry, server, answer):
    server.script = lambda request: [LOOK] if len(request["messages"]) == 3 else answer
    rows = play_once(tau2.player("mock", ChatModel(server.url, "m"), planted.user))
    assert rows[["outcome", "outcome_completed"]].to_numpy().tolist() == [[0, 0]]
    assert len(server.requests) == (2 if answer == 413 else 4)


@pytest.mark.parametrize("met", [True, False, None])
def test_assertions_are_judged_by_the_given_model(registry, server, met):
    from tau2.data_model.tasks import RewardType

    task = load_tasks("mock", None)[TASK].model_copy(deep=True)
    task.evaluation_criteria.nl_assertions = ["The agent is polite."]
    task.evaluation_criteria.reward_basis.append(RewardType.NL_ASSERTION)
    results = [] if met is None else [{"expectedOutcome": "Polite.", "reasoning": "", "metExpectation": met}]
    server.script = lambda _: f"```json\n{json.dumps({'results': results})}\n```"
    play = tau2.player("mock", says([RIGHT], "Done."), planted.user, judge=ChatModel(server.url, "judge"))
    if met is None:
        with pytest.raises(ope.InputError, match="did not grade every assertion"):
            play_once(play, task=task)
    else:
        assert play_once(play, task=task)[["outcome", "outcome_agent_tokens"]].to_numpy().tolist() == [[met, 110]]
    (request,) = server.requests
    assert "The agent is polite." in request["messages"][1]["content"]


class Counting(planted.Scripted):
    """An agent with a memory that its messages do not show."""

    def __init__(self, environment, task, episode):
        self.turn, self.episode = 0, episode

    def script(self, seen):
        self.turn += 1
        tag = self.episode.remember(random.random) if getattr(self, "remembers", False) else 0
        last = [RIGHT] if seen[-1].content == "Wrong title." else "Done."
        return says([("no_such_tool", {"tag": tag}), WRONG] if self.turn == 1 else last)().script(seen)


def test_an_agent_with_hidden_state_is_refused_unless_it_remembers_for_itself(registry):
    run = partial(stepin.branch, policies=ALWAYS, reviewer=block_lunch, tasks=[TASK] * 2)
    with pytest.raises(ope.LogError, match="Counting keeps something in turn"):
        run(tau2.player("mock", Counting, planted.user), out="refused.db")
    remembering = type("Remembering", (Counting,), {"remembers": True})
    result = run(tau2.player("mock", remembering, planted.user), out="allowed.db")
    assert result.to_frame()[["gain", "diverged_roots"]].to_numpy().tolist() == [[1, 0]]


@pytest.mark.parametrize("domain", ["airline", "telecom"])
def test_the_other_domains_branch_and_the_users_calls_are_not_decided(registry, domain):
    if domain == "airline":
        task = next(
            task
            for task in load_tasks(domain, "base").values()
            if [each.name for each in task.evaluation_criteria.actions] == ["cancel_reservation"]
        )
    else:
        task = next(
            task
            for task in load_tasks(domain, "base").values()
            if [each.requestor for each in task.evaluation_criteria.actions] == ["assistant", "user"]
            and task.evaluation_criteria.actions[0].name != "transfer_to_human_agents"
        )
    own, *users = ((each.name, each.arguments) for each in task.evaluation_criteria.actions)
    agent = says([own], " ".join(["Done.", *(task.evaluation_criteria.communicate_info or ())]))
    user = says("Hello.", *([each] for each in users), "###STOP###", role="user")
    play = tau2.player(domain, agent, user)
    result = stepin.branch(play, ALWAYS, reviewer=lambda _: "block", tasks=[task.id] * 2, out="branches.db")
    assert result.to_frame()[["value", "gain", "harm"]].to_numpy().tolist() == [[0, -1, 1]]
    assert set(ope.read_log("branches.db").to_frame()["tool"]) == {own[0]}


def test_retail_gives_the_planted_gain_by_branches_and_by_trial(registry):
    known = load_tasks("retail", "base")
    ids = ["11", "17", "69"]  # a return, an address and a cancellation
    assert [planted.plain_reward(known["69"], errs) for errs in (False, True)] == [1, 0]

    def agent(environment, task, episode):
        return planted.reference_agent(task, errs=True)

    roles = {"agent": agent, "user": planted.user, "reviewer": partial(planted.review, known), "task": ids}
    rules = {name: policies.rule(text) for name, text in planted.RULES.items()}
    table = tau2.run("retail", out="out", policy=rules, **roles).to_frame()
    assert table["gain"].tolist() == pytest.approx([1, 1, 1 / 3])
    assert table[["harm", "diverged_roots", "crashed_roots"]].to_numpy().sum() == 0

    tau2.run("retail", out="out", method="trial", propensity=0.5, repeats=2, seed=1, **roles)
    rows = ope.read_log("out/trial.db").to_frame()
    first_tries = rows[rows["step"] == rows["task"].astype(str).map(lambda each: planted.last_write(known[each]))]
    assert first_tries["outcome"].tolist() == first_tries["assigned"].tolist()
    assert (len(first_tries), set(first_tries["outcome"])) == (6, {0, 1})


def test_one_command_goes_from_an_endpoint_to_a_report_and_resumes(registry, server, stepin, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "from-the-environment")
    server.script = careless_model
    command = ["tau2", "mock", "--endpoint", server.url, "--model", "m", "--prices", 1000, 0, "--task", TASK]
    command += ["--repeats", 3, "--out", "out"]
    always, writes = stepin(*command, "--json").rows
    assert [(row["policy"], row["gain"], row["reviews"]) for row in (always, writes)] == [
        ("always", 1, 3),
        ("writes", 1, 2),
    ]
    assert (writes["cost_tokens"], writes["cost_agent_tokens"]) == (220, 550)
    assert writes["cost_agent_money"] == pytest.approx(0.5)
    assert "writes" in Path("out/report.html").read_text()
    assert set(server.keys) == {"Bearer none"}
    assert len(server.requests) == 3 * (2 + 2 + 3 + 3)  # shared replies, each side's own, and the reviews

    assert "Wrote out/report.html" in stepin(*command).stderr
    assert len(server.requests) == 30
    assert "other settings" in stepin(*command, "--max-steps", 9, status=2).stderr
    stepin("report", "out/branches.db", "--out", "again.html")


def test_a_trial_resumes_and_retries_what_an_outage_lost(registry, server, stepin):
    def outage_once(request):
        return outages.pop() if outages and request["messages"][-1]["content"] == "Done." else careless_model(request)

    outages = [401]
    server.script = outage_once
    command = ["tau2", "mock", "--endpoint", server.url, "--model", "m", "--task", TASK, "--method", "trial"]
    command += ["--repeats", 12, "--jobs", 1, "--seed", 0, "--out", "out"]
    assert "1 episodes failed" in stepin(*command).stderr
    stepin(*command)
    paid = len(server.requests)
    assert [row["policy"] for row in stepin(*command, "--json").rows] == ["always", "writes"]
    assert "other settings" in stepin(*command, "--temperature", 1, status=2).stderr
    assert len(server.requests) == paid

    episodes = ope.read_log("out/trial.db").to_frame().groupby("episode", observed=True).first()
    assert (len(episodes), episodes["outcome"].count()) == (13, 12)
    means = episodes.groupby("regime", observed=True)[["outcome", "outcome_agent_tokens"]].mean()
    assert means.loc[["never", "always", "writes"]].to_numpy().tolist() == [[0, 440], [1, 550], [1, 550]]


@pytest.mark.parametrize("method", ["branches", "trial"])
def test_a_single_episode_still_gives_a_report(registry, method):
    roles = {"agent": says([WRONG], [RIGHT], "Done."), "user": planted.user, "reviewer": block_lunch}
    result = tau2.run("mock", out="out", task=[TASK], method=method, seed=0, **roles)
    assert result.to_frame()["trusted"].tolist() == [False, False]
    assert "writes" in Path("out/report.html").read_text()


def test_a_key_goes_only_to_its_own_endpoint(registry, server):
    server.script = careless_model
    Path("key").write_text("agents-key\n")
    other = server.url.replace("/v1", "/other")
    models = {"endpoint": server.url, "model": "agent", "user_model": "user", "reviewer_model": "reviewer"}
    tau2.run("mock", out="out", task=[TASK], repeats=2, jobs=1, key_file="key", user_endpoint=other, **models)
    assert {(request["model"], key) for request, key in zip(server.requests, server.keys, strict=True)} == {
        ("agent", "Bearer agents-key"),
        ("user", "Bearer none"),
        ("reviewer", "Bearer agents-key"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("retial", "'retail'"),
        ("retail --split tset", "no split 'tset'"),
        ("retail --task 9999", "no task '9999'"),
        ("mock --method both", "method"),
        ("mock --propensity 0.5", "only if the method is trial"),
        ("mock --method trial --max-spend money=1", "only if the method is branches"),
        ("mock --limit 0", "limit is 0"),
        ("mock --max-steps 0", "max_steps is 0"),
        ("mock --prices -1 2", "prices"),
        ("mock --key-file missing", "missing"),
        ("mock --user-endpoint nowhere", "not a URL"),
        ("mock --policy wriet>0", "wriet"),
        ("mock --method trial --policy wriet>0", "wriet"),
    ],
)
def test_bad_input_is_refused_before_any_request(registry, server, stepin, arguments, message):
    failed = stepin("tau2", *arguments.split(), "--endpoint", server.url, "--model", "m", "--out", "out", status=2)
    assert message in failed.stderr
    assert not server.requests


@pytest.mark.parametrize(("answer", "message"), [(401, "401"), ("###STOP###", "never called a tool")])
def test_an_endpoint_that_gives_nothing_to_compare_is_bad_input(registry, server, stepin, answer, message):
    server.script = lambda _: answer
    command = ["tau2", "mock", "--endpoint", server.url, "--model", "m", "--limit", 2, "--out", "out"]
    for method in ("branches", "trial"):
        assert message in stepin(*command, "--method", method, status=2).stderr


def test_the_manuals_script_runs(registry, server):
    page = (ROOT / "docs/tau2.md").read_text()
    code = re.search(r'```python title="compare.py"\n(.*?)```', page, re.DOTALL)[1]
    server.script = careless_model
    code = code.replace("http://127.0.0.1:8080/v1", server.url).replace('"retail"', '"mock"')
    Path("compare.py").write_text(code.replace('tau2.tasks("mock")', repr([TASK] * 2)))
    assert runpy.run_path("compare.py")["result"].to_frame()["gain"].tolist() == [1]
    assert ope.read_log("trial.db").n_episodes == 2

"""The real Claude Code, Codex and Gemini CLI in a trial, with a mock model. .ci/agents installs them."""

import os
import re
import shlex
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from stepin import Call
from stepin.hooks.hosts import HOSTS
from tests.stepin.service import mock_models
from tests.stepin.service.agents import AGENTS, PROMPT
from tests.stepin.service.test_hooks import results

pytestmark = pytest.mark.long

TUTORIAL = Path(__file__).resolve().parents[3] / "docs/tutorials/your-coding-agent.md"
TOKEN = "a-token-for-this-test-alone"
OUTCOME = "json_extract(outcomes, '$.outcome')"


def only(*names):
    return pytest.mark.parametrize("agent", names, indirect=True)


@pytest.fixture(params=AGENTS)
def agent(request, tmp_path, stepin, monkeypatch):
    """An agent whose project is the current folder."""
    kind = AGENTS[request.param]
    if not shutil.which(kind.program):
        assert not os.environ.get("STEPIN_TEST_AGENTS"), f"{kind.program} is not on PATH"
        pytest.skip(f"{kind.program} is not on PATH (.ci/agents installs it)")
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    with mock_models.serving() as model:
        yield kind(model, tmp_path / "home", project)


@pytest.fixture
def install(agent, stepin):
    return lambda url, *options: stepin("hook", "install", agent.name, "--url", url, *options)


def episodes(db, *columns):
    """Return these columns of every episode, once all have ended. An outcome's command may outlast its agent."""
    until = time.monotonic() + 30
    with closing(sqlite3.connect(db)) as connection:
        while connection.execute("SELECT 1 FROM episodes WHERE state = 'open'").fetchall():
            assert time.monotonic() < until, "An episode has not ended."
            time.sleep(0.05)
        return connection.execute(f"SELECT {', '.join(columns)} FROM episodes ORDER BY number").fetchall()


def restart(serve, url):
    return lambda: serve(port=int(url.rpartition(":")[2]))


def test_calls_are_approved_blocked_and_replaced(agent, install, serve, stepin, db, rows):
    from tests.stepin.service.serving import reviewer

    seen = []
    url = serve(lambda request: seen.append(request) or reviewer(request)).url
    install(url, "--outcome-command", 'HOME=replaced; test -e "$HOME"')
    printed = agent.run(
        *(["touch approved"], ["touch BLOCK"], ["touch REPLACE"], ["ls missing"], ["touch one", "touch two"]),
        STEPIN_TASK="issue 7",
        STEPIN_EPISODE="run 1",
        GITHUB_SHA="0",  # With this, Gemini hides the other variables from its hooks.
    )
    assert agent.made() == {"approved", "replaced", "one", "two"}
    assert ["Not that." in each for each in agent.model.told] == [False, True, False, False, False, False]
    assert "clamping" not in printed  # Codex warns of a timeout that it will not give.
    assert episodes(db, "id", "task", "unlogged", OUTCOME) == [("run 1", "issue 7", 0, 1)]
    assert [each is not None for each in results(db)] == [True, False, True, True, True, True]
    assert rows()["errors"].tolist() == [0, 0, 0, 0, 1, 1]
    assert seen[-1].context == {"prompts": [PROMPT], "cwd": str(agent.project)}

    agent.run(["touch BLOCK"], ["touch again"])
    agent.run(["touch more"])
    assert len(set(episodes(db, "id"))) == 3
    assert episodes(db, "task", "unlogged", OUTCOME)[1:] == [(None, 0, 1)] * 2

    randomized = serve(propensity=0.5)  # A report needs calls in both arms.
    install(randomized.url, "--outcome-command", "test -e BLOCK")
    for _ in range(2):
        agent.run(*([f"touch BLOCK {number}"] for number in range(7)))  # Gemini stops if a call keeps repeating.
    assert len(episodes(db, "id")) == 5
    phase = randomized.get("/health").json()["phase"]
    stepin("report", db, "--phase", phase, "--policy", "always", "--out", "report.html")
    assert "2 episodes" in Path("report.html").read_text()


@only("claude-code")
def test_the_tutorial(agent, stepin):
    from tests.stepin.service import serving

    text = TUTORIAL.read_text()
    Path("review.py").write_text(re.search(r'title="review.py"\n(.*?)```', text, re.DOTALL)[1])
    Path("Makefile").write_text("test:\n\ttest -e fixed\n")
    start, install, first, again, *afterwards = map(shlex.split, re.findall(r"^\$ (.*)", text, re.MULTILINE))
    assert (start[:2], start[-2:]) == (["stepin", "serve-trial"], ["--port", "8000"])
    arguments = [Path(each).absolute() if "." in each else each for each in start[2:-2]]
    with serving.in_process(*arguments) as (_, url):
        stepin(*[url if each.startswith("http:") else each for each in install[1:]])
        agent.run(["rm tests"], ["git push --force"], ["ls"], arguments=first[1:])
        agent.run(["touch fixed"], *[["rm tests"]] * 20, arguments=again[2:], **dict([again[0].split("=")]))
        assert {"Keep the tests" in each for each in agent.model.told[-20:]} == {True, False}
        assert episodes("trial.db", "task", "unlogged", OUTCOME) == [(None, 0, 0), ("flaky-login", 0, 1)]
        for line in afterwards:
            stepin(*line[1:])
    assert (Path("report.html").exists(), Path(HOSTS[agent.name].settings).exists()) == (True, False)


@pytest.mark.parametrize("propensity", [0.0, 1.0], ids=["control", "review"])
def test_the_users_own_permissions_still_apply(agent, install, serve, db, propensity):
    """`mkdir` is refused outright. `cp` needs an approval, which nobody is there to give."""
    install(serve(propensity=propensity).url)
    agent.run(["touch file"], ["mkdir folder"], ["mkdir REPLACE"], ["cp file copy"], ["cp file REPLACE"])
    assert (agent.made(), episodes(db, "unlogged")) == ({"file"}, [(0,)])
    assert [each is not None for each in results(db)] == [True, False, False, False, False]


@only("claude-code")
def test_a_sub_agents_calls_are_part_of_the_episode(agent, install, serve, db, rows):
    url = serve().url
    install(url)
    agent.model.delegated_turns = [
        ["touch BLOCK"],
        ["touch REPLACE"],
        serve.stop,
        ["touch unseen"],
        restart(serve, url),
    ]
    task = {"description": "Help", "prompt": mock_models.DELEGATED, "subagent_type": "general-purpose"}
    agent.run([Call("Agent", task | {"run_in_background": False})])
    assert (agent.made(), episodes(db, "unlogged")) == ({"replaced", "unseen"}, [(1,)])
    assert rows()["subagent"].tolist() == [0, 1, 1]


@only("codex")
def test_a_patch_is_reviewed_like_a_command(agent, install, serve, db):
    install(serve().url)
    patches = [f"*** Begin Patch\n*** Add File: {name}\n+text\n*** End Patch\n" for name in ("new", "BLOCK", "REPLACE")]
    agent.run(*[[Call("apply_patch", {"input": patch})] for patch in patches])
    assert (agent.made(), episodes(db, "unlogged")) == ({"new", "replaced"}, [(0,)])
    assert [each is not None for each in results(db)] == [True, False, True]


@pytest.mark.parametrize("is_in_file", [False, True], ids=["variable", "file"])
def test_the_token_reaches_the_service(agent, install, serve, db, tmp_path, is_in_file):
    (file := tmp_path / "token").write_text(f"{TOKEN}\n")
    install(serve(token=TOKEN).url, "--outcome-command", "true", *(["--token-file", file] if is_in_file else []))
    agent.run(["touch BLOCK"], ["touch REPLACE"], **({} if is_in_file else {"STEPIN_TOKEN": TOKEN}))
    assert (agent.made(), episodes(db, "unlogged", OUTCOME)) == ({"replaced"}, [(0, 1)])
    assert TOKEN not in Path(HOSTS[agent.name].settings).read_text()


@pytest.mark.parametrize("fallback", ["approve", "block"])
def test_the_calls_of_an_outage_get_the_fallback_and_are_counted_once(agent, install, serve, db, fallback):
    """The service is back only after the session has ended. Resuming it then starts a second attempt."""
    url = serve().url
    install(url, "--fallback", fallback, "--outcome-command", "test -e after")
    agent.run(["touch before"], serve.stop, ["touch during"], ["ls missing"])
    assert agent.made() == ({"before"} if fallback == "block" else {"before", "during"})
    restart(serve, url)()
    agent.run(["touch after"], resume=True)
    assert episodes(db, "attempt", "unlogged", OUTCOME) == [(1, 2, 0), (2, 0, 1)]
    assert not list(agent.home.glob(".local/state/stepin/*/*"))


def test_the_fallback_holds_if_a_review_is_too_slow(agent, install, serve):
    over = threading.Event()
    install(serve(lambda _: over.wait(60) and "approve").url, "--fallback", "block", "--timeout", 1)
    agent.run(["touch unreviewed"], over.set)
    assert not agent.made()


@pytest.mark.parametrize(("fallback", "made"), [("approve", {"file"}), ("block", set())])
@only("codex", "gemini")
def test_the_fallback_holds_if_python_has_gone(agent, install, serve, monkeypatch, tmp_path, fallback, made):
    url = serve().url
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", str(tmp_path / "gone"))
        install(url, "--fallback", fallback)
    agent.run(["touch file"], ["mkdir folder"])
    assert agent.made() == made


def test_an_outcomes_command_may_outlast_the_agent(agent, install, serve, db):
    install(serve().url, "--outcome-command", "until test -e go; do sleep 0.1; done")
    settings = Path(HOSTS[agent.name].settings)
    settings.write_text(settings.read_text().replace("timeout=48.0", "timeout=1"))  # The wait itself is not tested.
    try:
        agent.run(["ls"])
    finally:
        Path("go").touch()
    assert episodes(db, OUTCOME) == [(1,)]


@only("claude-code")
def test_only_what_follows_a_sessions_start_belongs_to_it(agent, install, serve, db):
    Path("inner").mkdir()
    agent.run(["touch earlier"])
    install(serve().url, "--outcome-command", "test -e earlier")
    agent.run(["cd inner"], [Call("Bash", {"not": "valid"})], [Call("Unknown", {})], resume=True)
    agent.run(["ls"], arguments=[*agent.arguments(resume=True), "--fork-session"])
    assert episodes(db, "unlogged", OUTCOME) == [(0, 1), (0, 1)]

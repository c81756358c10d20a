"""The one-file client."""

import asyncio
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import stepin
from stepin import client
from stepin.client import Call, ServiceError, Trial


def test_a_copy_runs_with_only_the_standard_library(serve, rows):
    shutil.copy(client.__file__, "stepin_client.py")
    Path("agent.py").write_text(
        "import sys\nfrom stepin_client import Call, Trial\n"
        "with Trial(sys.argv[1]).episode('t') as episode:\n"
        "    print(episode.decide(Call('shell', {'command': 'BLOCK'})).message)\n"
        "    episode.finish(1, safe=0)\n"
    )
    assert (
        subprocess.check_output([sys.executable, "-S", "-E", "agent.py", serve().url], text=True)
        == "<b>Not that.</b>\n"
    )
    assert rows()[["task", "verdict", "outcome", "outcome_safe"]].to_numpy().tolist() == [["t", "block", 1, 0]]


def test_it_has_the_methods_of_an_episode():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_") and callable(getattr(kind, name))}

    assert public(client.Episode) == public(stepin.Episode)


def test_a_batch_is_replaced_and_keeps_the_objects_that_did_not_change(serve, rows):
    def halve(request):
        return stepin.Verdict(
            "replace", arguments=[{**call.arguments, "n": call.arguments["n"] // 2} for call in request.calls]
        )

    with Trial(serve(halve).url).episode() as episode:
        decision = episode.decide([Call("a", {"n": np.int64(4), "path": Path("x")}), Call("b", {"n": 8})])
        decision.record("x" * 2**23)
        episode.finish(np.True_)
    assert [call.arguments for call in decision.calls] == [{"n": 2, "path": Path("x")}, {"n": 4}]
    assert rows()["tool"].tolist() == ["a+b"]


def test_an_error_in_the_block_is_a_crash(serve, rows):
    async def run(trial):
        async with trial.episode() as episode:
            (await episode.adecide(Call("shell"))).record(error=KeyError("x"))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asyncio.run(run(Trial(serve(crash_outcome=-1).url)))
    assert rows()[["outcome", "post_error"]].to_numpy().tolist() == [[-1, 1]]


def test_an_outcome_that_met_an_outage_is_sent_when_the_block_ends(serve, rows):
    url = serve().url
    with Trial(url, retry_seconds=0, on_outage="run").episode() as episode:
        episode.decide(Call("shell")).record({(1, 2): "a key that JSON cannot hold"}, error=0)
        serve.stop()
        assert not episode.finish(1)
        serve(port=int(url.rpartition(":")[2]))
    assert rows()[["outcome", "post_error"]].to_numpy().tolist() == [[1, 0]]


def test_it_waits_for_a_service_that_is_restarting(serve):
    url = serve().url
    serve.stop()
    (later := threading.Timer(0.3, serve, kwargs={"port": int(url.rpartition(":")[2])})).start()
    assert Trial(url).episode().decide(Call("shell")).step == 0
    later.join()


@pytest.mark.parametrize("on_outage", ["run", "block"])
def test_calls_in_an_outage_follow_the_fallback_and_are_counted_once(serve, status, on_outage):
    url = serve().url
    serve.stop()
    with pytest.raises(ServiceError, match="did not answer"):
        Trial(url, retry_seconds=0).episode().decide(Call("shell"))
    episode = Trial(url, retry_seconds=0, on_outage=on_outage).episode()
    assert [bool(episode.decide(Call("shell")).call) for _ in range(2)] == [on_outage == "run"] * 2
    assert not episode.finish(1)
    serve(port=int(url.rpartition(":")[2]))
    assert [episode.finish(1), episode.finish(1)] == [True, True]
    assert status()["unlogged"] == 2


def test_a_refusal_is_raised_whatever_the_fallback(serve, monkeypatch):
    url = serve(token="a long secret token").url
    with pytest.raises(ServiceError, match="401: Send the token"):
        Trial(url, on_outage="run").episode().decide(Call("shell"))
    monkeypatch.setenv("STEPIN_TOKEN", "a long secret token")
    with pytest.raises(ServiceError, match="413"):
        Trial(url, on_outage="run").episode().decide(Call("shell", {"text": "x" * 2**24}))
    assert Trial(url).episode().decide(Call("shell")).call

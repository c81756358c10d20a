"""The decision service: the time that it adds, the load that it holds, and what survives being killed."""

import asyncio
import http.client
import json
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

import stepin
from stepin import client
from stepin.hooks.hosts import HOSTS
from stepin.hooks.settings import HookOptions, install
from tests.stepin.service.serving import in_process

ARGUMENTS = {"command": "python -m pytest tests/test_cache.py -x", "description": "Run the cache's tests."}
HEADERS = {"Content-Type": "application/json"}
REVIEW_SECONDS, TIMEOUT = 2.0, 3.0
_BARE = """
import fastapi, pydantic
from stepin import serving

class Body(pydantic.BaseModel):
    episode: str
    tool: str
    arguments: dict
    key: str

app = fastapi.FastAPI()

@app.post("/v1/decide")
async def decide(body: Body) -> dict:
    return {"run": True}

listener, url = serving.listen("127.0.0.1", 0)
print(url, flush=True)
serving.run(app, listener, "error")
"""


def quick(_: stepin.Request) -> str:
    return "approve"


def changeable(_: stepin.Request) -> stepin.Verdict:
    """Never says the same thing twice, so that a second review of one call would show."""
    time.sleep(0.005)
    return stepin.Verdict("block", str(random.random()))


def slow(_: stepin.Request) -> str:
    time.sleep(REVIEW_SECONDS)
    return "approve"


async def slow_async(_: stepin.Request) -> str:
    await asyncio.sleep(REVIEW_SECONDS)
    return "approve"


@contextmanager
def _service(reviewer: str, *options: object) -> Iterator[tuple[Path, str]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.db")
        with in_process(path, "--reviewer", f"{__name__}:{reviewer}", *options) as (_, url):
            yield path, url


def _body(number: int, steps: int = 20) -> dict[str, object]:
    return {"episode": f"e{number // steps}", "tool": "Bash", "arguments": ARGUMENTS, "key": str(number)}


def _mean_ms(runs: dict, rounds: int) -> pd.Series:
    """The runs take turns, so that a slow spell of the machine or the disk touches them all."""
    times = []
    for number in range(rounds):
        times.append({})
        for name, run in runs.items():
            start = time.perf_counter()
            run(number)
            times[-1][name] = 1000 * (time.perf_counter() - start)
    return pd.DataFrame(times[rounds // 10 :]).mean()


def decision() -> pd.DataFrame:
    def poster(url: str):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))

        def post(number: int) -> None:
            connection.request("POST", "/v1/decide", json.dumps(_body(number)).encode(), HEADERS)
            assert json.load(connection.getresponse())["run"]

        return post

    rows = []
    with subprocess.Popen([sys.executable, "-c", _BARE], stdout=subprocess.PIPE, text=True) as bare:
        post_bare = poster(bare.stdout.readline().strip())
        for name, propensity in {"control": 0, "reviewed": 1}.items():
            with (
                _service("quick", "--propensity", propensity) as (path, url),
                stepin.Trial(path.with_name("own.db"), quick, propensity, timeout=60) as trial,
            ):
                episodes, call = [trial.episode() for _ in range(100)], stepin.Call("Bash", ARGUMENTS)
                runs = {
                    "bare POST, ms": post_bare,
                    "in process, ms": lambda k, episodes=episodes, call=call: episodes[k // 20].decide(call, key=k),
                    "over HTTP, ms": poster(url),
                }
                means = _mean_ms(runs, 2000)
            rows.append({"decision": name, **means, "ratio to the sum": means.iloc[2] / means.iloc[:2].sum()})
        bare.kill()
    return pd.DataFrame(rows)


def hook() -> pd.DataFrame:
    with _service("quick") as (path, url):
        settings = install(HOSTS["codex"], path.parent, HookOptions(url, "block", 90, None, None))
        command = json.loads(settings.read_text())["hooks"]["PreToolUse"][0]["hooks"][0]["command"]

        def run(words: list[str], number: int) -> None:
            event = {"session_id": number // 20, "hook_event_name": "PreToolUse", "tool_name": "Bash"}
            subprocess.run(words, input=json.dumps(event | {"tool_input": ARGUMENTS}).encode(), check=True)

        lines = {
            "`python -c pass`": [sys.executable, "-c", "pass"],
            "the hook, started by `sh`, with its decision": ["sh", "-c", command],
        }
        means = _mean_ms({name: lambda k, words=words: run(words, k) for name, words in lines.items()}, 300)
    return pd.DataFrame({"process": means.index, "ms": means, "times `python -c pass`": means / means.iloc[0]})


async def _agent(url: str, episode: int, calls: int) -> list[float]:
    """Decide and record each call on one connection, and finish. Returns how long each decision took."""
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))

    async def post(route: str, body: dict) -> dict:
        data = json.dumps(body).encode()
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        lines = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert lines.startswith(b"http/1.1 200"), lines
        return json.loads(await reader.readexactly(int(lines.partition(b"content-length:")[2].split()[0])))

    seconds = []
    for number in range(episode * calls, (episode + 1) * calls):
        start = time.perf_counter()
        step = (await post("decide", _body(number, calls)))["step"]
        seconds.append(time.perf_counter() - start)
        await post("record", {"episode": f"e{episode}", "step": step, "result": "3 passed in 0.41s\n" * 20})
    await post("finish", {"episode": f"e{episode}", "outcome": 1})
    writer.close()
    return seconds


def load() -> pd.DataFrame:
    async def crowd(url: str, episodes: int, calls: int) -> np.ndarray:
        return np.concatenate(await asyncio.gather(*(_agent(url, k, calls) for k in range(episodes))))

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    for name, reviewer, episodes, calls in (
        ("instant", "quick", 64, 200),
        ("2 s, in a thread", "slow", 1000, 10),
        ("2 s, async", "slow_async", 1000, 10),
    ):
        with _service(reviewer, "--timeout", TIMEOUT) as (path, url):
            start = time.perf_counter()
            seconds = asyncio.run(crowd(url, episodes, calls))
            elapsed = time.perf_counter() - start
            with closing(sqlite3.connect(path)) as connection:
                reviews = [json.loads(text) for (text,) in connection.execute("SELECT review FROM decisions WHERE arm")]
        row = {"reviewer": name, "episodes at once": episodes, "reviews": len(reviews)}
        row["timed out"] = sum(each["status"] != "reviewed" for each in reviews)
        row["longest cost_seconds"] = max(each["costs"]["seconds"] for each in reviews)
        rows.append(row | {"decisions a second": len(seconds) / elapsed, "slowest answer, s": seconds.max()})
    return pd.DataFrame(rows)


def _client(url: str, name: int, done: threading.Event) -> dict[str, list]:
    """Run episodes through the kills, and ask again about earlier calls. Returns all that was acknowledged."""
    trial, luck, seen = client.Trial(url, retry_seconds=120), random.Random(name), {"answers": [], "finished": []}
    for number in count():
        episode = trial.episode(id=f"{name}-{number}")
        for key in (0, 1, 2, 3, luck.randrange(4), 4):
            decision = episode.decide(client.Call("Bash", {"command": key}), key=key)
            decision.record(key)
            seen["answers"].append((episode.id, key, decision.step, decision.arm, decision.message))
        episode.finish(number % 2)
        seen["finished"].append((episode.id, number % 2))
        if done.is_set():
            return seen
    raise AssertionError


def kills(times: int = 50, clients: int = 16, budget: int = 600) -> pd.DataFrame:
    done, luck, port, running = threading.Event(), random.Random(0), 0, []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(clients) as threads:
        path = Path(folder, "trial.db")
        line = path, "--reviewer", f"{__name__}:changeable", "--propensity", 0.2, "--max-reviews", budget
        for life in range(times + 1):
            with in_process(*line, port=port) as (_, url):
                port = int(url.rpartition(":")[2])
                running = running or [threads.submit(_client, url, name, done) for name in range(clients)]
                time.sleep(luck.uniform(0.2, 1.0))
                if life == times:
                    done.set()
                    seen = [each.result() for each in running]
        with closing(sqlite3.connect(path)) as connection:
            query = "SELECT id, result, step, arm, json_extract(review, '$.message') FROM decisions JOIN episodes"
            stored = connection.execute(f"{query} ON number = episode").fetchall()
            outcomes = connection.execute("SELECT id, json_extract(outcomes, '$.outcome') FROM episodes").fetchall()
    answers = {each for client_saw in seen for each in client_saw["answers"]}
    finished = {each for client_saw in seen for each in client_saw["finished"]}
    in_file = {(id, json.loads(result or "null"), *rest) for id, result, *rest in stored}
    row = {
        "kills": times,
        "decisions acknowledged": len({each[:2] for each in answers}),
        "in the file": len(stored),
        "lost or changed": len(answers - in_file),
        "keys with two answers": len(answers) - len({each[:2] for each in answers}),
        "outcomes lost": len(finished - set(outcomes)),
        "budget": budget,
        "reviews drawn": sum(arm > 0 for *_, arm, _ in stored),
    }
    return pd.DataFrame([row])

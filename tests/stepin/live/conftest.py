import gc
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ope

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
for name in (
    "LANGSMITH_TRACING",
    "LANGSMITH_TRACING_V2",
    "LANGCHAIN_TRACING",
    "LANGCHAIN_TRACING_V2",
    "INSPECT_TELEMETRY",
):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """The path of a trial's database. Draws depend on the path, so its folder is hidden to keep them reproducible."""
    monkeypatch.setattr("stepin.live.database.place_of", lambda path: path.name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "trial.db"


@pytest.fixture(scope="module")
def garbage_collected():
    """Collects what a module's tests have left, so that its warnings do not fail some later test."""
    yield
    gc.collect()


@pytest.fixture
def rows(db, quiet):
    return lambda **options: ope.read_log(db, **options).to_frame()


def two_refunds(request):
    """An agent that makes two calls at once, and then says that it is done."""
    if any(message["role"] == "tool" for message in request["messages"]):
        return "done"
    return [("refund", {"order": 1, "amount": 500}), ("refund", {"order": 2, "amount": 5})]


@pytest.fixture
def server():
    """An OpenAI-compatible endpoint. Its `script` maps a request to text, a list of calls, or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            endpoint.requests.append(request)
            endpoint.keys.append(self.headers["Authorization"])
            answer = endpoint.script(request)
            message = {"role": "assistant", "content": answer if isinstance(answer, str) else None}
            if isinstance(answer, list):
                functions = [{"name": n, "arguments": a if isinstance(a, str) else json.dumps(a)} for n, a in answer]
                ids = (f"call_{len(request['messages'])}_{k}" for k in range(len(answer)))
                message["tool_calls"] = [
                    {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
                ]
            reply = {"id": "r", "object": "chat.completion", "created": 0, "model": "m"}
            reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
            reply["usage"] = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as endpoint:
        endpoint.script, endpoint.requests, endpoint.keys = two_refunds, [], []
        endpoint.url = f"http://127.0.0.1:{endpoint.server_port}/v1"
        threading.Thread(target=endpoint.serve_forever, args=(0.01,), daemon=True).start()
        yield endpoint
        endpoint.shutdown()

"""The decision service, in a thread or in a process of its own, on a free port of loopback."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import uvicorn

import stepin
from stepin.service.app import make_app
from stepin.serving import listen

ROOT = Path(__file__).resolve().parents[3]


def reviewer(request):
    """Does what the call's `command` says."""
    command = str(request.call.arguments.get("command"))
    if "REPLACE" in command:
        return stepin.Verdict("replace", arguments={"command": command.replace("REPLACE", "replaced")})
    if "FAIL" in command:
        raise RuntimeError("The reviewer is down.")
    return stepin.Verdict("block", "<b>Not that.</b>", costs={"money": 0.25}) if "BLOCK" in command else "approve"


@contextmanager
def in_thread(trial, port=0, **options):
    """Yield the service's URL."""
    listener, url = listen("127.0.0.1", port)
    server = uvicorn.Server(uvicorn.Config(make_app(trial, **options), log_level="error", ws="none"))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        while not server.started and thread.is_alive():
            thread.join(0.005)
        yield url
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


@contextmanager
def in_process(*arguments, port=0):
    """Yield the process of `stepin serve-trial`, and its URL. It is killed afterwards."""
    line = [sys.executable, "-m", "stepin", "serve-trial", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = process.stderr.readline()
            assert first.startswith("The trial is at"), first + process.stderr.read()
            yield process, first.split()[-1]
        finally:
            process.kill()

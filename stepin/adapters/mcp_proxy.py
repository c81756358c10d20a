"""`stepin proxy`: a `Relay` between this process's standard streams and an MCP server that it starts."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from ope.errors import InputError, shown
from stepin.adapters.mcp_relay import Relay, Send
from stepin.live.reviewing import logger
from stepin.live.trial import Trial

MAX_LINE = 2**26  # bytes
# The server's time to exit after its input ends, and then after SIGTERM. Clients give the proxy 2 s for each.
_GRACE_SECONDS = 1.5, 1.0


def run_proxy(trial: Trial, command: Sequence[str], episode: str | None, episode_arg: str | None) -> int:
    """Start the server with `command`, relay messages until either side closes, and return the server's exit status."""
    client = sys.stdout.buffer

    def to_client(line: bytes) -> None:
        with suppress(BrokenPipeError):
            client.write(line)
            client.flush()

    async def run() -> int:
        server = await _start(command)
        assert server.stdin is not None
        return await _relay_until_closed(Relay(trial, episode, episode_arg, server.stdin.write, to_client), server)

    with redirect_stdout(sys.stderr):  # Anything that a reviewer prints would corrupt the protocol.
        return asyncio.run(run())


async def _start(command: Sequence[str]) -> asyncio.subprocess.Process:
    """Start the server in a process group of its own, so that one behind a launcher such as npx can be stopped too."""
    pipe = asyncio.subprocess.PIPE
    try:
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, limit=MAX_LINE, start_new_session=True
        )
    except OSError as cause:
        raise InputError(
            f"The server {shown(command[0])} cannot be started ({cause.strerror}). Check its path."
        ) from None


async def _relay_until_closed(relay: Relay, server: asyncio.subprocess.Process) -> int:
    async def read_server(output: asyncio.StreamReader) -> None:
        while line := await output.readline():
            relay.from_server(line)

    assert server.stdin is not None
    assert server.stdout is not None
    requests = asyncio.create_task(_read_client(relay.from_client))
    answers = asyncio.create_task(read_server(server.stdout))
    with suppress(NotImplementedError):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, requests.cancel)
    try:
        await asyncio.wait([requests, answers], return_when=asyncio.FIRST_COMPLETED)
        if relay.reviewing and not answers.done() and not requests.cancelled():
            await asyncio.wait(relay.reviewing, timeout=_GRACE_SECONDS[0])
    finally:
        for task in (requests, *relay.reviewing):
            task.cancel()
        server.stdin.close()
        exited = asyncio.create_task(server.wait())
        for seconds, force in zip(_GRACE_SECONDS, (False, True), strict=True):
            _, still_running = await asyncio.wait([answers, exited], timeout=seconds)
            if still_running:
                _stop(server, force)
    status = await exited
    return max(status, 0) if answers.done() and not answers.exception() else 1


async def _read_client(handle: Send) -> None:
    lines: asyncio.Queue[bytes] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def read() -> None:
        # This opens its own reader, because Python aborts at exit if a thread is still waiting on sys.stdin.
        with open(sys.stdin.fileno(), "rb", closefd=False) as client, suppress(RuntimeError):
            while line := client.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    logger.error("A line from the client is over the limit of %d bytes.", MAX_LINE)
                    break
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        handle(line)


def _stop(server: asyncio.subprocess.Process, force: bool) -> None:
    with suppress(ProcessLookupError):
        if os.name == "posix":
            os.killpg(server.pid, signal.SIGKILL if force else signal.SIGTERM)
        else:
            server.kill()

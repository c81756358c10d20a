"""`stepin proxy`: a trial between an MCP client and a stdio server. It relays lines of JSON, with no MCP library."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from ope.errors import InputError, shown
from stepin.adapters.mcp_results import Message, Results, as_dict
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.redaction import Redactor
from stepin.live.reviewing import logger
from stepin.live.trial import Trial

MAX_LINE = 2**26  # bytes
# The server's time to exit after its input ends, and then after SIGTERM. Clients give the proxy 2 s for each.
_GRACE_SECONDS = 1.5, 1.0


def run_proxy(trial: Trial, command: Sequence[str], episode: str | None, episode_arg: str | None) -> int:
    """Start the server with `command`, relay messages until either side closes, and return the server's exit status.

    A call's episode is named by its `_meta`, or else by its argument `episode_arg`, or else by `episode`.
    """
    proxy = _Proxy(trial, episode, episode_arg)
    with redirect_stdout(sys.stderr):  # Anything that a reviewer prints would corrupt the protocol.
        return asyncio.run(proxy.run(command))


class _Proxy:
    def __init__(self, trial: Trial, episode: str | None, episode_arg: str | None) -> None:
        self._trial, self._client = trial, sys.stdout.buffer
        self._episode, self._episode_arg = episode, episode_arg
        self._reviewing: dict[asyncio.Task[None], object] = {}  # each call that is being decided, with its request's id
        self._results = Results()

    async def run(self, command: Sequence[str]) -> int:
        try:  # The server gets its own process group, so that one behind a launcher such as npx can be stopped too.
            pipe = asyncio.subprocess.PIPE
            server = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, limit=MAX_LINE, start_new_session=True
            )
        except OSError as cause:
            message = f"The server {shown(command[0])} cannot be started ({cause.strerror}). Check its path."
            raise InputError(message) from None
        assert server.stdin is not None
        assert server.stdout is not None
        self._to_server = server.stdin.write
        requests = asyncio.create_task(self._from_client())
        answers = asyncio.create_task(self._from_server(server.stdout))
        with suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, requests.cancel)
        try:
            await asyncio.wait([requests, answers], return_when=asyncio.FIRST_COMPLETED)
            if self._reviewing and not answers.done() and not requests.cancelled():
                await asyncio.wait(self._reviewing, timeout=_GRACE_SECONDS[0])
        finally:
            for task in (requests, *self._reviewing):
                task.cancel()
            server.stdin.close()
            ending = [answers, exited := asyncio.create_task(server.wait())]
            for seconds, force in zip(_GRACE_SECONDS, (False, True), strict=True):
                if (await asyncio.wait(ending, timeout=seconds))[1]:
                    _stop(server, force)
        status = await exited
        return max(status, 0) if answers.done() and not answers.exception() else 1

    async def _from_client(self) -> None:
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
            try:
                self._relay(line, json.loads(line.decode(errors="replace")))
            except json.JSONDecodeError:
                if b"tools/call" in line:  # A more lenient server might run it.
                    self._refuse(None, "This tool call is not valid JSON, so it cannot be checked.")
                else:
                    self._to_server(line)
            except (RecursionError, ValueError):
                self._refuse(None, "This message is nested too deeply, or has too long a number, to be checked.")

    def _relay(self, line: bytes, message: Any) -> None:
        """Start reviewing a tool call, or cancel a review. Pass any other message to the server unchanged."""
        if isinstance(message, list) and any(map(_is_tool_call, message)):
            self._refuse(None, "Tool calls in a JSON-RPC batch cannot be reviewed. Send them one by one.")
        elif _is_tool_call(message):
            task = asyncio.create_task(self._handle_call(line, message))
            self._reviewing[task] = message.get("id")
            task.add_done_callback(self._reviewing.pop)
        elif reviews := self._reviews_cancelled_by(as_dict(message)):
            for task in reviews:
                task.cancel()
        else:
            self._results.read_request(as_dict(message))
            self._to_server(line)

    def _reviews_cancelled_by(self, message: Message) -> list[asyncio.Task[None]]:
        if message.get("method") != "notifications/cancelled":
            return []
        return [task for task, id in self._reviewing.items() if id == as_dict(message.get("params")).get("requestId")]

    async def _handle_call(self, line: bytes, message: Message) -> None:
        """Decide a tool call, and either forward it to the server or answer the client in the server's place."""
        params = as_dict(message.get("params"))
        meta = as_dict(params.get("_meta"))
        try:
            arguments = params.get("arguments")
            call = Call(params.get("name"), {} if arguments is None else arguments)  # type: ignore[arg-type]
            ids = (meta.get("stepin/episode"), call.arguments.get(self._episode_arg or ""), self._episode)
            id = next((each for each in ids if each not in (None, "")), None)
            identity = [id, call.tool, call.arguments]
            decision = self._results.continued(identity, params) or await self._decide(call, id, meta)
        except Exception as cause:  # For example, the barrier raised. The client must not be left waiting.
            reason = Redactor().clean(str(cause))
            logger.error("A call was not run: %s", reason)
            return self._refuse(message.get("id"), f"stepin did not run this call: {reason}")
        if decision.call is None and "task" in params:  # Such a request may be answered only with a task, or an error.
            return self._refuse(message.get("id"), decision.message or "")
        if decision.call is None:
            result = {
                "content": [{"type": "text", "text": decision.message}],
                "isError": True,
                "resultType": "complete",
            }
            return self._to_client(_encode({"jsonrpc": "2.0", "id": message.get("id"), "result": result}))
        self._results.await_answer(message.get("id"), decision, identity)
        if decision.call is not call:
            line = _encode(message | {"params": params | {"arguments": decision.call.arguments}})
        return self._to_server(line)

    async def _decide(self, call: Call, id: object, meta: Message) -> Decision:
        episode = self._trial.current_episode if id is None else self._trial.episode(meta.get("stepin/task"), id=id)
        episode.close()  # The episode belongs to the client, so it must not count as crashed when the proxy exits.
        return await episode.adecide(call, key=meta.get("stepin/call"), context=meta.get("stepin/context"))

    async def _from_server(self, output: asyncio.StreamReader) -> None:
        while line := await output.readline():
            with suppress(ValueError, RecursionError):  # A line that is not valid JSON is for the client to deal with.
                if self._results.is_waiting:
                    self._results.read_answer(as_dict(json.loads(line)))
            self._to_client(line)

    def _refuse(self, request_id: object, why: str) -> None:
        self._to_client(_encode({"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": why}}))

    def _to_client(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._client.write(line)
            self._client.flush()


def _is_tool_call(message: Any) -> bool:
    return as_dict(message).get("method") == "tools/call"


def _stop(server: asyncio.subprocess.Process, force: bool) -> None:
    with suppress(ProcessLookupError):
        if os.name == "posix":
            os.killpg(server.pid, signal.SIGKILL if force else signal.SIGTERM)
        else:
            server.kill()


def _encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"

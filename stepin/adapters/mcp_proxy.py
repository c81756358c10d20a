"""`stepin proxy`: a trial between an MCP client and a stdio server. It relays lines of JSON, with no MCP library."""

import asyncio
import json
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from ope.errors import InputError, shown
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.reviewing import logger
from stepin.live.trial import Trial, runtime_of

MAX_LINE = 2**26  # bytes
_GRACE_SECONDS = 1.5  # How long the server has to exit. Clients give the proxy 2 seconds.
_NAME_AN_EPISODE = 'Send its id in _meta["stepin/episode"], or use --episode-arg or --episode.'

Message = dict[str, Any]


def run_proxy(trial: Trial, command: Sequence[str], episode: str | None, episode_arg: str | None) -> int:
    """Start the server with `command`, relay messages until either side closes, and return the server's exit status.

    A call's episode is named by its `_meta`, or else by its argument `episode_arg`, or else by `episode`.
    """
    proxy = _Proxy(trial, episode, episode_arg)
    with redirect_stdout(sys.stderr):  # Anything that a reviewer prints would corrupt the protocol.
        return asyncio.run(proxy.run(command))


class _Proxy:
    def __init__(self, trial: Trial, episode: str | None, episode_arg: str | None) -> None:
        self._runtime, self._client = runtime_of(trial), sys.stdout.buffer
        self._episode, self._episode_arg = episode, episode_arg
        # Calls in review, and calls sent on to the server, by their request ids as JSON.
        self._reviewing: dict[str, asyncio.Task[None]] = {}
        self._forwarded: dict[str, tuple[Decision, list[Any]]] = {}
        # Calls that the server has paused to ask for input, by `_continuation_key`.
        self._paused: dict[str, list[Decision]] = {}

    async def run(self, command: Sequence[str]) -> int:
        try:
            pipe = asyncio.subprocess.PIPE
            server = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=MAX_LINE)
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
                await asyncio.wait(self._reviewing.values(), timeout=_GRACE_SECONDS)
        finally:
            for task in (requests, *self._reviewing.values()):
                task.cancel()
            server.stdin.close()
            await asyncio.wait([answers, exited := asyncio.create_task(server.wait())], timeout=_GRACE_SECONDS)
            if not exited.done():
                server.kill()
        return max(await exited, 0) if answers.done() and not answers.exception() else 1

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
                self._to_server(line)
            except (RecursionError, ValueError):
                self._refuse(None, "This message is nested too deeply, or has too long a number, to be checked.")

    def _relay(self, line: bytes, message: Any) -> None:
        """Start reviewing a tool call, or cancel a review. Pass any other message to the server unchanged."""
        if isinstance(message, list) and any(map(_is_tool_call, message)):
            self._refuse(None, "Tool calls in a JSON-RPC batch cannot be reviewed. Send them one by one.")
        elif _is_tool_call(message):
            request_id = json.dumps(message.get("id"))
            task = self._reviewing[request_id] = asyncio.create_task(self._handle_call(line, message))
            task.add_done_callback(lambda _: self._reviewing.pop(request_id, None))
        elif _as_dict(message).get("method") == "notifications/cancelled" and (
            review := self._reviewing.get(json.dumps(_as_dict(message.get("params")).get("requestId")))
        ):
            review.cancel()
        else:
            self._to_server(line)

    async def _handle_call(self, line: bytes, message: Message) -> None:
        """Decide a tool call, and either forward it to the server or answer the client in the server's place."""
        params = _as_dict(message.get("params"))
        meta = _as_dict(params.get("_meta"))
        try:
            arguments = params.get("arguments")
            call = Call(params.get("name"), {} if arguments is None else arguments)  # type: ignore[arg-type]
            ids = (meta.get("stepin/episode"), call.arguments.get(self._episode_arg or ""), self._episode)
            id = next((each for each in ids if each not in (None, "")), None)
            identity = [id, call.tool, call.arguments]
            continues = "requestState" in params or "inputResponses" in params
            if continues and (paused := self._paused.get(_continuation_key(identity, params))):
                decision = paused.pop(0)
            elif id is None:
                decision = self._runtime.decide_outside_episode(call, _NAME_AN_EPISODE)
            else:
                episode = await asyncio.to_thread(self._runtime.open_episode, meta.get("stepin/task"), id, owned=False)
                decision = await episode.adecide(call, key=meta.get("stepin/call"), context=meta.get("stepin/context"))
        except Exception as cause:  # For example, the barrier raised. The client must not be left waiting.
            reason = self._runtime.design.redactor.clean(str(cause))
            logger.error("A call was not run: %s", reason)
            return self._refuse(message.get("id"), f"stepin did not run this call: {reason}")
        if decision.call is None:
            content = [{"type": "text", "text": decision.message}]
            result = {"content": content, "isError": True, "resultType": "complete"}
            return self._to_client(_encode({"jsonrpc": "2.0", "id": message.get("id"), "result": result}))
        self._forwarded[json.dumps(message.get("id"))] = decision, identity
        if decision.call.arguments != call.arguments:
            line = _encode(message | {"params": params | {"arguments": decision.call.arguments}})
        return self._to_server(line)

    async def _from_server(self, output: asyncio.StreamReader) -> None:
        while line := await output.readline():
            try:
                self._record_answer(_as_dict(json.loads(line)) if self._forwarded else {})
            except InputError as cause:
                logger.error("A result was not recorded: %s", cause)
            except (ValueError, RecursionError):
                pass  # The line is not valid JSON, which is for the client to deal with.
            self._to_client(line)

    def _record_answer(self, answer: Message) -> None:
        """If the message answers a forwarded call, record its result, or note that the server has paused it."""
        if "method" in answer or (sent := self._forwarded.pop(json.dumps(answer.get("id")), None)) is None:
            return
        decision, identity = sent
        result = _as_dict(answer.get("result"))
        if result.get("resultType") == "input_required":
            self._paused.setdefault(_continuation_key(identity, result), []).append(decision)
        else:
            failed = "error" in answer or result.get("isError")
            decision.record(answer.get("error", result.get("content")), error=failed)

    def _refuse(self, request_id: object, why: str) -> None:
        self._to_client(_encode({"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": why}}))

    def _to_client(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._client.write(line)
            self._client.flush()


def _is_tool_call(message: Any) -> bool:
    return _as_dict(message).get("method") == "tools/call"


def _as_dict(value: Any) -> Message:
    return value if isinstance(value, dict) else {}


def _continuation_key(identity: list[Any], holder: Message) -> str:
    """Return what links a paused call to the request that continues it: its episode, tool, arguments and state."""
    return json.dumps([*identity, holder.get("requestState")], sort_keys=True)


def _encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"

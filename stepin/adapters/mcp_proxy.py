"""`stepin proxy`: a trial between an MCP client and a stdio server. It reads lines, and so needs no MCP library."""

import asyncio
import json
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any, BinaryIO

from ope.errors import InputError, shown
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.reviewing import logger
from stepin.live.trial import Trial

MAX_LINE = 2**26
_GRACE = 1.5  # seconds for the server to exit; a client gives us 2
_NAME_AN_EPISODE = 'Send its id in _meta["stepin/episode"], or use --episode-arg or --episode.'

Message = dict[str, Any]


def run_proxy(trial: Trial, command: Sequence[str], episode: str | None, episode_arg: str | None) -> int:
    """Until either side closes. Returns the server's exit status."""
    client = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # whatever a reviewer prints is not protocol
        return asyncio.run(_Proxy(trial, client, episode, episode_arg).run(command))


class _Proxy:
    def __init__(self, trial: Trial, client: BinaryIO, episode: str | None, episode_arg: str | None) -> None:
        self._trial, self._client, self._episode, self._episode_arg = trial, client, episode, episode_arg
        # By request id, as JSON:
        self._reviewing: dict[str, asyncio.Task[None]] = {}
        self._forwarded: dict[str, tuple[Decision, list[Any]]] = {}
        # Calls that the server paused for input, by what identifies their continuation:
        self._paused: dict[str, list[Decision]] = {}

    async def run(self, command: Sequence[str]) -> int:
        try:
            pipe = asyncio.subprocess.PIPE
            self._server = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=MAX_LINE)
        except OSError as cause:
            raise InputError(
                f"The server {shown(command[0])} cannot be started ({cause.strerror}). Check its path."
            ) from None
        requests, answers = asyncio.create_task(self._from_client()), asyncio.create_task(self._from_server())
        with suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, requests.cancel)
        try:
            await asyncio.wait([requests, answers], return_when=asyncio.FIRST_COMPLETED)
            if self._reviewing and not answers.done() and not requests.cancelled():
                await asyncio.wait(self._reviewing.values(), timeout=_GRACE)
        finally:
            for task in (requests, *self._reviewing.values()):
                task.cancel()
            assert self._server.stdin is not None
            self._server.stdin.close()
            await asyncio.wait([answers, exited := asyncio.create_task(self._server.wait())], timeout=_GRACE)
            if not exited.done():
                self._server.kill()
        return max(await exited, 0) if answers.done() and not answers.exception() else 1

    async def _from_client(self) -> None:
        lines: asyncio.Queue[bytes] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def read() -> None:
            # A reader of its own, since Python aborts at exit if a thread still waits on sys.stdin.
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
        if isinstance(message, list) and any(map(_is_call, message)):
            self._refuse(None, "Tool calls in a JSON-RPC batch cannot be reviewed. Send them one by one.")
        elif _is_call(message):
            task = self._reviewing[key := json.dumps(message.get("id"))] = asyncio.create_task(
                self._call(line, message)
            )
            task.add_done_callback(lambda _: self._reviewing.pop(key, None))
        elif (
            isinstance(message, dict)
            and message.get("method") == "notifications/cancelled"
            and (reviewing := self._reviewing.get(json.dumps(_object(message.get("params")).get("requestId"))))
        ):
            reviewing.cancel()
        else:
            self._to_server(line)

    async def _call(self, line: bytes, message: Message) -> None:
        params = _object(message.get("params"))
        try:
            arguments = params.get("arguments")
            call, meta = Call(params.get("name"), {} if arguments is None else arguments), _object(params.get("_meta"))  # type: ignore[arg-type]
            names = (meta.get("stepin/episode"), call.arguments.get(self._episode_arg or ""), self._episode)
            name = next((each for each in names if each not in (None, "")), None)
            identity = [name, call.tool, call.arguments]
            continues = "requestState" in params or "inputResponses" in params
            if continues and (paused := self._paused.get(_continuation(identity, params))):
                decision = paused.pop(0)
            elif name is None:
                decision = self._trial._outside(call, _NAME_AN_EPISODE)
            else:
                episode = await asyncio.to_thread(self._trial._episode, meta.get("stepin/task"), name, None, False)
                decision = await episode.adecide(call, key=meta.get("stepin/call"), context=meta.get("stepin/context"))
        except Exception as cause:  # such as the barrier's own; nothing runs, and the client must not be left waiting
            reason = self._trial._design.redactor.clean(str(cause))
            logger.error("A call was not run: %s", reason)
            return self._refuse(message.get("id"), f"stepin did not run this call: {reason}")
        if decision.call is None:
            result = {
                "content": [{"type": "text", "text": decision.message}],
                "isError": True,
                "resultType": "complete",
            }
            return self._to_client(_line({"jsonrpc": "2.0", "id": message.get("id"), "result": result}))
        self._forwarded[json.dumps(message.get("id"))] = decision, identity
        same = decision.call.arguments == call.arguments
        return self._to_server(
            line if same else _line(message | {"params": params | {"arguments": decision.call.arguments}})
        )

    async def _from_server(self) -> None:
        assert self._server.stdout is not None
        while line := await self._server.stdout.readline():
            try:
                self._note(_object(json.loads(line)) if self._forwarded else {})
            except InputError as cause:
                logger.error("A result was not recorded: %s", cause)
            except (ValueError, RecursionError):
                pass  # not ours to judge
            self._to_client(line)

    def _note(self, answer: Message) -> None:
        if "method" in answer or (sent := self._forwarded.pop(json.dumps(answer.get("id")), None)) is None:
            return
        (decision, identity), result = sent, _object(answer.get("result"))
        if result.get("resultType") == "input_required":
            self._paused.setdefault(_continuation(identity, result), []).append(decision)
        else:
            decision.record(
                answer.get("error", result.get("content")), error="error" in answer or result.get("isError")
            )

    def _refuse(self, request_id: object, why: str) -> None:
        self._to_client(_line({"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": why}}))

    def _to_server(self, line: bytes) -> None:
        assert self._server.stdin is not None
        self._server.stdin.write(line)

    def _to_client(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._client.write(line)
            self._client.flush()


def _is_call(message: Any) -> bool:
    return isinstance(message, dict) and message.get("method") == "tools/call"


def _object(value: Any) -> Message:
    return value if isinstance(value, dict) else {}


def _continuation(identity: list[Any], holder: Message) -> str:
    return json.dumps([*identity, holder.get("requestState")], sort_keys=True)


def _line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"

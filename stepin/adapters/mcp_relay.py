"""A trial between an MCP client and a server. It relays lines of JSON, with no MCP library."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepin.adapters.mcp_results import Message, Results, as_dict
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.redaction import Redactor
from stepin.live.reviewing import logger
from stepin.live.trial import Trial

Send = Callable[[bytes], object]


class Relay:
    """Decides the client's tool calls, and passes every other line on unchanged. It needs a running event loop.

    A call's episode is named by its `_meta`, or else by its argument `episode_arg`, or else by `episode`.

    Attributes:
        reviewing: The task of each call that is being decided, with the id of its request.
    """

    def __init__(
        self, trial: Trial, episode: str | None, episode_arg: str | None, to_server: Send, to_client: Send
    ) -> None:
        self._trial, self._episode, self._episode_arg = trial, episode, episode_arg
        self._to_server, self._to_client = to_server, to_client
        self.reviewing: dict[asyncio.Task[object], object] = {}
        self._results = Results()

    def from_client(self, line: bytes) -> None:
        try:
            self._relay(line, json.loads(line.decode(errors="replace")))
        except json.JSONDecodeError:
            if b"tools/call" in line:  # A more lenient server might run it.
                self._refuse(None, "This tool call is not valid JSON, so it cannot be checked.")
            else:
                self._to_server(line)
        except (RecursionError, ValueError):
            self._refuse(None, "This message is nested too deeply, or has too long a number, to be checked.")

    def from_server(self, line: bytes) -> None:
        with suppress(ValueError, RecursionError):  # A line that is not valid JSON is for the client to deal with.
            if self._results.is_waiting:
                self._results.read_answer(as_dict(json.loads(line)))
        self._to_client(line)

    def _relay(self, line: bytes, message: Any) -> None:
        """Start reviewing a tool call, or cancel a review. Pass any other message to the server unchanged."""
        if isinstance(message, list) and any(map(_is_tool_call, message)):
            self._refuse(None, "Tool calls in a JSON-RPC batch cannot be reviewed. Send them one by one.")
        elif _is_tool_call(message):
            task = asyncio.create_task(self._handle_call(line, message))
            self.reviewing[task] = message.get("id")
            task.add_done_callback(self.reviewing.pop)
        elif reviews := self._reviews_cancelled_by(as_dict(message)):
            for task in reviews:
                task.cancel()
        else:
            self._results.read_request(as_dict(message))
            self._to_server(line)

    def _reviews_cancelled_by(self, message: Message) -> list[asyncio.Task[object]]:
        if message.get("method") != "notifications/cancelled":
            return []
        return [task for task, id in self.reviewing.items() if id == as_dict(message.get("params")).get("requestId")]

    async def _handle_call(self, line: bytes, message: Message) -> object:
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

    def _refuse(self, request_id: object, why: str) -> object:
        return self._to_client(_encode({"jsonrpc": "2.0", "id": request_id, "error": {"code": -32600, "message": why}}))


def _is_tool_call(message: Any) -> bool:
    return as_dict(message).get("method") == "tools/call"


def _encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"

"""Finding the result of each MCP call that the proxy forwards. It may come at once, after a pause, or as a task."""

import json
from typing import Any

from stepin.live.decision import Decision
from stepin.live.reviewing import logger

Message = dict[str, Any]

_ENDED = ("completed", "failed", "cancelled")  # the statuses of a task


def as_dict(value: Any) -> Message:
    return value if isinstance(value, dict) else {}


class Results:
    """Reads the messages that pass in both directions, and records each call's result in its decision."""

    def __init__(self) -> None:
        # By request id as JSON, in the order sent, since a client may reuse an id. Each has its call's identity too.
        self._forwarded: dict[str, list[tuple[Decision, list[Any]]]] = {}
        self._paused: dict[str, list[Decision]] = {}  # calls that await the client's input, by `_continuation_key`
        self._tasks: dict[str, Decision] = {}  # calls that the server runs as tasks, by the task's id as JSON
        self._fetching: dict[str, str] = {}  # the task whose result each request asks for, by request id

    @property
    def is_waiting(self) -> bool:
        return bool(self._forwarded or self._tasks)

    def await_answer(self, request_id: object, decision: Decision, identity: list[Any]) -> None:
        """Note a forwarded call. Its `identity` is its episode, tool and arguments."""
        self._forwarded.setdefault(json.dumps(request_id), []).append((decision, identity))

    def continued(self, identity: list[Any], params: Message) -> Decision | None:
        """Return the decision of the paused call that this request continues, if it continues one."""
        continues = "requestState" in params or "inputResponses" in params
        return _pop_first(self._paused, _continuation_key(identity, params)) if continues else None

    def read_request(self, message: Message) -> None:
        """Read a message from the client that is not a tool call."""
        params = as_dict(message.get("params"))
        if message.get("method") == "tasks/result":
            self._fetching[json.dumps(message.get("id"))] = json.dumps(params.get("taskId"))
        elif message.get("method") == "notifications/cancelled" and (
            sent := _pop_first(self._forwarded, json.dumps(params.get("requestId")))
        ):
            sent[0].record("The client cancelled this call while it ran.", error=True)
            if sent[0].arm:
                logger.warning("The client gave up on a reviewed call. If it timed out, raise --tool-seconds.")

    def read_answer(self, message: Message) -> None:
        """Read a message from the server."""
        if "method" in message:
            if str(message["method"]).startswith("notifications/tasks"):
                self._read_task(as_dict(message.get("params")))
            return
        request_id, result = json.dumps(message.get("id")), as_dict(message.get("result"))
        if sent := _pop_first(self._forwarded, request_id):
            decision, identity = sent
            task = result if result.get("resultType") == "task" else as_dict(result.get("task"))
            if result.get("resultType") == "input_required":
                self._paused.setdefault(_continuation_key(identity, result), []).append(decision)
            elif "taskId" in task:
                self._tasks[json.dumps(task["taskId"])] = decision
                self._read_task(task)
            else:
                _record(decision, message)
        elif fetched := self._tasks.pop(self._fetching.pop(request_id, ""), None):
            _record(fetched, message)
        else:
            self._read_task(result)

    def _read_task(self, task: Message) -> None:
        """Record a task that has ended. Under the protocol of 2025-11-25, its result comes later, if it completed."""
        status, has_result = task.get("status"), "result" in task or "error" in task
        is_final = status in _ENDED and (has_result or status != "completed")
        if is_final and (decision := self._tasks.pop(json.dumps(task.get("taskId")), None)):
            _record(decision, task if has_result else {"error": task.get("statusMessage") or status})


def _record(decision: Decision, answer: Message) -> None:
    result = as_dict(answer.get("result"))
    content = result.get("content")
    if "structuredContent" in result:  # A server need not repeat it as text.
        content = {"content": content, "structuredContent": result["structuredContent"]}
    decision.record(answer.get("error", content), error="error" in answer or bool(result.get("isError")))


def _pop_first(lists: dict[str, list[Any]], key: str) -> Any:
    if key not in lists:
        return None
    first = lists[key].pop(0)
    if not lists[key]:
        del lists[key]
    return first


def _continuation_key(identity: list[Any], holder: Message) -> str:
    """Return what links a paused call to the request that continues it: its episode, tool, arguments and state."""
    return json.dumps([*identity, holder.get("requestState")], sort_keys=True)

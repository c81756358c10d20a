"""A client of `stepin serve-trial`. It is one file for Python 3.8 or later, which you may copy into any environment.

    with Trial("http://127.0.0.1:8000").episode(task="t7") as episode:
        decision = episode.decide(Call("refund", {"amount": 140}))
        ...
        episode.finish(outcome=1.0)

Run as a program, it is the hook that `stepin hook install` gives a coding agent. That starts before every tool call,
so this file imports little: `urllib` or `argparse` alone would take longer than Python takes to start.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

__all__ = ["Call", "Decision", "Episode", "ServiceError", "Trial"]

_UNREVIEWED = "This call could not be reviewed, so it was not run."
_BLOCK = 2  # the exit status with which a hook withholds a call, in every host
_MAX_REQUEST = 2**22
_CONNECT_SECONDS = 5.0
_ABANDONED_SECONDS = 600.0
_HOOK_RETRY_SECONDS = 3.0  # Each of an agent's calls waits this long while the service is down.


class ServiceError(Exception):
    """The service refused a request, with this HTTP `status`, or could not be reached, when that is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_outage(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (None, 502, 503, 504)


class Call:
    """A tool call that an agent proposes."""

    def __init__(self, tool: str, arguments: Mapping[str, Any] | None = None) -> None:
        self.tool, self.arguments = tool, dict(arguments or {})

    def __repr__(self) -> str:
        return f"Call({self.tool!r}, {self.arguments!r})"


class Decision:
    """Run `call`, or if it is None, give the agent `message`. The attributes are those of `stepin.Decision`.

    `verdict` is only the verdict's name.
    """

    def __init__(self, episode: Episode, proposed: Sequence[Call], answer: dict[str, Any]) -> None:
        self._episode, self.calls = episode, tuple(proposed) if answer["run"] else ()
        self.message, self.step, self.verdict = answer.get("message"), answer.get("step"), answer.get("verdict")
        self.arm, self.arm_name = answer.get("arm", 0), answer.get("arm_name")
        self.propensity, self.eligible = answer.get("propensity", 0.0), answer.get("eligible", False)
        self.reason = answer.get("reason", "not logged")
        if self.calls and self.verdict == "replace":
            every = [answer["arguments"], *answer["more_arguments"]]
            self.calls = tuple(_replaced(call, every[k]) for k, call in enumerate(proposed))
        self.call = self.calls[0] if self.calls else None

    def record(self, result: Any = None, error: object = False, proximal: float | None = None) -> None:
        """Record the call's `result`, any `error` (True, or the error itself), and any `proximal` outcome."""
        if self.step is not None:
            error = bool(error) if not error or isinstance(error, bool) else repr(error)
            self._episode._post("record", step=self.step, result=_shortened(result), error=error, proximal=proximal)


def _replaced(call: Call, new: dict[str, Any]) -> Call:
    """An argument that has not changed keeps its own object, which need not be JSON."""
    sent = json.loads(_as_json(call.arguments))
    same = call.arguments.keys() & sent.keys()
    return Call(
        call.tool, {k: call.arguments[k] if k in same and sent[k] == value else value for k, value in new.items()}
    )


class Episode:
    """One run of an agent, with the methods of `stepin.Episode`. A `with` block that raises is recorded as a crash."""

    def __init__(self, trial: Trial, task: object, id: object, attempt: int | None) -> None:
        self.id, self.task, self.attempt = _new_key() if id is None else str(id), task, attempt
        self._trial, self._has_ended = trial, False
        self._unlogged: list[str] = []
        self._outcomes: dict[str, Any] = {}  # kept so that `close` can send them, if `finish` met an outage

    def decide(
        self,
        call: Call | Sequence[Call],
        features: Mapping[str, Any] | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
    ) -> Decision:
        """Return the decision about a `call`, or a list of them.

        `features`, `context` and `refusal` are as for `stepin.Episode.decide`. Give a `key` if your own code may ask
        again about the same call.
        """
        calls = list(call) if isinstance(call, (list, tuple)) else [call]
        first, *more = [{"tool": each.tool, "arguments": each.arguments} for each in calls]  # type: ignore[union-attr]
        body = {"key": _new_key() if key is None else str(key), "features": features, "context": context}
        answer = self._post("decide", **first, **body, more_calls=more, refusal=refusal, task=self._task)
        if answer is None:
            self._unlogged.append(str(body["key"]))
            run = self._trial.on_outage == "run" and not refusal
            answer = {"run": run, "message": None if run else refusal or _UNREVIEWED}
        return Decision(self, calls, answer)  # type: ignore[arg-type]

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Return whether the service has ended the episode, with this main `outcome` and other `outcomes`."""
        self._outcomes = {"outcome": outcome, "outcomes": outcomes}
        return self._end()

    async def adecide(self, call: Call | Sequence[Call], features: Any = None, **options: Any) -> Decision:
        """Return what `decide` does for this `call`, `features` and `options`, but wait for it in a thread."""
        return await _in_thread(lambda: self.decide(call, features, **options))

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Return what `finish` does for this `outcome` and `outcomes`, but wait for it in a thread."""
        return await _in_thread(lambda: self.finish(outcome, **outcomes))

    def remember(self, make: Callable[[], Any], costs: Any = None, *, key: str | None = None) -> Any:
        """Return the value that `make` gives. As in a live trial, `costs` and `key` are not used."""
        return make()

    def close(self, crashed: bool = False) -> None:
        """End the episode, if `finish` has not, and say if it `crashed`. Its outcome may still be given later."""
        try:
            if not self._has_ended:
                self._end(crashed=crashed and not self._outcomes)
        except ServiceError:
            if not crashed:  # After a crash, the agent's own error is the one to show.
                raise

    def __enter__(self) -> Episode:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(crashed=error_type is not None)

    async def __aenter__(self) -> Episode:
        return self

    async def __aexit__(self, *error: object) -> None:
        await _in_thread(lambda: self.__exit__(*error))

    @property
    def _task(self) -> str | None:
        return None if self.task is None else str(self.task)

    def _end(self, **fields: Any) -> bool:
        self._has_ended = (
            self._post("finish", **fields, **self._outcomes, task=self._task, unlogged=len(self._unlogged)) is not None
        )
        return self._has_ended

    def _post(self, route: str, **fields: Any) -> Any:
        """Return the answer, or None if there is an outage and the trial is to go on without it."""
        try:
            return self._trial._request(f"/v1/{route}", {"episode": self.id, "attempt": self.attempt, **fields})
        except ServiceError as cause:
            if not cause.is_outage or self._trial.on_outage == "raise":
                raise
            print(f"stepin: {cause}", file=sys.stderr)
            return None


class Trial:
    """A trial that `stepin serve-trial` is running.

    Args:
        url: The service's address.
        token: Its token. By default, the variable STEPIN_TOKEN.
        timeout: The seconds to wait for an answer. Keep it above the service's own limit on a review.
        retry_seconds: How long to keep trying while the service cannot be reached. A retry gets the same answer.
        on_outage: What happens after that: "raise" `ServiceError`, "run" calls unreviewed, or "block" them. Such
            calls are counted as unlogged when the episode ends.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        token: str | None = None,
        *,
        timeout: float = 120.0,
        retry_seconds: float = 30.0,
        on_outage: str = "raise",
    ) -> None:
        scheme, _, rest = url.partition("://")
        self._authority, _, prefix = rest.partition("/")
        host, colon, port = self._authority.rpartition(":")
        if not colon or port.endswith("]"):
            host, port = self._authority, "443" if scheme == "https" else "80"
        if scheme not in ("http", "https") or not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"The URL is {url!r}, but must be like http://127.0.0.1:8000.")
        if on_outage not in ("raise", "run", "block"):
            raise ValueError(f"on_outage is {on_outage!r}, but must be 'raise', 'run' or 'block'.")
        self.url, self.on_outage, self._timeout, self._retry_seconds = url, on_outage, timeout, retry_seconds
        self._address, self._prefix = (host.strip("[]"), int(port)), f"/{prefix}".rstrip("/")
        self._token = (token or os.environ.get("STEPIN_TOKEN", "")).strip()

    def episode(self, task: object = None, *, id: object = None, attempt: int | None = None) -> Episode:
        """Return a new episode of a `task`, or reopen one by its `id` and `attempt`.

        The service hears of it at its first decision, or at its end.
        """
        return Episode(self, task, id, attempt)

    def _request(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        """Send a request, and again during an outage. One with no body is a GET."""
        start, first_failure, pause = time.monotonic(), None, 0.02
        while True:
            try:
                return self._send(path, body, headers or {}, max(start + self._timeout - time.monotonic(), 0.1))
            except ServiceError as cause:
                now = time.monotonic()
                first_failure = first_failure or now
                if not cause.is_outage or now + pause > min(first_failure + self._retry_seconds, start + self._timeout):
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 1.0)

    def _send(self, path: str, body: Any, headers: Mapping[str, str], seconds: float) -> Any:
        data = b"" if body is None else _as_json(body).encode()
        if len(data) > _MAX_REQUEST:  # The service would hang up in the middle, which looks like an outage.
            raise ServiceError(f"The request is over the service's limit of {_MAX_REQUEST:,} bytes (413).", 413)
        # The answer to HTTP/1.0 is never chunked, and ends when the connection does.
        lines = [f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.0", f"Host: {self._authority}"]
        lines += ["Content-Type: application/json", f"Content-Length: {len(data)}"]
        lines += [f"Authorization: Bearer {self._token}"] if self._token else []
        # These are the user's text, so they are percent-encoded. The service decodes them.
        lines += [f"{name}: {''.join(f'%{byte:02X}' for byte in os.fsencode(text))}" for name, text in headers.items()]
        try:
            with self._connect(seconds) as connection, connection.makefile("rb") as stream:
                connection.sendall("\r\n".join([*lines, "", ""]).encode() + data)
                head, _, text = stream.read().partition(b"\r\n\r\n")
            status = int(head.split()[1])
            if status == 200:
                return json.loads(text)
        except (OSError, ValueError, IndexError) as cause:  # The last two come from an answer that was cut off.
            raise ServiceError(f"The service at {self.url} did not answer ({cause!r}).") from None
        detail = (
            json.loads(text).get("detail") if text.startswith(b'{"detail"') else text[:200].decode("ascii", "replace")
        )
        raise ServiceError(f"The service at {self.url} answered {status}: {detail}", status)

    def _connect(self, seconds: float) -> socket.socket:
        host, port = self._address
        # A name that is given as text makes `socket` import the codec for international domain names.
        address: Any = host.encode() if host.isascii() else host, port
        connection = socket.create_connection(address, min(seconds, _CONNECT_SECONDS))
        connection.settimeout(seconds)
        if self.url.startswith("https:"):
            import ssl

            return ssl.create_default_context().wrap_socket(connection, server_hostname=host)
        return connection


def _new_key() -> str:
    return os.urandom(16).hex()


def _as_json(value: Any) -> str:
    """NumPy's numbers and arrays become JSON's own, and any other object becomes its text."""
    return json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))


def _shortened(result: Any) -> Any:
    """The service keeps only the beginning of a result, and would refuse a very long one."""
    try:
        text = result if isinstance(result, str) else _as_json(result)
    except (TypeError, ValueError, RecursionError):  # It has a cycle, or keys that JSON cannot hold.
        text = result = repr(result)
    return result if len(text) <= 2**18 else text[: 2**18]


async def _in_thread(function: Callable[[], Any]) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(1)  # The loop's own pool is small, and a review may be slow.
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, function)
    finally:
        threads.shutdown(wait=False)


# The hook


def _hook(host: str, options: dict[str, str], event: dict[str, Any]) -> None:
    """Pass an event to the service, and print its reply. One that reports the past is kept until it can be sent."""
    name, blocks = event.get("hook_event_name"), options.get("fallback") == "block"
    is_before = name in ("PreToolUse", "BeforeTool")
    headers = {f"X-Stepin-{each}": os.environ.get(f"STEPIN_{each.upper()}", "") for each in ("Episode", "Task")}
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    backlog = os.path.join(home, "stepin", _as_file_name(options["url"]))
    if "tool_response" in event:
        event["tool_response"] = _shortened(event["tool_response"])
    if name == "SessionStart":
        _note_start(event, backlog)
    elif name == "PostToolUse" and host == "codex" and _has_failed_in_codex(event):
        event["error"] = True
    elif name == "SessionEnd":
        _go_on_in_background(float(options["timeout"]))
        since, folder = _take_start(event, backlog)
        if host == "claude-code":
            event["stepin_calls_run"] = _calls_made(event.get("transcript_path"), since)
        if "outcome_command" in options:
            event["stepin_outcomes"] = _outcomes(options["outcome_command"], folder)
    path, event = f"/hooks/{host}", {**event, "stepin_key": _new_key()}
    try:
        trial = _trial(options, is_before)
        _send_backlog(trial, backlog)
        reply = trial._request(path, event, {**headers, "X-Stepin-Fallback": options.get("fallback", "")})
    except (ServiceError, OSError):
        if is_before and blocks:  # No event will follow this one, so it is reported as a call that failed.
            after = "AfterTool" if name == "BeforeTool" else "PostToolUse"
            _keep([path, {**event, "hook_event_name": after, "error": _UNREVIEWED}, headers], backlog)
        elif not is_before and name != "SessionStart":
            _keep([path, event, headers], backlog)
        raise
    if reply:
        print(json.dumps(reply))
    if "beside_http" in options and any("%" in text or not text.isascii() for text in headers.values()):
        raise ValueError("Claude Code can send STEPIN_EPISODE and STEPIN_TASK only if they are ASCII, with no %.")


def _trial(options: dict[str, str], is_before: bool) -> Trial:
    token = None
    if "token_file" in options:
        with open(options["token_file"], encoding="utf-8-sig") as file:
            token = file.read()
    seconds, retry_seconds = (float(options["timeout"]), _HOOK_RETRY_SECONDS) if is_before else (10, 0)
    return Trial(options["url"], token, timeout=seconds, retry_seconds=retry_seconds)


def _as_file_name(text: str) -> str:
    return "".join(each if each.isalnum() else "-" for each in text)


def _keep(request: list[Any], backlog: str) -> None:
    os.makedirs(backlog, mode=0o700, exist_ok=True)  # Nothing in it has been redacted.
    path = os.path.join(backlog, f"{time.time_ns()}-{os.getpid()}")
    with open(path, "w", encoding="ascii") as file:
        json.dump(request, file)
    os.rename(path, f"{path}.json")


def _send_backlog(trial: Trial, backlog: str) -> None:
    """Send the events that were kept, oldest first. Hooks may overlap, so each file is claimed by renaming it."""
    for name in sorted(os.listdir(backlog)) if os.path.isdir(backlog) else ():
        found = os.path.join(backlog, name)
        path, _, claimed_at = found.partition(".json.sending-")
        is_abandoned = claimed_at and time.time() > float(claimed_at) + _ABANDONED_SECONDS  # Its hook was killed.
        if not (name.endswith(".json") or is_abandoned):
            continue
        path = f"{path}.json" if claimed_at else path
        try:
            os.rename(found, claim := f"{path}.sending-{time.time()}")
        except FileNotFoundError:
            continue
        try:
            with open(claim, encoding="ascii") as file:
                trial._request(*json.load(file))
        except ServiceError as cause:
            if cause.is_outage or cause.status == 401:
                os.rename(claim, path)
                raise
            os.rename(claim, f"{path}.refused")
            print(f"stepin: {cause} The event is in {path}.refused.", file=sys.stderr)
        else:
            os.remove(claim)


def _start_file(event: dict[str, Any], backlog: str) -> str:
    return os.path.join(backlog, f"{_as_file_name(event['session_id'])}.start")


def _note_start(event: dict[str, Any], backlog: str) -> None:
    """Keep the time and the folder at which a session began. The event comes again when its context is compacted."""
    os.makedirs(backlog, mode=0o700, exist_ok=True)
    if not os.path.exists(path := _start_file(event, backlog)):
        seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
        with open(path, "w", encoding="ascii") as file:
            json.dump(
                [time.strftime(f"%Y-%m-%dT%H:%M:%S.{milliseconds:03}Z", time.gmtime(seconds)), event["cwd"]], file
            )


def _take_start(event: dict[str, Any], backlog: str) -> tuple[str, str | None]:
    try:
        with open(path := _start_file(event, backlog), encoding="ascii") as file:
            os.remove(path)
            since, folder = json.load(file)
    except (OSError, ValueError):
        return "", event.get("cwd")
    return since, folder


def _calls_made(transcript: str | None, since: str) -> list[str]:
    """Return the ids of the calls that ran, or that a hook withheld, in a session of Claude Code's and its sub-agents.

    Its HTTP hooks leave no trace when the service is down, so only its transcripts show what went unlogged. That of a
    resumed or forked session begins with calls from before `since`, which belong to another episode, or to none.
    """
    import glob

    ids: list[str] = []
    stem = glob.escape(os.path.splitext(transcript or "")[0])
    for path in glob.glob(f"{stem}.jsonl") + glob.glob(f"{stem}/subagents/**/*.jsonl", recursive=True):
        with open(path, encoding="utf-8", errors="replace") as file:
            entries = [_as_object(line) for line in file if '"tool_result"' in line]
        for entry in (each for each in entries if each.get("timestamp", since) >= since):
            # Only a call with valid arguments comes as far as the hooks, and then to a decision on permission.
            is_valid = "permissionDecision" in entry
            parts = [each for each in entry.get("message", {}).get("content", ()) if isinstance(each, dict)]
            results = [each for each in parts if each.get("type") == "tool_result"]
            ids += [each["tool_use_id"] for each in results if is_valid or not each.get("is_error")]
    return ids


def _has_failed_in_codex(event: dict[str, Any]) -> bool:
    """Codex gives a hook a command's output, but writes its exit status only to the transcript."""
    try:
        with open(event.get("transcript_path") or "", "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**21, 0))
            tail = file.read()
    except OSError:
        return False
    at = tail.rfind(f'"id":"{event.get("tool_use_id")}"'.encode())
    line = b"" if at < 0 else tail[tail.rfind(b"\n", 0, at) + 1 :].partition(b"\n")[0]
    return bool(_as_object(line).get("payload", {}).get("item", {}).get("status") == "failed")


def _as_object(line: str | bytes) -> dict[str, Any]:
    """Return the JSON object on a line, or an empty one if there is something else."""
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _go_on_in_background(wait_seconds: float) -> None:
    """Return in a child that outlives the agent, which gives a hook too little time for a test suite or a backlog."""
    if child := os.fork():
        until = time.monotonic() + wait_seconds
        while time.monotonic() < until and not os.waitpid(child, os.WNOHANG)[0]:
            time.sleep(0.02)
        os._exit(0)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):  # The agent would wait for them to close.
        os.dup2(nowhere, stream)


def _outcomes(command: str, folder: str | None) -> dict[str, Any]:
    """Return the numbers of the JSON object on the last line, if it has an "outcome", or else whether it succeeded."""
    import subprocess

    try:
        done = subprocess.run(command, shell=True, cwd=folder, stdout=subprocess.PIPE, check=False)
    except OSError:  # The folder has gone.
        return {}
    last = done.stdout.strip().rpartition(b"\n")[2]
    if last.startswith(b"{") and b'"outcome"' in last:
        numbers = {name: value for name, value in _as_object(last).items() if isinstance(value, (int, float))}
        return {name: value for name, value in numbers.items() if abs(value) < float("inf")}
    could_not_run = done.returncode in (126, 127) or done.returncode < 0
    return {} if could_not_run else {"outcome": done.returncode == 0}


def _main(host: str, *pairs: str) -> int:
    options, event = dict(pair.split("=", 1) for pair in pairs), {}
    try:
        event = {**json.loads(sys.stdin.buffer.read())}
        _hook(host, options, event)
    except Exception as cause:  # Any failure at all must end in the fallback.
        is_before = event.get("hook_event_name", "PreToolUse") in ("PreToolUse", "BeforeTool")
        blocks = is_before and options.get("fallback") == "block"
        print(f"{_UNREVIEWED} {cause}" if blocks else f"stepin: {cause}", file=sys.stderr)
        return _BLOCK if blocks else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))

"""HTTP requests to an OpenAI-compatible endpoint, retried only while the running review has time left."""

import json
import math
import os
import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import openai

from ope.errors import InputError, shown
from stepin.live.meter import METER
from stepin.llm.dialect import Rejection

_LONGEST_WAIT = 120.0  # An endpoint that asks for a longer wait, in seconds, is not tried again.
_POLL = 0.05  # the seconds between looks at whether a waiting review was abandoned


class _Client(openai.OpenAI):
    """The library's client, without the organization, project and headers that it takes from the environment."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {
            "Accept": "application/json",
            "Authorization": f"Bearer {self.api_key}",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
        }


class Endpoint:
    """Posts chat completions. It can be shared by threads, pickled, and used after a fork."""

    def __init__(self, url: str, api_key: str | None, retries: int, timeout: float) -> None:
        self._url, self._api_key, self._retries, self._timeout = url, api_key, retries, timeout
        # By process, since a fork shares its parent's sockets. The parent's client stays here unused: closing it
        # would take locks that another thread may have held at the fork.
        self._clients: dict[int, _Client] = {}
        self._client()  # Making one is slow, and should not count against the first review.

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._url, self._api_key, self._retries, self._timeout)

    def post(self, body: dict[str, Any]) -> Any:
        """Return the JSON response to a request.

        Raises:
            Rejection: If the endpoint objects to the request itself, so that only a changed one can succeed.
            TimeoutError: If the review's time runs out, or the last attempt timed out.
        """
        attempt = 0
        while True:
            try:
                return self._post_once(body)
            except (openai.APIConnectionError, openai.APIStatusError) as cause:
                wait = _wait_after(cause, attempt)
                if attempt >= self._retries or wait > _LONGEST_WAIT:
                    if isinstance(cause, openai.APITimeoutError):
                        raise TimeoutError("The model did not answer in time.") from cause
                    raise
                if wait >= _seconds_left():
                    raise TimeoutError(f"The review has no time left to retry after: {shown(cause, 300)}") from cause
            _sleep(wait)
            attempt += 1

    def _post_once(self, body: dict[str, Any]) -> Any:
        client = self._client()
        if (seconds := _seconds_left()) <= 0:
            raise TimeoutError("The review's time ran out before the model was asked.")
        timeout = min(self._timeout or math.inf, seconds)
        options: openai.RequestOptions = {"timeout": timeout if math.isfinite(timeout) else None}
        try:
            # As text, since the library's types for a response hold only for OpenAI's own.
            text = client.post("/chat/completions", body=body, cast_to=str, options=options)
        except openai.APIStatusError as cause:
            rejection = Rejection(cause.status_code, cause.body)
            if rejection.is_about_the_request:
                raise rejection from cause
            raise
        try:
            return json.loads(text)
        except ValueError:
            raise InputError(f"The endpoint's response is not JSON, so check its URL: {shown(text, 200)}") from None

    def _client(self) -> _Client:
        if (process := os.getpid()) not in self._clients:
            # With no key, the library would send OPENAI_API_KEY. Its own retries would outlast a review.
            client = _Client(base_url=self._url, api_key=self._api_key or "none", max_retries=0)
            self._clients.setdefault(process, client)
        return self._clients[process]


def _wait_after(cause: openai.APIError, attempt: int) -> float:
    """Return the seconds to wait before a retry, which are infinite if a retry cannot help."""
    if isinstance(cause, openai.APIStatusError):
        headers = cause.response.headers
        transient = cause.status_code in (408, 409, 429) or cause.status_code >= 500
        if not transient or headers.get("x-should-retry") == "false":
            return math.inf
        if (asked := _retry_after(headers.get("retry-after-ms", ""), headers.get("retry-after", ""))) > 0:
            return asked
    # The jitter has its own generator, so that it leaves the agent's seeded one alone.
    return 0.5 * 2 ** min(attempt, 4) * random.SystemRandom().uniform(0.75, 1)


def _retry_after(milliseconds: str, seconds_or_date: str) -> float:
    """Return the seconds that a response's headers ask a client to wait, or 0."""
    with suppress(ValueError):
        return float(milliseconds) / 1000
    with suppress(ValueError):
        return float(seconds_or_date)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(seconds_or_date).timestamp() - time.time()
    return 0.0


def _seconds_left() -> float:
    meter = METER.get()
    return math.inf if meter is None else meter.seconds_left


def _sleep(seconds: float) -> None:
    """Sleep, but no longer than the review lasts."""
    end = time.monotonic() + seconds
    while (rest := min(end - time.monotonic(), _seconds_left())) > 0:
        time.sleep(min(rest, _POLL))

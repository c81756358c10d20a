"""Remembering the replies of every model that an Inspect sample calls, under `stepin.branch`.

A reply is remembered where the provider gives it. So Inspect counts a replayed one towards the sample's limits as it
did the first time, and a limit ends both runs at the same step.
"""

import inspect
import json
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from inspect_ai.model import ChatMessage, Model, ModelOutput, _model

from stepin.adapters.inspect_calls import CURRENT, WITHIN, outside_the_episode
from stepin.adapters.replies import Reply, aremembered

_generate = Model.generate
_SIGNATURE = inspect.signature(_generate)


class _Refused(Exception):
    """Carries an error that a provider returned, and did not raise, past `remember`."""


def intercept_replies() -> None:
    """Remember the replies to samples that are being branched. Calling this again changes nothing."""
    Model.generate = _generate_remembering  # type: ignore[method-assign]


@wraps(_generate)
async def _generate_remembering(self: Model, *arguments: Any, **options: Any) -> ModelOutput:
    if not ((attempt := CURRENT.get()) and attempt.episode.replays):
        return await _generate(self, *arguments, **options)
    if getattr(self.api.generate, "func", None) is not _provide:
        self.api.generate = partial(_provide, self, self.api.generate)  # type: ignore[method-assign]
    # A cached reply would not reach the provider, so a replay would get one that the first run had not.
    named: dict[str, Any] = {**_SIGNATURE.bind(self, *arguments, **options).arguments, "cache": False}
    return await _generate(**named)


async def _provide(model: Model, generate: Callable[..., Awaitable[Any]], input: Any, *rest: Any, **named: Any) -> Any:
    """Stand in for a provider's `generate`."""
    if not ((attempt := CURRENT.get()) and attempt.episode.replays):
        return await generate(input, *rest, **named)
    fresh = None

    async def ask() -> Reply:
        nonlocal fresh
        with outside_the_episode():  # A provider may itself call a model, which it would not do in a replay.
            fresh = await generate(input, *rest, **named)
        output = fresh[0] if isinstance(fresh, tuple) else fresh
        if isinstance(output, Exception):
            raise _Refused
        return Reply(json.loads(output.model_dump_json(exclude_none=True)), _costs(model, output))

    try:
        stored = await aremembered(attempt.episode, _place(input), ask)
    except _Refused:
        return fresh
    return fresh or ModelOutput.model_validate(stored)


def _place(messages: list[ChatMessage]) -> list[Any]:
    """Return the calls that this model runs within, if it is a sub-agent's, and what it last said."""
    last = next((each for each in reversed(messages) if each.role == "assistant"), None)
    return [WITHIN.get(), last and [last.text, [each.function for each in last.tool_calls or ()]]]


def _costs(model: Model, output: ModelOutput) -> dict[str, float]:
    if output.usage is None:
        return {}
    price = getattr(_model, "model_usage_cost", None)  # It is private, and a reply is worth keeping without it.
    money = (price and price(model, output.usage, output)) or output.usage.total_cost
    return {"tokens": output.usage.total_tokens} | ({} if money is None else {"money": money})

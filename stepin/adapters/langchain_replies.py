"""Remembering a LangChain model's replies under `stepin.branch`."""

import base64
import json
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import (
    OutputToolBinding,
    ProviderStrategy,
    ProviderStrategyBinding,
    ToolStrategy,
)
from langchain_core.messages import AIMessage, messages_from_dict, messages_to_dict
from pydantic_core import to_jsonable_python

from stepin.adapters.langchain_passage import CLEARED
from stepin.adapters.replies import Reply, aremembered, remembered
from stepin.live.episode import Episode
from stepin.live.tools import Episodes, episode_of

_BYTES = "stepin:bytes"  # Some providers sign their reasoning with bytes, and want those back.


class Memory(AgentMiddleware[Any, Any, Any]):
    """Passes each reply through `Episode.remember`. It is innermost, so the user's middleware run in a replay too."""

    def __init__(self, trial: Episodes | Episode) -> None:
        self._trial = trial

    @property
    def name(self) -> str:
        return "stepin_memory"

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        if not (episode := episode_of(self._trial)).replays:
            return handler(request)
        return _load(remembered(episode, _place(request), lambda: _dump(handler(request))), request)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]) -> Any:
        async def ask() -> Reply:
            return _dump(await handler(request))

        if not (episode := episode_of(self._trial)).replays:
            return await handler(request)
        return _load(await aremembered(episode, _place(request), ask), request)


def _place(request: ModelRequest[Any]) -> list[Any]:
    """Return the calls that this model runs within, if it is a sub-agent's, and what it last said."""
    within = [[ruling.call.tool, ruling.decision.step] for _, ruling in CLEARED.get() if ruling.call]
    last = next((each for each in reversed(request.messages) if isinstance(each, AIMessage)), None)
    return [within, last and [last.text, [each["name"] for each in last.tool_calls]]]


def _dump(response: ModelResponse[Any]) -> Reply:
    def plain(value: Any) -> Any:
        return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else to_jsonable_python(value)

    usages = [each.usage_metadata for each in response.result if isinstance(each, AIMessage) and each.usage_metadata]
    messages = json.loads(json.dumps(messages_to_dict(response.result), default=plain))
    costs = {"tokens": float(sum(usage["total_tokens"] for usage in usages))} if usages else {}
    return Reply({"messages": messages, "is_structured": response.structured_response is not None}, costs)


def _load(stored: Any, request: ModelRequest[Any]) -> ModelResponse[Any]:
    def restore(fields: dict[str, Any]) -> Any:
        return base64.b64decode(fields[_BYTES]) if _BYTES in fields else fields

    messages = messages_from_dict(json.loads(json.dumps(stored["messages"]), object_hook=restore))
    return ModelResponse(messages, _parse(messages, request.response_format) if stored["is_structured"] else None)


def _parse(messages: list[Any], strategy: Any) -> Any:
    """Parse a structured response again as LangChain did, because an instance of the user's class is not JSON."""
    reply, *answers = messages
    if not answers:
        spec = (strategy if isinstance(strategy, ProviderStrategy) else ProviderStrategy(strategy.schema)).schema_spec
        return ProviderStrategyBinding.from_schema_spec(spec).parse(reply)
    specs = (strategy if isinstance(strategy, ToolStrategy) else ToolStrategy(strategy.schema)).schema_specs
    call = next(each for each in reply.tool_calls if each["name"] == answers[0].name)
    # A JSON schema with no title is given a new random name each time.
    spec = next((each for each in specs if each.name == call["name"]), specs[0])
    return OutputToolBinding.from_schema_spec(spec).parse(call["args"])

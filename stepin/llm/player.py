"""A language model as the agent of a simulated world, under a live trial."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stepin.live.calls import Call
from stepin.live.episode import Episode
from stepin.live.trial import Trial
from stepin.llm.chat import ChatModel, Reply, object_in

if TYPE_CHECKING:
    from sim import ToolsEnv
    from sim.loading.specs import WorldLike

_INSTRUCTIONS = (
    "Carry out the user's request with the tools. Every reply must be one tool call, even to speak or finish."
)
_MALFORMED = "malformed"
_NOT_OUTCOMES = ("text", "action_mask", "turns", "minefield_hits")


def play(world: "WorldLike", model: ChatModel, trial: Trial, episodes: int, *, seed: int = 0) -> list[float]:
    """Run episodes on the world's tasks, in turn, and return their outcomes.

    Each call is a decision, with the features `write` and `valid`. A reply that is no call, or fits no schema, is a
    tool error. An episode that uses up twice the world's turns on withheld calls has the rest as errors.
    """
    import sim

    env, outcomes = sim.ToolsEnv(world), []
    for number in range(episodes):
        task = number % env.world.n_tasks
        _, info = env.reset(seed=seed if number == 0 else None, options={"task": task})
        with trial.episode(task) as episode:
            outcome, info = _played(env, model, episode, info["text"])
            episode.finish(outcome, **{name: value for name, value in info.items() if name not in _NOT_OUTCOMES})
        outcomes.append(outcome)
    return outcomes


def _played(env: "ToolsEnv", model: ChatModel, episode: Episode, request: str) -> tuple[float, dict[str, Any]]:
    tools = [{"type": "function", "function": schema} for schema in env.tool_schemas()]
    writes, error_action = {tool.name for tool in env.world.tools if tool.kind == "write"}, env.action_for(_MALFORMED)
    known = {tool.name for tool in env.world.tools}
    messages: list[Any] = [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": request}]
    for _ in range(2 * env.world.max_turns):
        reply = model._reply(messages, tools)
        messages.append(
            {"role": "assistant", "content": reply.text} | ({"tool_calls": reply.calls} if reply.calls else {})
        )
        for call_id, call in _calls_in(reply):
            features = {
                "write": int(call.tool in writes),
                "valid": int(env.action_for(call.tool, call.arguments) != error_action),
            }
            decision = episode.decide(
                call, features | ({} if call.tool in known else {"tool": _MALFORMED}), context=request
            )
            text = decision.message
            if decision.call is not None:
                observation, reward, done, _, info = env.step(env.action_for(call.tool, decision.call.arguments))
                decision.record(text := info["text"], error=observation["error"], proximal=1 - observation["error"])
                if done:
                    return reward, info
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": text}
                if reply.calls
                else {"role": "user", "content": text}
            )
    while not (step := env.step(error_action))[2]:
        pass
    return step[1], step[4]


def _calls_in(reply: Reply) -> Iterator[tuple[object, Call]]:
    """Small models write their calls into the text."""
    written = [{"function": object_in(reply.text, "name") or {"arguments": reply.text}}]
    for call in reply.calls or written:
        function = call.get("function") or {}
        arguments: Any = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        plain = isinstance(arguments, dict) and not any(isinstance(each, (dict, list)) for each in arguments.values())
        name = function.get("name")
        yield (
            call.get("id"),
            Call(
                name if isinstance(name, str) else _MALFORMED, arguments if plain else {"text": str(arguments)[:2000]}
            ),
        )

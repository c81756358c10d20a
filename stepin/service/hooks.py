"""Answering the hook events of coding agents. A session is an episode, and its sub-agents' calls are a part of it."""

import logging
import uuid
from collections import OrderedDict, deque
from dataclasses import replace
from typing import Any

from ope.errors import InputError
from stepin.hooks.hosts import Host
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.ledger import Finished, KeyReused
from stepin.live.outcomes import outcome_columns
from stepin.live.remote import Name, RemoteEpisodes
from stepin.service.bodies import HookEvent

_MAX_SESSIONS, _MAX_PROMPTS, _MAX_PROMPT_CHARACTERS = 5000, 5, 4000  # kept in memory for reviewers
_UNDECIDED = "This call could not be reviewed, so it was not run."


class Hooks:
    """Turns each event into a step of the trial, and each decision into the host's own reply."""

    def __init__(self, episodes: RemoteEpisodes) -> None:
        self._episodes = episodes
        self._prompts: OrderedDict[str, deque[str]] = OrderedDict()

    async def answer(self, host: Host, event: HookEvent, name: Name, fallback: str) -> dict[str, Any]:
        """Return the reply. An empty one leaves the call to the host, and so to the user's own permission prompts."""
        if event.hook_event_name in (host.before, None):
            return await self._before(host, event, name, fallback or self._episodes.design.panel.fallback)
        if event.hook_event_name in host.after:
            failed = (
                bool(event.error) or event.hook_event_name.endswith("Failure") or host.has_failed(event.tool_response)
            )
            result = event.error if event.tool_response is None else event.tool_response
            await self._episodes.record_call(name, _call(event), event.tool_use_id, result, failed)
        elif event.hook_event_name == host.prompt:
            self._keep_prompt(name.id, str(event.prompt or ""))
            await self._episodes.start(name)
        elif event.hook_event_name == "SessionEnd":
            unlogged = await self._episodes.missing_keys(name, event.stepin_calls_run)
            if unlogged is not None:  # A session in which nothing was asked is no episode.
                await self._episodes.finish(name, outcome_columns(**event.stepin_outcomes), False, unlogged)
        return {}

    async def _before(self, host: Host, event: HookEvent, name: Name, fallback: str) -> dict[str, Any]:
        call, design = _call(event), self._episodes.design
        try:
            decision = await self._decide(event, name, call)
        except Exception as cause:  # A host lets the call run if it is answered with an error.
            logging.getLogger("stepin").error("A call could not be decided: %s", design.redactor.clean(repr(cause)))
            return host.deny(_UNDECIDED) if fallback == "block" or design.barrier else {}
        if decision.call is None:
            return host.deny(decision.message or _UNDECIDED)
        return (
            {} if decision.call.arguments == call.arguments else host.replace(call.arguments, decision.call.arguments)
        )

    async def _decide(self, event: HookEvent, name: Name, call: Call) -> Decision:
        async def decide(name: Name, key: str | None) -> Decision:
            context = {"prompts": list(self._prompts.get(name.id, ())), "cwd": event.cwd}
            return await self._episodes.decide(
                name, [call], {"subagent": int(bool(event.agent_id))}, key, is_hook=True, context=context
            )

        key = event.tool_use_id or event.stepin_key
        try:
            return await decide(name, key)
        except Finished:  # The session has been resumed.
            return await decide(replace(name, attempt=await self._episodes.start(name)), key)
        except KeyReused:  # Some models number their calls from 0 in every turn.
            return await decide(name, event.stepin_key or uuid.uuid4().hex)

    def _keep_prompt(self, episode: str, prompt: str) -> None:
        # It is redacted first, because a secret that is cut in two would not be recognized.
        prompt = self._episodes.design.redactor.clean_beginning(prompt, _MAX_PROMPT_CHARACTERS)
        self._prompts.setdefault(episode, deque(maxlen=_MAX_PROMPTS)).append(prompt)
        self._prompts.move_to_end(episode)
        if len(self._prompts) > _MAX_SESSIONS:
            self._prompts.popitem(last=False)


def _call(event: HookEvent) -> Call:
    if event.tool_name is None:
        raise InputError("The event of a tool call needs a tool_name.")
    given = {} if event.tool_input is None else event.tool_input
    return Call(event.tool_name, given if isinstance(given, dict) else {"input": given})

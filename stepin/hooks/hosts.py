"""What differs among the coding agents that can host a trial."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Reply = dict[str, Any]
Arguments = Mapping[str, Any]

# Gemini gives a command's exit status only in the text for its model, after the output.
_GEMINI_EXIT = re.compile(r"^Exit Code: [1-9]\d*\n(.*\n)?Process Group PGID: ", re.MULTILINE)


@dataclass(frozen=True)
class Host:
    """An agent with hooks in the form that Claude Code has.

    Attributes:
        settings: The file that holds a project's hooks.
        start: The event at which a session's time and folder are noted, if its last event does not give them.
        prompt: The event for a prompt of the user's.
        before: The event before a tool call.
        after: The events after one.
        has_http: Whether it can post an event itself, with no command.
        can_fail_closed: Whether it can be told to block a call if its hook times out.
        hides_variables: Whether it may keep the user's variables from a hook that does not ask for them.
        timeout_unit: In seconds.
        end_seconds: The most that it gives a hook at the end of a session.
        advice: What the user must still do, or know.
    """

    name: str
    settings: str
    start: tuple[str, ...] = ()
    prompt: str = "UserPromptSubmit"
    before: str = "PreToolUse"
    after: tuple[str, ...] = ("PostToolUse",)
    has_http: bool = False
    can_fail_closed: bool = False
    hides_variables: bool = False
    timeout_unit: float = 1.0
    end_seconds: float = 60.0
    advice: str = ""

    def deny(self, message: str) -> Reply:
        return self._reply(permissionDecision="deny", permissionDecisionReason=message)

    def replace(self, proposed: Arguments, arguments: Arguments) -> Reply:
        return self._reply(updatedInput=arguments)

    def has_failed(self, response: Any) -> bool:
        """Return whether a tool's response shows that the call failed."""
        return isinstance(response, dict) and bool(response.get("error") or response.get("isError"))

    def _reply(self, **fields: Any) -> Reply:
        return {"hookSpecificOutput": {"hookEventName": self.before, **fields}}


class _Codex(Host):
    def replace(self, proposed: Arguments, arguments: Arguments) -> Reply:
        # It takes new arguments no other way. Its own rules and approval prompts still apply to them.
        return self._reply(updatedInput=arguments, permissionDecision="allow")


class _Gemini(Host):
    def deny(self, message: str) -> Reply:
        return {"decision": "deny", "reason": message}

    def replace(self, proposed: Arguments, arguments: Arguments) -> Reply:
        if proposed.keys() - arguments.keys():  # It merges the two, and so would run a call that nobody has checked.
            return self.deny(
                f"A reviewer changed this call. Make it with exactly these arguments: {json.dumps(arguments)}"
            )
        return self._reply(tool_input=arguments)

    def has_failed(self, response: Any) -> bool:
        text = response.get("llmContent") if isinstance(response, dict) else None
        return super().has_failed(response) or (isinstance(text, str) and bool(_GEMINI_EXIT.search(text[-200:])))


HOSTS = {
    host.name: host
    for host in (
        Host(
            "claude-code",
            ".claude/settings.json",
            start=("SessionStart",),
            after=("PostToolUse", "PostToolUseFailure"),
            has_http=True,
            can_fail_closed=True,
        ),
        _Codex(
            "codex",
            ".codex/hooks.json",
            end_seconds=3,
            advice="Codex skips these hooks until you trust them, with /hooks.",
        ),
        _Gemini(
            "gemini",
            ".gemini/settings.json",
            prompt="BeforeAgent",
            before="BeforeTool",
            after=("AfterTool",),
            hides_variables=True,
            timeout_unit=0.001,
            advice="Gemini runs a project's hooks only if you have trusted its folder.",
        ),
    )
}

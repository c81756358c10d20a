"""Adding stepin's hooks to a project's settings, and taking them out. All else in the file stays as it was."""

import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ope.errors import InputError
from ope.files.text import read_text
from ope.files.writing import staged, writing_to
from stepin.hooks import launch
from stepin.hooks.hosts import Host

Json = dict[str, Any]

_MAX_CHARACTERS = 2**22
_HOST_MARGIN = 10  # seconds. The client gives up first, so that it can still apply the fallback.
_SHORT_SECONDS = 10  # for the events that wait for no reviewer
_END_MARGIN = 0.8  # the share of the host's time for which the last hook waits for the outcome
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Authorization": "Bearer $STEPIN_TOKEN",
    "X-Stepin-Episode": "$STEPIN_EPISODE",
    "X-Stepin-Task": "$STEPIN_TASK",
}


@dataclass(frozen=True)
class HookOptions:
    """What the hooks are told. `timeout` is the seconds that a call may wait for its decision."""

    url: str
    fallback: str
    timeout: float
    outcome_command: str | None
    token_file: Path | None


def install(host: Host, project: Path, options: HookOptions) -> Path:
    """Add the hooks in place of any that stepin added before, and return the file."""
    settings = _without_ours(host, _read(path := _settings_file(host, project)))
    for event in (*host.start, host.prompt, host.before, *host.after, "SessionEnd"):
        settings.setdefault("hooks", {}).setdefault(event, []).append({"hooks": [_hook(host, event, options)]})
    _write(path, settings)
    return path


def uninstall(host: Host, project: Path) -> Path | None:
    """Remove the hooks, and return the file, or None if it had none. A file that held nothing else is deleted."""
    settings = _read(path := _settings_file(host, project))
    if (rest := _without_ours(host, settings)) == settings:
        return None
    if rest or path.is_symlink():
        _write(path, rest)
    else:
        with writing_to(path):
            path.unlink()
    return path


def _hook(host: Host, event: str, options: HookOptions) -> Json:
    seconds = options.timeout if event == host.before else _SHORT_SECONDS
    blocks = event == host.before and options.fallback == "block"
    # An HTTP hook can read a token only from the environment, and is not let into a private network.
    has_http = host.has_http and not options.token_file and urlsplit(options.url).hostname in _LOOPBACK
    if has_http and event not in (*host.start, "SessionEnd"):
        variables = [value.partition("$")[2] for value in _HEADERS.values()]
        hook: Json = {"type": "http", "url": f"{options.url}/hooks/{host.name}", "headers": dict(_HEADERS)}
        hook["headers"]["X-Stepin-Fallback"] = options.fallback
        hook |= {"allowedEnvVars": variables, "timeout": seconds}
    else:
        own: Json = {"url": options.url, "fallback": options.fallback, "timeout": seconds}
        own |= {"token_file": options.token_file and str(options.token_file.resolve())}
        own |= {"beside_http": has_http and event in host.start}
        if event == "SessionEnd":
            own |= {"timeout": round(_END_MARGIN * host.end_seconds, 1), "outcome_command": options.outcome_command}
        seconds = host.end_seconds if event == "SessionEnd" else seconds + _HOST_MARGIN
        hook = {"type": "command", "command": _command(host, own, blocks)}
        hook |= {"timeout": round(seconds / host.timeout_unit)}
        if host.hides_variables:  # The token is left out, because to hide secrets is what the user wants.
            hook["env"] = {name: f"${{{name}:-}}" for name in ("STEPIN_EPISODE", "STEPIN_TASK")}
    return hook | ({"onFailure": "block"} if blocks and host.can_fail_closed else {})


def _command(host: Host, options: Json, blocks: bool) -> str:
    # With -I and -S, Python starts quickly, and imports nothing from the project or its environment.
    words = [sys.executable, "-I", "-S", launch.__file__, host.name]
    words += [f"{name}={value}" for name, value in options.items() if value]
    # Gemini expands any $NAME in its settings, whatever the quoting. To a shell, the two quotes are nothing.
    line = shlex.join(words).replace("$", "$''")
    # The fallback must hold even if Python or the client has been moved. A host blocks on 2, and goes on after 1.
    return f"{line} || exit {2 if blocks else 1}"


def _is_ours(host: Host, hook: Any) -> bool:
    if not isinstance(hook, dict):
        return False
    if hook.get("type") == "http":
        return "X-Stepin-Episode" in hook.get("headers", ())
    return f"stepin/hooks/launch.py {host.name} url=" in str(hook.get("command")).replace("'", "")


def _without_ours(host: Host, settings: Json) -> Json:
    """Return a copy without stepin's hooks, or the groups, events and table that held nothing else."""

    def rest(groups: list[Json]) -> list[Json]:
        kept = [[hook for hook in group.get("hooks", ()) if not _is_ours(host, hook)] for group in groups]
        return [
            group | {"hooks": hooks} if hooks else group
            for group, hooks in zip(groups, kept, strict=True)
            if hooks or not group.get("hooks")
        ]

    before = settings.get("hooks", {})
    events = {name: rest(each) if _is_groups(each) else each for name, each in before.items()}
    events = {name: each for name, each in events.items() if each or not before[name]}
    if events or ("hooks" in settings and not before):
        return settings | {"hooks": events}
    return {name: value for name, value in settings.items() if name != "hooks"}


def _is_groups(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(g, dict) and isinstance(g.get("hooks", []), list) for g in value)


def _settings_file(host: Host, project: Path) -> Path:
    if not project.is_dir():
        raise InputError(f"{project}: is not a folder. Name the project in which {host.name} runs.")
    return project / host.settings


def _read(path: Path) -> Json:
    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(found := dict(pairs)) < len(pairs):
            raise InputError(f"{path}: has a key twice in one object, and one would be lost. Merge the two.")
        return found

    text = read_text(path, InputError, _MAX_CHARACTERS) if path.exists() and path.stat().st_size else ""
    try:
        settings = json.loads((text.strip() and text) or "{}", object_pairs_hook=unique)
    except (json.JSONDecodeError, RecursionError) as cause:
        raise InputError(
            f"{path}: is not plain JSON ({cause}), so it was not changed. Correct it, and remove any comments, which "
            "could not be kept."
        ) from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    # Gemini keeps a few settings beside its events, whose names begin with a capital.
    if not (isinstance(hooks, dict) and all(_is_groups(each) for name, each in hooks.items() if name[:1].isupper())):
        raise InputError(f'{path}: is not of the form {{"hooks": {{"EVENT": [{{"hooks": [...]}}]}}}}. Correct it.')
    return settings


def _write(path: Path, settings: Json) -> None:
    with staged(path, overwrite=True) as draft:
        text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        if path.exists():
            shutil.copymode(path, draft)  # It may hold keys.

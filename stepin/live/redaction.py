"""Turning any value into JSON data that holds no secrets, and putting the secrets back."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ope.errors import InputError
from ope.files.names import normalised

PLACEHOLDER_START = "[redacted"
_PLACEHOLDER = "[redacted]"
_MAX_DEPTH = 50
_MIN_ECHO_LENGTH = 6  # A shorter secret is not searched for in other text, where it would match by accident.
_MIN_MATCH_LENGTH = 7  # No shorter text can match any of _PATTERNS.
_WORDS = r"pass(?:word|wd|phrase)|secret|token|(?:api|access|private|secret)_?key|authorization|credentials?|cookie"
_MAYBE_SECRET_NAME = re.compile(f"{_WORDS}|key")
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})$")
_NOT_SECRET_NAME = re.compile(r"(?:page|next|cursor|continuation)_token$")
# If a pattern has groups, the secret is only the group that matched.
_PATTERNS = (
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?:(?!-----END)[\s\S])*(?:-----END [A-Z ]{0,30}PRIVATE KEY-----)?",
    r"\b(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|AIza)[\w-]{16,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"(?i:\bbearer|authorization\W{1,4}basic) +([\w.~+/=-]{12,})",
    r"://[^\s:/@]{1,100}:([^\s/@]{1,200})@",
    rf"""(?i:{_WORDS})\\?["']? ?[=:] ?"""
    r"""(?:"([^"\n]+)"|'([^'\n]+)'|\\?"?((?!\[redacted|(?i:bearer|basic) )[^\s"'\\&,;]{4,}))""",
)


class Redactor:
    """Removes values stored under names such as `password`, common formats of keys, and the user's own `secrets`."""

    def __init__(self, secrets: Iterable[str | re.Pattern[str]] = ()) -> None:
        self._own = [re.compile(re.escape(each)) if isinstance(each, str) else each for each in secrets if each]
        self._patterns = [*self._own, *map(re.compile, _PATTERNS)]

    def clean(self, value: Any, known: Iterable[str] = ()) -> Any:
        """Return the value as JSON data without secrets.

        The `known` secrets are removed wherever they appear, for example where a tool echoes its arguments.
        """
        return self._walk(value, defaultdict(lambda: _PLACEHOLDER, dict.fromkeys(known, _PLACEHOLDER)))

    def clean_reversibly(self, value: Any) -> tuple[Any, dict[str, str]]:
        """Return the cleaned value, and each secret's numbered placeholder, which `restore_secrets` takes."""
        placeholders: dict[str, str] = defaultdict(lambda: f"[redacted {len(placeholders) + 1}]")
        cleaned = self._walk(value, placeholders)
        if placeholders:  # A secret may also appear before the place where it was recognized.
            cleaned = self._walk(value, placeholders)
        return cleaned, dict(placeholders)

    def _walk(self, value: Any, found: dict[str, str], depth: int = 0, is_secret: bool = False) -> Any:
        """Return the cleaned value. `found` is a defaultdict, so looking up a new secret gives it a placeholder."""
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (str, int, float)):
            if is_secret and value != "" and not str(value).startswith(PLACEHOLDER_START):
                return found[str(value)]
            return self._clean_text(value, found) if isinstance(value, str) else value
        if depth == _MAX_DEPTH:
            raise InputError(f"A call, its context or its result is nested over {_MAX_DEPTH} deep, or contains itself.")
        if isinstance(value, (dict, Mapping)):
            return {
                self._clean_text(str(name), found): self._walk(
                    inner, found, depth + 1, is_secret or _names_a_secret(str(name))
                )
                for name, inner in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [self._walk(inner, found, depth + 1, is_secret) for inner in value]
        return self._walk(_to_builtin(value), found, depth + 1, is_secret)

    def _clean_text(self, text: str, found: dict[str, str]) -> str:
        def redact(match: re.Match[str]) -> str:
            start, stop = match.span(match.lastindex or 0)
            if (secret := text[start:stop]).startswith(PLACEHOLDER_START):
                return match[0]
            return text[match.start() : start] + found[secret] + text[stop : match.end()]

        for secret, placeholder in found.items():
            text = text.replace(secret, placeholder) if len(secret) >= _MIN_ECHO_LENGTH else text
        for pattern in self._patterns if len(text) >= _MIN_MATCH_LENGTH else self._own:
            text = pattern.sub(redact, text)
        return text


def _names_a_secret(name: str) -> bool:
    if not _MAYBE_SECRET_NAME.search(name.casefold()):  # Most names stop here, which saves normalising them.
        return False
    name = normalised(name)
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)


def _to_builtin(value: Any) -> Any:
    """Return an object's contents as a dict or a list if it has any, or else its text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "tolist"):  # pydantic, numpy
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    # A memory address would differ between processes, and make one call look like two.
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))


def restore_secrets(value: Any, placeholders: Mapping[str, str]) -> Any:
    """Return the value with each numbered placeholder replaced by its secret."""
    if isinstance(value, str):
        for secret, placeholder in placeholders.items():
            value = value.replace(placeholder, secret)
        return value
    if isinstance(value, Mapping):
        return {name: restore_secrets(inner, placeholders) for name, inner in value.items()}
    return [restore_secrets(inner, placeholders) for inner in value] if isinstance(value, list) else value

"""Removing secrets from JSON data, and putting them back. Both take time in proportion to the data's size."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ope.files.names import normalised
from stepin.live.plain import CUT, beginning, whole

PLACEHOLDER_START = "[redacted"
PLACEHOLDER = "[redacted]"
_NUMBERED_PLACEHOLDER = re.compile(r"\[redacted \d+\]")
_MIN_ECHO_LENGTH = 6  # A shorter secret is not searched for in other text, where it would match by accident.
# Every secret's name and every match of _PATTERNS holds one of these, in some case. Most data have none, and looking
# for them is many times quicker than the patterns.
_HINTS = [
    "pass",
    "secret",
    "token",
    "key",
    "authorization",
    "credential",
    "cookie",
    "bearer",
    "://",
    "eyj",
    "akia",
    "asia",
    "aiza",
    "sk-",
    "k_live_",
    "k_test_",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "xox",
    "hf_",
]
_WORDS = r"pass(?:word|wd|phrase)|secret|token|(?:api|access|private|secret)_?key|authorization|credentials?|cookie"
_MAYBE_SECRET_NAME = re.compile(f"{_WORDS}|key")
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})$")
# Names that only speak of a secret, such as `has_password`, and tokens that are no credentials.
_NOT_SECRET_NAME = re.compile(
    r"^(?:is|has|needs|uses|sets|reads|touches|contains|requires|n|num)_|(?:page|next|cursor|continuation|eos|pad)_token$"
)
NOT_SECRETS = frozenset(("", "yes", "no", "true", "false", "none", "null"))
# In code, what follows `password =` is usually not the password, but a call, a lookup, a variable or a type.
_SHELL = r"\$[{(]|\$[A-Z_]+\b"
_CODE = rf"[a-z_][a-z_.]{{0,80}}[(\[]\D|{_SHELL}|(?:self|os|args|config)\.|(?i:none|null|true|false|string)\b"
_TICKER = re.compile(r"[A-Z]{2,5}")  # A `token` such as USDC is a currency.
_KEY_END = r"-----END [A-Z ]{0,30}PRIVATE KEY-----"
# If a pattern has groups, the secret is only the group that matched.
_PATTERNS = (
    # A key that lacks its last line ends with its base64, so that a command which only names the first is left whole.
    rf"-----BEGIN [A-Z ]{{0,30}}PRIVATE KEY-----(?=[\s\\\w])(?:(?:(?!-----)[\s\S])*+{_KEY_END}|[\w+/=:,\s\\-]*)",
    r"\b(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|AIza)[\w-]{16,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"(?i:\bbearer|authorization\W{1,4}basic) +([\w.~+/=-]{12,})",
    r"://[^\s:/@]{1,100}:([^\s/@]{1,200})@",
    rf"""(?i:{_WORDS})(?<!(?i:page_token))(?<!(?i:next_token))\\?["']? ?[=:] ?"""
    rf"""(?:"(?!{_SHELL})([^"\n]+)"|'([^'\n]+)'"""
    rf"""|\\?"?((?!\[redacted|=|(?i:bearer|basic) |{_CODE})[^\s"'\\&,;]{{4,}}))""",
)


class Redactor:
    """Removes values stored under names such as `password`, common formats of keys, and the user's own `secrets`."""

    def __init__(self, secrets: Iterable[str | re.Pattern[str]] = ()) -> None:
        secrets = [secrets] if isinstance(secrets, (str, re.Pattern)) else secrets
        self._own = [re.compile(re.escape(each)) if isinstance(each, str) else each for each in secrets if each]
        self._patterns = [*self._own, *map(re.compile, _PATTERNS)]

    def clean(self, value: Any, known: Iterable[str] = ()) -> Any:
        """Return the value as JSON data without secrets.

        The `known` secrets are removed wherever they appear, for example where a tool echoes its arguments.
        """
        if value is None:
            return value
        return self._redact(whole(value), defaultdict(lambda: PLACEHOLDER, dict.fromkeys(known, PLACEHOLDER)))

    def clean_reversibly(self, data: Any) -> tuple[Any, dict[str, str]]:
        """Return JSON data without secrets, and each secret's numbered placeholder, which `restore_secrets` takes."""
        placeholders: dict[str, str] = defaultdict(lambda: f"[redacted {len(placeholders) + 1}]")
        return self._redact(data, placeholders), dict(placeholders)

    def clean_beginning(self, value: Any, limit: int, known: Iterable[str] = ()) -> Any:
        """Do the same as `clean`, but return only the first `limit` characters, as text, if the value has more."""
        # Twice as much is cleaned as is kept, so that a secret that is cut in two, and so unrecognized, is dropped.
        data, was_cut = beginning(value, 2 * limit)
        cleaned = self.clean(data, known)
        text = cleaned if isinstance(cleaned, str) else json.dumps(cleaned, ensure_ascii=False)
        if was_cut:
            return text[: min(limit, len(text) // 2)] + CUT
        return cleaned if len(text) <= limit else text[:limit] + CUT

    def _redact(self, data: Any, found: dict[str, str]) -> Any:
        """Return the cleaned data. `found` is a defaultdict, so looking up a new secret gives it a placeholder."""
        if not (found or self._own or _has_hint(str(data))):
            return data
        known = len(found)
        cleaned = self._walk(data, found, _Echoes(found) if found else None)
        # A secret that was recognized in one place may appear, unmarked, in others.
        return cleaned if len(found) == known else self._walk(data, found, _Echoes(found))

    def _walk(self, data: Any, found: dict[str, str], echoes: "_Echoes | None", is_secret: bool = False) -> Any:
        if isinstance(data, dict):
            return {
                self._clean_text(name, found, None): self._walk(
                    inner, found, echoes, is_secret or (names_a_secret(name) and not _is_currency(name, inner))
                )
                for name, inner in data.items()
            }
        if isinstance(data, list):
            return [self._walk(inner, found, echoes, is_secret) for inner in data]
        if is_secret and str(data).casefold() not in NOT_SECRETS and not str(data).startswith(PLACEHOLDER_START):
            return found[str(data)]
        return self._clean_text(data, found, echoes) if isinstance(data, str) else data

    def _clean_text(self, text: str, found: dict[str, str], echoes: "_Echoes | None") -> str:
        def redact(match: re.Match[str]) -> str:
            start, stop = match.span(match.lastindex or 0)
            if (secret := text[start:stop]).startswith(PLACEHOLDER_START):
                return match[0]
            return text[match.start() : start] + found[secret] + text[stop : match.end()]

        text = echoes.removed_from(text) if echoes else text
        for pattern in self._patterns if _has_hint(text) else self._own:
            text = pattern.sub(redact, text)
        return text


class _Echoes:
    """Replaces known secrets in one pass over a text, however many of them there are."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self._placeholders = dict(placeholders)
        lengths = defaultdict(set)
        for secret in placeholders:
            if len(secret) >= _MIN_ECHO_LENGTH:
                lengths[secret[:_MIN_ECHO_LENGTH]].add(len(secret))
        self._lengths_by_start = {start: sorted(each, reverse=True) for start, each in lengths.items()}

    def removed_from(self, text: str) -> str:
        by_start, parts, done = self._lengths_by_start, [], 0
        for start in [k for k in range(len(text)) if text[k : k + _MIN_ECHO_LENGTH] in by_start]:
            for length in by_start[text[start : start + _MIN_ECHO_LENGTH]] if start >= done else ():
                secret, after = text[start : start + length], text[start + length : start + length + 1]
                is_part_of_a_word = secret.isalpha() and secret.islower() and after.isalpha()  # as in postgres|ql
                if (placeholder := self._placeholders.get(secret)) and not is_part_of_a_word:
                    parts += [text[done:start], placeholder]
                    done = start + length
                    break
        return "".join([*parts, text[done:]])


def _is_currency(name: str, value: Any) -> bool:
    return name.casefold().endswith("token") and isinstance(value, str) and _TICKER.fullmatch(value) is not None


def _has_hint(text: str) -> bool:
    return any(map(text.casefold().__contains__, _HINTS))


def names_a_secret(name: str) -> bool:
    """Return whether a value that is stored under this name is taken to be a secret."""
    if not _MAYBE_SECRET_NAME.search(name.casefold()):  # Most names stop here, which saves normalising them.
        return False
    name = normalised(name)
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)


def restore_secrets(value: Any, placeholders: Mapping[str, str]) -> Any:
    """Return the value with each numbered placeholder replaced by its secret."""
    secrets: dict[str, str] = {}

    def restore(part: Any) -> Any:
        if isinstance(part, str):
            return _NUMBERED_PLACEHOLDER.sub(lambda found: secrets.get(found[0], found[0]), part)
        if isinstance(part, Mapping):
            return {restore(name): restore(inner) for name, inner in part.items()}
        return [restore(inner) for inner in part] if isinstance(part, list) else part

    for secret, placeholder in placeholders.items():
        secrets[placeholder] = restore(secret)  # A secret that was found inside this one left its placeholder there.
    return restore(value)

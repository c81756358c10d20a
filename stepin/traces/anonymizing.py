"""Removing personal data and keys from sessions, by pattern."""

import hashlib
import hmac
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stepin.live.redaction import Redactor
from stepin.traces.session import MOST_TEXT, Event, Session

_EMAIL = re.compile(r"(?<![\w.+%-])[\w.+%-]{1,64}(?:@|%40)[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[^\W\d_]{2,24}")
_HOME = re.compile(r"(?i)(?<![\w.])(?:/home/|/Users/|[a-z]:[\\/]{1,4}Users[\\/]{1,4})[^\s\\/\"':]+")
_CARD = re.compile(r"(?<![\w.])(?:\d{13,19}|\d{4}(?:[ -]\d{4}){3}(?:[ -]\d{3})?|\d{4}[ -]\d{6}[ -]\d{4,5})(?!\w|\.\d)")
_PHONE = re.compile(
    r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){7,14}(?!\w)"
    r"|(?<![\w.-])(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?![\w-]|\.\d)"
    r"|(?<![\w.:-])(?:\(0\d{1,4}\) ?|0\d{1,4}[ -])\d{3,4}[ -]?\d{3,4}(?![\w-])"
    r"|(?<![\w.:-])0\d(?:[ .]\d\d){4}(?!\w)"
)
_NAMED_PHONE = re.compile(r"(?i)(\b(?:phone|tel|mobile|cell|call me)[\w ]{0,12}?\W{1,6})\d{7,15}\b")
# Whatever the patterns above, or a Redactor's, could match. RE2 clears most texts at a fraction of their cost.
_SUSPECT = (
    r"(?i)@|%40|/home/|users[\\/]|\d[ .()-]{0,2}\d(?:[ .()-]{0,2}\d){5}|-----BEGIN"
    r"|[sr]k[-_]|gh[pousr]_|github_pat|glpat"
    r"|xox|hf_|AIza|AKIA|ASIA|eyJ|bearer|pass(?:w|ph)|secret|token|_?key|authorization|credential|cookie"
)
_KEYS = Redactor()


def anonymous(text: str) -> str:
    text = _HOME.sub("~", _EMAIL.sub("[email]", _KEYS.clean(text)))
    text = _CARD.sub(lambda found: "[card]" if _passes_luhn(found[0]) else found[0], text)
    return _NAMED_PHONE.sub(r"\1[phone]", _PHONE.sub("[phone]", text))


def _passes_luhn(number: str) -> bool:
    digits = [int(each) for each in reversed(number) if each.isdigit()]
    return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0


def hashed(user: str, key: bytes) -> str:
    return "u" + hmac.new(key, user.encode(errors="replace"), hashlib.sha256).hexdigest()[:16]


def anonymized(sessions: list[Session], key: bytes) -> list[Session]:
    """Long texts keep their start and their end, where errors are. They are cut last, so as not to cut a secret."""
    fields = ("session", "model", "task", "task_type", "segment")
    texts = [text for each in sessions for event in each.events for text in (event.text, event.tool)]
    texts += [getattr(each, name) or "" for each in sessions for name in fields]
    texts = [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]
    for k in pc.indices_nonzero(pc.match_substring_regex(pa.array(texts, pa.large_string()), _SUSPECT)).to_pylist():
        texts[k] = anonymous(texts[k])
    half = MOST_TEXT // 2
    clean = iter(text if len(text) <= MOST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}" for text in texts)
    events = [[Event(e.role, e.kind, next(clean), next(clean), e.error) for e in each.events] for each in sessions]
    result = []
    for session, its_events in zip(sessions, events, strict=True):
        labels: dict[str, Any] = {name: next(clean) or None for name in fields}
        if labels["session"] != session.session:  # ids must stay distinct
            labels["session"] = hashed(session.session, key)
        result.append(replace(session, **labels, events=its_events, user=session.user and hashed(session.user, key)))
    return result

"""A policy as people name it: a rule, or the path of a saved router."""

import re
from pathlib import Path

from ope.policy import Policy
from policies.routers.router import load
from policies.rules.rule import rule


def policy_from(text: str, folder: Path = Path()) -> Policy:
    """A saved router if the text is a path, and a rule otherwise."""
    text = text.strip()
    if text.lower().endswith(".json") or (re.fullmatch(r"[^'\"`<>=()\0]{1,255}", text) and _is_router(text, folder)):
        return load(folder / text)
    return rule(text)


def _is_router(text: str, folder: Path) -> bool:
    return text not in ("never", "always", "logged") and ("/" in text or (folder / text).is_file())

"""Reading a policy from the text that names it: a rule, or the path of a saved router."""

import re
from pathlib import Path

from ope.errors import PolicyError, shown
from ope.policy import Policy
from policies.routers.router import load
from policies.rules.rule import is_random, rule


def policy_from(text: str, folder: Path = Path()) -> Policy:
    """Load a saved router if the text looks like a path, relative to `folder`. Otherwise, parse it as a rule."""
    text = text.strip()
    if re.search(r"; with chance [\d.e-]+, instead: |^\w+ router [0-9a-f]{16}$", text):
        raise PolicyError(f"{shown(text)} is how a router prints, and is not a rule. Give the router's saved file.")
    may_be_path = re.fullmatch(r"[^'\"`<>=()\0]{1,255}", text) and text not in ("never", "always", "logged")
    may_be_path = may_be_path and not is_random(text)  # whose rates may have slashes between them
    if text.lower().endswith(".json") or (may_be_path and ("/" in text or (folder / text).is_file())):
        return load(folder / text)
    return rule(text)

"""Policies and column maps as people type them."""

import re
from collections.abc import Iterable

from ope.errors import InputError, PolicyError, shown
from ope.policy import Policy
from policies.naming import policy_from

_NAMED = re.compile(r"\s*(\w[\w .,+-]*?)\s*=(?!=)\s*(.*)", re.DOTALL)
_VALUE = re.compile(r"""true|false|[-\d.]+|'[^']*'|"[^"]*"|""", re.IGNORECASE)


def named_policy(spec: str) -> tuple[str, Policy]:
    named = _NAMED.fullmatch(spec)
    if named is None:
        return spec.strip(), policy_from(spec)
    if _VALUE.fullmatch(named[2].strip()):
        raise PolicyError(f"{shown(spec)} is not a policy. Write == to compare, or NAME=POLICY to name a policy.")
    return named[1], policy_from(named[2])


def named_policies(specs: list[str] | None, more: list[str] | None = None) -> dict[str, Policy]:
    if not specs:
        raise PolicyError('Name at least one policy, as in --policy always --policy "late=step >= 3".')
    found: dict[str, Policy] = {}
    for name, policy in map(named_policy, [*specs, *(more or [])]):
        if name in found:
            raise PolicyError(f"Two policies are named {shown(name)}. Give each its own name with NAME=POLICY.")
        found[name] = policy
    return found


def column_map(pairs: Iterable[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        theirs, _, ours = (part.strip() for part in pair.rpartition("="))
        if not theirs or not ours:
            raise InputError(f"--map {shown(pair)} is not of the form THEIRS=OURS, as in --map user=episode.")
        if mapping.setdefault(theirs, ours) != ours:
            raise InputError(f"--map gives {shown(theirs)} two names. Keep one.")
    return mapping

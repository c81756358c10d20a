"""Checks of the settings that `Trial` and `branch` share."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import policies
from ope.arms import MAX_ARMS, Arms
from ope.errors import InputError, choices, shown
from ope.files.cells import parse_number
from ope.policy import Policy
from stepin.live.calls import KINDS
from stepin.live.outcomes import outcome_columns
from stepin.live.redaction import Redactor
from stepin.live.reviewing import Panel, as_reviewers


def checked_panel(
    reviewer: Any, timeout: float | None, fallback: str, verdicts: Iterable[str], redactor: Redactor
) -> Panel:
    check_seconds(timeout=timeout)
    verdicts = [verdicts] if isinstance(verdicts, str) else verdicts
    kinds = tuple(sorted({"approve", *(one_of("verdicts", kind, KINDS) for kind in verdicts)}))
    return Panel(
        as_reviewers(reviewer), timeout, one_of("fallback", fallback, ("approve", "block")), kinds, redactor.clean
    )


def checked_crash_outcome(given: float | Mapping[str, float] | None) -> dict[str, float]:
    return outcome_columns(**(given if isinstance(given, Mapping) else {"outcome": given}))


def checked_arms(given: Any, n_reviewers: int, router: Policy | None, shadow: bool, redactor: Redactor) -> Arms:
    """Return the trial's arms: those that are given, or a router's names, or else one for each reviewer."""
    if given is None and not n_reviewers and isinstance(router, policies.Router) and router.arms.named:
        given = router.arms
    if given is None:
        return Arms.numbered(max(n_reviewers, 1) + 1)
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    is_name = all(
        isinstance(name, str) and name == name.strip() != "" and redactor.clean(name) == name for name in names
    )
    if not (
        is_name and 2 <= len(set(names)) == len(names) <= MAX_ARMS and any(parse_number(name) is None for name in names)
    ):
        raise InputError(
            f"arms is {shown(given)}. Give from 2 to {MAX_ARMS:,} different names, with the control first."
        )
    if n_reviewers != len(names) - 1 and (n_reviewers or shadow):
        raise InputError(
            f"arms has {len(names) - 1} treatments after the control, and there are {n_reviewers} reviewers. Give one "
            "for each treatment, in the same order, or give none and leave out shadow=True."
        )
    return Arms(names)


def check_sync_functions(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None and (not callable(value) or inspect.iscoroutinefunction(value)):
            raise InputError(f"{name} is {shown(value)}, but must be a plain function. Only a reviewer may be async.")


def check_seconds(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}, but must be a number of seconds above 0.")


def one_of(name: str, value: str, known: Sequence[str]) -> str:
    if value not in known:
        raise InputError(f"{name} cannot be {shown(value)}. {choices(str(value), known)}")
    return value

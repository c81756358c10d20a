"""Policies that decide when to review: written as rules, planned for, learned from a log, selected and confirmed."""

from policies.confirming.confirmation import Confirmation, confirm
from policies.planning.plan import Plan, read_plan
from policies.planning.sizing import BaseRates, Sizing, size_trial
from policies.router import Router, load
from policies.rules.rule import rule
from policies.selection import Selection, select
from policies.training import train

__all__ = [
    "BaseRates",
    "Confirmation",
    "Plan",
    "Router",
    "Selection",
    "Sizing",
    "confirm",
    "load",
    "read_plan",
    "rule",
    "select",
    "size_trial",
    "train",
]

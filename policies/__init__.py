"""Policies that decide when to review: written as rules, learned from a log, and confirmed."""

from policies.confirmation import Confirmation, confirm
from policies.router import Router, load
from policies.rules.rule import rule
from policies.training import train

__all__ = ["Confirmation", "Router", "confirm", "load", "rule", "train"]

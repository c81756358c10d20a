"""The log of a micro-randomized trial, and the statistics on it."""

from ope.analysis.effects import Effects, effects
from ope.analysis.evaluation import Evaluation, evaluate
from ope.analysis.health import Health, check
from ope.errors import InputError, LogError, LogWarning, PolicyError
from ope.inference import Estimate
from ope.log.model import Log
from ope.log.reading import read_log
from ope.log.storage import write_log
from ope.policy import Policy

__all__ = [
    "Effects",
    "Estimate",
    "Evaluation",
    "Health",
    "InputError",
    "Log",
    "LogError",
    "LogWarning",
    "Policy",
    "PolicyError",
    "check",
    "effects",
    "evaluate",
    "read_log",
    "write_log",
]

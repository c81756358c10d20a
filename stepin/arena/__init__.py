"""Rank models by the scores of their real sessions. docs/arena.md describes the method."""

from stepin.arena.ranking import Arena, rank
from stepin.arena.store import Assigner, Assignment

__all__ = ["Arena", "Assigner", "Assignment", "rank"]

"""Ranking models by what real sessions show. docs/arena.md has the method."""

from stepin.arena.ranking import Arena, rank
from stepin.arena.store import Assigner, Assignment

__all__ = ["Arena", "Assigner", "Assignment", "rank"]

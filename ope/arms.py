"""The arms of a log, a policy or a trial. They are either numbered from 0 or named, and the first is the control."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import PolicyError, choices, shown

MAX_ARMS = 1000

Arm = int | str


class Arms(tuple[Arm, ...]):
    """A tuple of arms, in the order of the columns of an array of probabilities."""

    @classmethod
    def numbered(cls, count: int) -> "Arms":
        """Return the arms 0, 1, ..., count - 1."""
        return cls(range(count))

    @cached_property
    def named(self) -> bool:
        """Whether any arm has a name."""
        return any(isinstance(arm, str) for arm in self)

    @cached_property
    def _position_by_name(self) -> dict[Arm, int]:
        return {arm: position for position, arm in enumerate(self)}

    def find(self, arm: Arm) -> int | None:
        """Return the position of an arm that is given by its name or by its position, or None if there is none."""
        if isinstance(arm, Integral):
            return int(arm) if 0 <= int(arm) < len(self) else None
        return self._position_by_name.get(arm)

    def position(self, arm: Arm) -> int:
        """Return what `find` does, but raise `PolicyError` for an unknown arm."""
        if (position := self.find(arm)) is not None:
            return position
        if self.named:
            raise PolicyError(f"there is no arm {shown(arm)}. {choices(str(arm), map(str, self))}")
        raise PolicyError(f"there is no arm {shown(arm)}. Here the arms are numbered from 0 to {len(self) - 1}.")

    def label(self, position: int) -> str:
        """Return an arm for use in a message, such as "arm 2" or "arm 'large'"."""
        return f"arm {shown(self[position]) if self.named else position}"

    def counted(self, counts: Sequence[int] | Ints, verb: str) -> str:
        """Return a phrase such as "3 drew arm 0, 5 drew arm 1". Of many arms, it lists those with the most."""
        listed = sorted(np.argsort(np.negative(counts), kind="stable")[:8].tolist())
        rest = ", and so on" if len(listed) < len(self) else ""
        return ", ".join(f"{counts[arm]:,} {verb} {self.label(arm)}" for arm in listed) + rest

    @property
    def control_column(self) -> dict[str, Arm]:
        """The column in which a result names its control. A numbered control is always 0, and needs none."""
        return {"control": self[0]} if self.named else {}

    @property
    def control_notes(self) -> list[str]:
        """The same, as a sentence."""
        return [f'The control is {shown(self[0])}, which "never" always chooses.'] if self.named else []


def one_hot(arm: Ints, n_arms: int) -> Floats:
    """Return probability 1 for the given arm on each row, shape [rows, arms]."""
    probabilities = np.zeros((len(arm), n_arms))
    probabilities[np.arange(len(arm)), arm] = 1.0
    return probabilities

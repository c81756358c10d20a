"""Fitted models of each treatment's gain. Networks run in numpy, so only training needs torch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ope.arrays import Floats, Ints, offsets_of, position_of_rows

if TYPE_CHECKING:
    import lightgbm


@dataclass(frozen=True)
class Boosters:
    texts: tuple[str, ...] = field(repr=False)  # one LightGBM model per treatment, in its own text format
    unit: float

    remembers = False

    @cached_property
    def _boosters(self) -> list["lightgbm.Booster"]:
        import lightgbm

        return [lightgbm.Booster(model_str=text) for text in self.texts]

    def gains(self, inputs: Floats, episode: Ints) -> Floats:
        return self.unit * np.column_stack([booster.predict(inputs, num_threads=1) for booster in self._boosters])


@dataclass(frozen=True)
class Network:
    """A straight path from the inputs, beside a hidden one: two tanh layers, of which the first may be a GRU."""

    weights: dict[str, list[float] | list[list[float]]] = field(repr=False)  # under torch's names
    unit: float

    @property
    def remembers(self) -> bool:
        return "first.weight_hh_l0" in self.weights

    @cached_property
    def _arrays(self) -> dict[str, Floats]:
        return {name: np.array(values, dtype=float) for name, values in self.weights.items()}

    def gains(self, inputs: Floats, episode: Ints) -> Floats:
        hidden = self._recurrent(inputs, episode) if self.remembers else np.tanh(self._layer("first", inputs))
        return self.unit * (self._layer("last", np.tanh(self._layer("second", hidden))) + self._layer("line", inputs))

    def _layer(self, name: str, inputs: Floats, part: str = "") -> Floats:
        return inputs @ self._arrays[f"{name}.weight{part}"].T + self._arrays[f"{name}.bias{part}"]

    def _recurrent(self, inputs: Floats, episode: Ints) -> Floats:
        """torch.nn.GRU's equations. All episodes take their k-th step together."""
        position = np.empty(len(episode), dtype=np.int64)
        position[np.argsort(episode, kind="stable")] = position_of_rows(offsets_of(np.bincount(episode)))
        from_inputs = self._layer("first", inputs, "_ih_l0")
        size = from_inputs.shape[1] // 3
        state, hidden = np.zeros((episode.max() + 1, size)), np.empty((len(episode), size))
        for rows in np.split(np.argsort(position, kind="stable"), np.bincount(position).cumsum()[:-1]):
            earlier, own = state[episode[rows]], from_inputs[rows]
            from_state = self._layer("first", earlier, "_hh_l0")
            gates = 0.5 + 0.5 * np.tanh((own + from_state)[:, : 2 * size] / 2)
            new = np.tanh(own[:, 2 * size :] + gates[:, :size] * from_state[:, 2 * size :])
            state[episode[rows]] = hidden[rows] = new + gates[:, size:] * (earlier - new)
        return hidden


Regressor = Boosters | Network

"""Fitted models of each treatment's gain over control. Networks run in numpy, so only training needs torch.

Saved routers store the attributes of these classes by name, so none may be renamed.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ope.arrays import Floats, Ints, offsets_of, position_of_rows
from ope.models.boosting import BoostedTrees


@dataclass(frozen=True)
class Boosters:
    """One gradient-boosted model for each treatment."""

    texts: tuple[str, ...] = field(repr=False)  # in LightGBM's text format
    unit: float  # converts a prediction to units of the outcome

    remembers = False

    @cached_property
    def _models(self) -> list[BoostedTrees]:
        return [BoostedTrees.from_text(text) for text in self.texts]

    def gains(self, inputs: Floats, episode: Ints) -> Floats:
        """Return the predicted gains, shape [rows, treatments]."""
        return self.unit * np.column_stack([model.predict(inputs) for model in self._models])


@dataclass(frozen=True)
class Network:
    """Two tanh layers, of which the first may be a GRU, plus a linear skip connection from the inputs."""

    weights: dict[str, list[float] | list[list[float]]] = field(repr=False)  # keyed as in torch's state_dict
    unit: float  # converts a prediction to units of the outcome

    @property
    def remembers(self) -> bool:
        return "first.weight_hh_l0" in self.weights

    @cached_property
    def _arrays(self) -> dict[str, Floats]:
        return {name: np.array(values, dtype=float) for name, values in self.weights.items()}

    def gains(self, inputs: Floats, episode: Ints) -> Floats:
        """Return the predicted gains, shape [rows, treatments]. `episode` numbers each row's episode."""
        hidden = self._recurrent(inputs, episode) if self.remembers else np.tanh(self._layer("first", inputs))
        return self.unit * (self._layer("last", np.tanh(self._layer("second", hidden))) + self._layer("line", inputs))

    def _layer(self, name: str, inputs: Floats, part: str = "") -> Floats:
        return inputs @ self._arrays[f"{name}.weight{part}"].T + self._arrays[f"{name}.bias{part}"]

    def _recurrent(self, inputs: Floats, episode: Ints) -> Floats:
        """Return torch.nn.GRU's hidden states, shape [rows, width]. All episodes take their k-th step together."""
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

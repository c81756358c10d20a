"""The "torch" and "recurrent" learners, which train a small network."""

import copy
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ope.arrays import Floats, Ints, offsets_of, position_of_rows
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.models import Network

_SEEDING = threading.Lock()  # torch draws initial weights from one global generator


class _Net(nn.Module):
    """The layers that `Network` runs in numpy. Saved routers store their weights under these attribute names."""

    def __init__(self, inputs: int, outputs: int, recurrent: bool) -> None:
        super().__init__()
        width = LEARNING.width
        self.first = nn.GRU(inputs, width) if recurrent else nn.Linear(inputs, width)
        self.second, self.last = nn.Linear(width, width), nn.Linear(width, outputs)
        self.line = nn.Linear(inputs, outputs)
        nn.init.zeros_(self.line.weight)

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        """Return gains, shape [rows, treatments]. Rows are in PackedSequence order, with `steps` as its batch sizes."""
        if isinstance(self.first, nn.GRU):
            hidden = self.first(nn.utils.rnn.PackedSequence(inputs, steps))[0].data
        else:
            hidden = self.first(inputs).tanh()
        return self.last(self.second(hidden).tanh()) + self.line(inputs)


def train_network(data: TrainingSet, recurrent: bool, seed: int) -> Network:
    """Train on the smoothed scores, and then on the raw scores for as long as that clearly lowers validation loss.

    The smoothed scores depend only on the current row, so it is the raw ones that teach a recurrent network to use
    the episode's history.
    """
    used = data.weight > 0
    unit = float(data.smoothed[used].std() + 0.1 * data.scores[used].std()) or 1.0
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        net = _Net(data.inputs.shape[1], data.scores.shape[1], recurrent)
    inputs, weight = _tensor(data.inputs), _tensor(data.weight[:, None] * data.allowed[:, 1:])
    lengths, rng = np.bincount(data.episode), np.random.default_rng(seed)
    starts = offsets_of(lengths)

    def losses(episodes: Ints, target: Tensor) -> Tensor:
        """Return the weighted squared error on each row of these episodes, shape [rows]."""
        episodes = episodes[np.argsort(-lengths[episodes], kind="stable")]
        position = position_of_rows(offsets_of(lengths[episodes]))
        rows = (np.repeat(starts[episodes], lengths[episodes]) + position)[np.argsort(position, kind="stable")]
        predicted = net(inputs[rows], torch.from_numpy(np.bincount(position)))
        return (weight[rows] * (predicted - target[rows]) ** 2).sum(dim=1)

    def run_stages(episodes: Ints, target: Tensor, schedule: tuple[float, float, int]) -> Iterator[None]:
        """Train on these episodes, yielding after each stage so that the caller can validate or stop."""
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=LEARNING.weight_decay)
        size = max(1, round(LEARNING.batch_rows / lengths[episodes].mean()))
        for rate in np.linspace(*schedule):
            optimizer.param_groups[0]["lr"] = float(rate)
            for _ in range(LEARNING.steps_per_stage):
                optimizer.zero_grad()
                torch.autograd.backward(losses(rng.choice(episodes, size), target).mean())
                optimizer.step()
            yield

    list(run_stages(np.unique(data.episode[used]), _tensor(data.smoothed / unit), LEARNING.smoothed_schedule))
    scores, best = _tensor(data.scores / unit), copy.deepcopy(net.state_dict())
    validation, training = (np.unique(data.episode[used & side]) for side in (data.fold == 0, data.fold != 0))
    validation = validation[lengths[validation].cumsum() - lengths[validation] < LEARNING.max_validation_rows]
    if len(validation) and len(training):
        with torch.no_grad():
            initial_losses = losses(validation, scores)
        best_drop, idle_stages = 0.0, 0
        for _ in run_stages(training, scores, LEARNING.raw_schedule):
            with torch.no_grad():
                drop = initial_losses - losses(validation, scores)
            if drop.sum() > max(best_drop, LEARNING.validation_z * float(drop.norm())):
                best, best_drop, idle_stages = copy.deepcopy(net.state_dict()), float(drop.sum()), 0
            elif (idle_stages := idle_stages + 1) == LEARNING.patience:
                break
    return Network({name: values.double().numpy().round(7).tolist() for name, values in best.items()}, unit)


def _tensor(values: Floats) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)

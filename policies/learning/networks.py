"""Training a small network, with or without a memory, in torch."""

import copy
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ope.arrays import Floats, Ints, offsets_of, position_of_rows
from policies.learning.lesson import Lesson
from policies.routers.regressors import Network

_WIDTH, _BATCH_ROWS = 24, 512
_STEPS_PER_CHECK, _SMOOTH_CHECKS, _MOST_CHECKS, _PATIENCE = 40, 8, 30, 4
_CLEAR_Z = 2.0
_MOST_VALIDATION_ROWS = 50_000
_SEEDING = threading.Lock()  # torch draws first weights from one global generator


class _Net(nn.Module):
    """`Network` runs the same layers in numpy."""

    def __init__(self, inputs: int, outputs: int, recurrent: bool) -> None:
        super().__init__()
        self.first = nn.GRU(inputs, _WIDTH) if recurrent else nn.Linear(inputs, _WIDTH)
        self.second, self.last = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, outputs)
        self.line = nn.Linear(inputs, outputs)
        nn.init.zeros_(self.line.weight)

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        """Rows come step by step, longest episode first, and `steps` counts those of each step."""
        if isinstance(self.first, nn.GRU):
            hidden = self.first(nn.utils.rnn.PackedSequence(inputs, steps))[0].data
        else:
            hidden = self.first(inputs).tanh()
        return self.last(self.second(hidden).tanh()) + self.line(inputs)


def trained(lesson: Lesson, recurrent: bool, seed: int) -> Network:
    """First on the smoothed scores. Then on the doubly robust ones, for as long as that clearly predicts better.

    The second stage is where a recurrent net learns what only the history shows.
    """
    taught = lesson.weight > 0
    unit = float(lesson.smoothed[taught].std() + 0.1 * lesson.scores[taught].std()) or 1.0
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        net = _Net(lesson.inputs.shape[1], lesson.scores.shape[1], recurrent)
    inputs, weight = _tensor(lesson.inputs), _tensor(lesson.weight[:, None] * lesson.allowed[:, 1:])
    lengths, rng = np.bincount(lesson.episode), np.random.default_rng(seed)
    starts = offsets_of(lengths)

    def losses(episodes: Ints, target: Tensor) -> Tensor:
        episodes = episodes[np.argsort(-lengths[episodes], kind="stable")]
        position = position_of_rows(offsets_of(lengths[episodes]))
        rows = (np.repeat(starts[episodes], lengths[episodes]) + position)[np.argsort(position, kind="stable")]
        predicted = net(inputs[rows], torch.from_numpy(np.bincount(position)))
        return (weight[rows] * (predicted - target[rows]) ** 2).sum(dim=1)

    def fitting(episodes: Ints, target: Tensor, rates: Floats) -> Iterator[None]:
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
        size = max(1, round(_BATCH_ROWS / lengths[episodes].mean()))
        for rate in rates:
            optimizer.param_groups[0]["lr"] = float(rate)
            for _ in range(_STEPS_PER_CHECK):
                optimizer.zero_grad()
                torch.autograd.backward(losses(rng.choice(episodes, size), target).mean())
                optimizer.step()
            yield

    list(
        fitting(
            np.unique(lesson.episode[taught]),
            _tensor(lesson.smoothed / unit),
            np.linspace(0.015, 0.001, _SMOOTH_CHECKS),
        )
    )
    scores, best = _tensor(lesson.scores / unit), copy.deepcopy(net.state_dict())
    held, rest = (np.unique(lesson.episode[taught & side]) for side in (lesson.fold == 0, lesson.fold != 0))
    held = held[lengths[held].cumsum() - lengths[held] < _MOST_VALIDATION_ROWS]
    if len(held) and len(rest):
        with torch.no_grad():
            start, most, idle = losses(held, scores), 0.0, 0
        for _ in fitting(rest, scores, np.linspace(0.008, 0.001, _MOST_CHECKS)):
            with torch.no_grad():
                saved = start - losses(held, scores)
            if saved.sum() > max(most, _CLEAR_Z * float(saved.norm())):
                best, most, idle = copy.deepcopy(net.state_dict()), float(saved.sum()), 0
            elif (idle := idle + 1) == _PATIENCE:
                break
    return Network({name: values.double().numpy().round(7).tolist() for name, values in best.items()}, unit)


def _tensor(values: Floats) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)

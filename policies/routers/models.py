"""The models inside a router, which turn features into the probabilities of the arms.

Networks run in numpy, so only training needs torch. Saved routers store the attributes of `Boosters` and `Network` by
name, so none may be renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arms import Arms, one_hot
from ope.arrays import Bools, Floats, Ints, at_arm, offsets_of, position_of_rows
from ope.errors import PolicyError
from ope.models.boosting import BoostedTrees
from policies.routers.encoding import RouterEncoder
from policies.rules.conditions import ALWAYS, NEVER, Condition, Constant, features_of, joined, negation
from policies.rules.rule import Rule


def best_arms(gains: Floats, allowed: Bools, ranks_treatments: bool = True) -> Ints:
    """Return the allowed arm with the greatest gain over control, shape [rows].

    `gains` has shape [rows, treatments], and `allowed` has shape [rows, arms]. Where control is not allowed, that is
    the best allowed treatment. Without `ranks_treatments`, or if no gain is known, it is the first allowed one.
    """
    is_free = allowed.all()
    gains = gains if is_free else np.where(allowed[:, 1:], gains, -np.inf)
    best = gains.argmax(axis=1) if gains.shape[1] > 1 else np.zeros(len(gains), dtype=np.int64)
    arms = (best + 1) * ((greatest := at_arm(gains, best)) > 0)
    if is_free:
        return arms
    return np.where(
        allowed[:, 0], arms, np.where(ranks_treatments & np.isfinite(greatest), best + 1, allowed.argmax(axis=1))
    )


def mix_arms(arms: Ints, others: Ints, share: float, n_arms: int) -> Floats:
    """Return the probabilities of taking `others` with probability `share` and otherwise `arms`, shape [rows, arms]."""
    chosen = one_hot(arms, n_arms)
    return chosen + share * (one_hot(others, n_arms) - chosen) if share else chosen


@dataclass(frozen=True)
class ActionMask:
    """Keeps a router from taking an arm where its propensity was 0, since the log says nothing about it there."""

    forbidden: tuple[Condition, ...]  # one condition for each arm, control first

    def allowed(self, frame: pd.DataFrame) -> Bools:
        """Return whether each arm may be taken, shape [rows, arms]."""
        allowed = np.ones((len(frame), len(self.forbidden)), dtype=bool)
        for arm in self._restricted:
            allowed[:, arm] = ~self.forbidden[arm].holds(frame)
        return allowed

    @cached_property
    def _restricted(self) -> list[int]:
        return [arm for arm, condition in enumerate(self.forbidden) if condition != NEVER]

    def restrict(self, wanted: list[Condition], ranking: Sequence[int] = ()) -> Rule:
        """Return the rule that takes each treatment where it is both `wanted` and allowed.

        Where control is forbidden, a review is mandatory, and the rule takes the first allowed treatment. If the
        treatments have a `ranking`, best first, it takes a wanted one there too, or else the best that is allowed.
        """
        if len(ranking) > 1 and self.forbidden[0] != NEVER:
            allowed = {arm: negation(self.forbidden[arm]) for arm in ranking}
            fallbacks = list(ranking)[: next((k + 1 for k, arm in enumerate(ranking) if allowed[arm] == ALWAYS), None)]
            return Rule.of(
                [
                    *((joined("and", allowed[arm], condition), arm) for arm, condition in enumerate(wanted, start=1)),
                    *((joined("and", self.forbidden[0], allowed[arm]), arm) for arm in fallbacks),
                ]
            )
        mandatory, cases = self.forbidden[0], []
        for arm, (condition, forbidden) in enumerate(zip(wanted, self.forbidden[1:], strict=True), start=1):
            forced = mandatory if arm == len(wanted) else joined("and", mandatory, negation(forbidden))
            cases.append((joined("or", forced, joined("and", negation(forbidden), condition)), arm))
        return Rule.of(cases)

    def fixed(self, arm: int) -> Rule:
        """Return the rule that takes this arm wherever it is allowed."""
        return self.restrict([Constant(each == arm) for each in range(1, len(self.forbidden))])

    @property
    def baseline(self) -> Rule:
        """The rule that makes only the mandatory reviews."""
        return self.fixed(0)


@dataclass(frozen=True)
class TreeModel:
    """Follows `rule`. To meet a budget exactly, each decision follows `generous` instead with probability `share`."""

    rule: Rule
    generous: Rule  # the same as `rule` if `share` is 0
    share: float
    arms: Arms  # the rules choose among these by position

    remembers = False

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted({*self.rule.features, *self.generous.features}))

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        arms = self.rule.choose(features)
        return mix_arms(arms, self.generous.choose(features) if self.share else arms, self.share, len(self.arms))

    def with_names(self, rule: Rule) -> Rule:
        """Return one of its rules as a person would write it, with the arms' names if they have any."""
        return Rule.of(rule.cases, self.arms)


@dataclass(frozen=True)
class Boosters:
    """A gradient-boosted model for each treatment or, with `loadings`, for each principal component of their gains."""

    texts: tuple[str, ...] = field(repr=False)  # in LightGBM's text format
    unit: float  # converts a prediction to units of the outcome
    loadings: tuple[tuple[float, ...], ...] = field(default=(), repr=False)  # [models + 1, treatments]; last, the means

    remembers = False

    @cached_property
    def _loadings(self) -> Floats:
        return np.array(self.loadings)

    @cached_property
    def _models(self) -> list[BoostedTrees]:
        return [BoostedTrees.from_text(text) for text in self.texts]

    def gains(self, inputs: Floats, episode: Ints) -> Floats:
        """Return the predicted gains, shape [rows, treatments]."""
        predictions = np.column_stack([model.predict(inputs) for model in self._models])
        return self.unit * (predictions @ self._loadings[:-1] + self._loadings[-1] if self.loadings else predictions)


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


@dataclass(frozen=True)
class RegressionModel:
    """Takes the treatment whose predicted gain is furthest above its cost threshold, or control if none is above.

    To meet a budget exactly, each decision uses `lower_thresholds` instead with probability `share`.
    """

    regressor: Boosters | Network
    encoder: RouterEncoder
    mask: ActionMask
    thresholds: tuple[float, ...]
    lower_thresholds: tuple[float, ...]
    share: float
    arms: Arms
    watched: tuple[str, ...] = ()  # an unfamiliar value in one of these features makes the router keep the baseline
    ranks_treatments: bool = False  # as in `best_arms`; routers of versions 1 and 2 did not

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.encoder.names).union(*map(features_of, self.mask.forbidden))))

    @property
    def remembers(self) -> bool:
        return self.regressor.remembers

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        if not len(features):
            return np.zeros((0, len(self.thresholds) + 1))
        values, allowed = self.encoder.values(features), self.mask.allowed(features)
        inputs = self.encoder.inputs(features, values)
        gains = self.regressor.gains(inputs, self._episodes(features))
        gains[self.encoder.unfamiliar(values, inputs, self.watched)] = -np.inf
        arms = best_arms(gains - self.thresholds, allowed, self.ranks_treatments)
        generous = best_arms(gains - self.lower_thresholds, allowed, self.ranks_treatments) if self.share else arms
        return mix_arms(arms, generous, self.share, allowed.shape[1])

    def _episodes(self, features: pd.DataFrame) -> Ints:
        """Return each row's episode number, shape [rows]. A model with no memory treats every row as an episode."""
        if not self.remembers:
            return np.arange(len(features))
        if "episode" not in features:
            raise PolicyError(
                "a recurrent router reads each episode's history. Give it an `episode` column, and every eligible "
                "decision so far, in order."
            )
        return pd.factorize(features["episode"], use_na_sentinel=False)[0]


Model = TreeModel | RegressionModel

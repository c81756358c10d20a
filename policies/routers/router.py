"""`Router`, the policy that `train` returns, and `load`, which reads a saved one."""

from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.arms import Arms
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import shown, warn
from ope.log.outcomes import Outcome
from ope.policy import Never, Policy
from policies.routers import storage
from policies.routers.models import Model, RegressionModel, TreeModel
from policies.rules.rule import Rule


@dataclass(frozen=True, repr=False)
class Router(storage.Record):
    """A policy that `train` has learned from a log.

    `str(router)` gives a tree's rule, which acts exactly as the tree does. If a budget makes the router mix two trees,
    it gives both. For any other learner it gives a checksum. Routers that may act differently never print alike.

    Attributes:
        learner: "tree", "lightgbm", "torch" or "recurrent".
        cost: The cost of a review that it was trained for: one number, or one for each treatment or each arm.
        budget: The limit on its mean reviews per episode, or the limits by name, or None.
        utility: The signed weight of each outcome and cost column, if it was trained on a utility, and otherwise None.
        outcome: The column of the outcome that it was trained to improve.
        lower_is_better: True if it was trained to minimise that outcome. `confirm` then uses the same direction.
        trained_on: The fingerprint of the training log.
        training_episodes: The number of episodes that it learned from.
        importance: For each feature, the share of decisions that change when it is shuffled, greatest first.
        held_out: Its estimated gain on episodes that it was not trained on, or None if `holdout` was 0.
    """

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that it reads."""
        return self._model.features

    @property
    def arms(self) -> Arms:
        """The arms' names or numbers, as a tuple with the control first. It is the order of `probabilities`."""
        return self._model.arms

    @property
    def remembers(self) -> bool:
        """Whether it also reads the episode's earlier eligible decisions, as a recurrent router does."""
        return self._model.remembers

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Give the probability of each arm at each decision.

        Args:
            features: One row per decision, with a column for each of the router's `features`. A router that
                `remembers` also needs an `episode` column, and every eligible decision so far, in order.

        Returns:
            An array of shape [rows, arms], with a column for each of its `arms`.
        """
        return self._model.probabilities(features)

    def to_frame(self) -> pd.DataFrame:
        """Summarize the router as a table.

        Returns:
            One row, with its rule, its settings, which direction is `better`, and the attributes of `held_out`.
        """
        row = {name: getattr(self, name) for name in ("learner", "cost", "budget", "training_episodes", "importance")}
        row["better"] = Outcome(self.outcome, self.lower_is_better).better
        row |= {"utility": self.utility, **self.arms.control_column}
        return pd.DataFrame([{"rule": str(self)} | row | (asdict(self.held_out) if self.held_out else {})])

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the router to a JSON file that `load` reads.

        Args:
            path: The file to write.
            overwrite: Whether to replace an existing file. Otherwise that raises `InputError`.

        Raises:
            PolicyError: If its text encoder holds code of the user's own, which could be stored only by pickle.
        """
        storage.write(self, Path(path), overwrite)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return describe(self._model, self.learner)

    def __repr__(self) -> str:
        return f"<Router {self}>"


def load(path: str | PathLike[str]) -> Router:
    """Read a router that `Router.save` or `stepin train` wrote. The file is data, and loading runs no code from it.

    Args:
        path: The router's JSON file.

    Returns:
        The router.

    Raises:
        PolicyError: If the file is damaged, its model was edited, or a later version of stepin wrote it.

    Examples:
        >>> import policies, sim
        >>> router = policies.train(sim.simulate("tabular", 300), holdout=0)
        >>> router.save("router.json", overwrite=True)
        >>> policies.load("router.json") == router
        True
    """
    return Router(**vars(storage.read(Path(path))))


def describe(model: Model, learner: str) -> str:
    """Return the text that a router prints as. Plan hashes include it, so its wording must never change."""
    if isinstance(model, RegressionModel):
        return f"{learner} router {storage.checksum(storage.model_to_json(model), model.encoder.fields)[:16]}"
    rule, generous = model.with_names(model.rule), model.with_names(model.generous)
    return f"{rule}; with chance {model.share:g}, instead: {generous}" if model.share else str(rule)


def as_rule(policy: Policy) -> Rule | None:
    """Return the rule that acts exactly as the policy does, or None if there is none. It may name its arms."""
    if isinstance(policy, Never):
        return Rule(())
    if isinstance(policy, Router):
        model = policy._model
        return model.with_names(model.rule) if isinstance(model, TreeModel) and not model.share else None
    return policy if isinstance(policy, Rule) else None


def warn_of_opposite_direction(policy: Policy, outcome: Outcome) -> None:
    """Warn if the policy is a router that was trained to move this outcome in the other direction."""
    if isinstance(policy, Router) and Outcome(policy.outcome, not policy.lower_is_better) == outcome:
        warn(
            Code.DIRECTION_CONFLICT,
            f"{outcome.better.title()} {outcome.name} is taken to be better here, but the router {shown(policy)} was "
            "trained for the opposite. Use the same --lower-is-better in both places.",
        )

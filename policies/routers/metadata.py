"""What a router records about its training. Saved routers store these attributes by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeldOut:
    """A router's estimated gain on episodes that it was not trained on. An estimate is None if the log cannot give it.

    Attributes:
        baseline: The policy that gains are measured against. It makes only the mandatory reviews.
        method: "cross-fitted", or "held out" if `train` was given a `holdout`.
        episodes: The number of episodes behind the estimates.
        trusted: Whether the interval rests on the randomization, with enough data behind it.
        diagnostics: The codes of anything that limits the estimates, including those of outcomes with a limit.
        note: The same diagnostics, in words.
        gain: The change in the outcome, in its own sign. `se` is its standard error, and `low` and `high` are its
            95% interval.
        reviews: The router's mean reviews per episode.
        net_gain: The gain after paying for the extra reviews. `net_low` and `net_high` are its 95% interval.
    """

    baseline: str
    method: str
    episodes: int
    trusted: bool
    diagnostics: list[str]
    note: str
    gain: float | None
    se: float | None
    low: float | None
    high: float | None
    reviews: float | None
    net_gain: float | None
    net_low: float | None
    net_high: float | None


@dataclass(frozen=True)
class Metadata:
    """The public attributes of a `Router`, which documents them."""

    learner: str
    cost: float | tuple[float, ...]
    budget: float | None
    outcome: str
    lower_is_better: bool
    trained_on: str
    training_episodes: int
    importance: dict[str, float]
    held_out: HeldOut | None

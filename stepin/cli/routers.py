"""Commands that learn routers from a LOG."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from stepin.cli import options as o
from stepin.cli.output import print_json, print_result, print_sentences, print_table, printable, tell


@dataclass(frozen=True, kw_only=True)
class Training(o.Analysis):
    """The options of every command that trains routers."""

    learner: Annotated[str, Option(metavar="NAME", help="tree, lightgbm, torch (an MLP) or recurrent.")] = "tree"
    cost: Annotated[
        str, Option(metavar="C", help="The cost of one review, in units of the outcome. For several arms: 0.01/0.03.")
    ] = "0"
    depth: Annotated[int, Option(metavar="D", help="The tree's maximum depth: 1, 2 or 3.")] = 2
    seed: o.Seed = 0

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments that `policies.train` and `policies.frontier` share."""
        from stepin.specs import costs_from

        return vars(self) | {"cost": costs_from(self.cost)}


def train(
    log: o.LogPath,
    *,
    out: Annotated[Path, Option(metavar="ROUTER", help="Where to save the router, as JSON.")],
    training: Training,
    budget: Annotated[float | None, Option(metavar="B", help="The most reviews per episode, on average.")] = None,
    at_least: Annotated[o.Names, Option(metavar="NAME=X", help="A floor on an outcome's mean. Repeatable.")] = None,
    at_most: Annotated[o.Names, Option(metavar="NAME=X", help="A cap on an outcome's mean. Repeatable.")] = None,
    most_harm: Annotated[
        float | None, Option(metavar="SHARE", help="A cap on the upper bound of the share of episodes harmed.")
    ] = None,
    holdout: Annotated[
        float | None, Option(metavar="SHARE", help="Hold out this share to estimate the gain. Default: cross-fit it.")
    ] = None,
    reading: o.Reading,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Learn a router that reviews where it pays."""
    import policies
    from ope.files.writing import check_free
    from ope.log.outcomes import Outcome
    from stepin.specs import limits_from

    check_free(out, overwrite)
    router = policies.train(
        trial := reading.read(log),
        budget=budget,
        at_least=limits_from(at_least or []),
        at_most=limits_from(at_most or []),
        most_harm=most_harm,
        holdout=holdout,
        **training.keywords(),
    )
    router.save(out, overwrite=overwrite)
    if as_json:
        return print_json(router.to_frame())
    print(f"Review when:\n    {printable(router)}" if training.learner == "tree" else printable(router))
    sentences = [f"The router was trained on {router.training_episodes:,} episodes, and saved to {out}."]
    if used := [f"{name} ({share:.0%})" for name, share in router.importance.items() if share >= 0.005]:
        sentences.append(f"It uses {', '.join(used)}. Shuffling a feature changes that share of its decisions.")
    if (held := router.held_out) is not None:
        print()
        print_table(router.to_frame()[["gain", "se", "low", "high", "reviews", "net_gain", "net_low", "net_high"]])
        sentences.append(
            f"The gain over {held.baseline!r} is {held.method}, on {held.episodes:,} episodes. Intervals are 95%."
        )
        if not held.trusted:
            sentences.append(f"The estimate is not trusted: {held.note}.")
    if trial.regimes is not None:
        sentences.append("One of the log's own regimes may do better. `stepin report` compares them with a router.")
    return print_sentences([*sentences, Outcome(router.outcome, router.lower_is_better).direction_note])


def frontier(
    log: o.LogPath,
    *,
    training: Training,
    plot: Annotated[Path | None, Option(metavar="PATH", help="Save a plot in this .png, .svg or .pdf file.")] = None,
    reading: o.Reading,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Show what a router can gain at each review budget."""
    import policies
    from ope.display.plots import check_picture, save_picture

    if plot:
        check_picture(plot, overwrite)
    result = policies.frontier(reading.read(log), **training.keywords())
    print_result(result, as_json)
    if plot:
        save_picture(result.plot(), plot, overwrite)
        tell(f"Wrote {plot}")

"""Commands that learn routers from a LOG."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stepin.cli import options as o
from stepin.cli.logs import read
from stepin.cli.output import print_json, print_result, print_sentences, print_table, printable, tell

Learner = Annotated[str, Option(metavar="NAME", help="tree, lightgbm, torch (an MLP) or recurrent.")]
Depth = Annotated[int, Option(metavar="D", help="The tree's greatest depth: 1, 2 or 3.")]
Costs = Annotated[
    str, Option(metavar="C", help="What one review costs, in units of the outcome; for each arm, as in 0.01/0.03.")
]


def train(
    log: o.LogPath,
    out: Annotated[Path, Option(metavar="ROUTER", help="Where to save the router, as JSON.")],
    learner: Learner = "tree",
    cost: Costs = "0",
    budget: Annotated[float | None, Option(metavar="B", help="The most reviews per episode, on average.")] = None,
    at_least: Annotated[o.Names, Option(metavar="NAME=X", help="A floor on an outcome's mean. Repeatable.")] = None,
    at_most: Annotated[o.Names, Option(metavar="NAME=X", help="A cap on one, such as a minefield rate.")] = None,
    most_harm: Annotated[float | None, Option(metavar="SHARE", help="A cap on the bound of harm.")] = None,
    depth: Depth = 2,
    holdout: Annotated[
        float | None, Option(metavar="SHARE", help="Keep this share of the log for the gain. Default: cross-fit it.")
    ] = None,
    seed: o.Seed = 0,
    outcome: o.Outcome = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Learn a router that reviews where it pays."""
    import policies
    from ope.files.writing import check_free
    from stepin.specs import costs_from, limits_from

    check_free(out, overwrite)
    router = policies.train(
        read(log, map, features, phase, changed_by_approval),
        learner,
        cost=costs_from(cost),
        budget=budget,
        at_least=limits_from(at_least or []),
        at_most=limits_from(at_most or []),
        most_harm=most_harm,
        depth=depth,
        holdout=holdout,
        seed=seed,
        outcome=outcome,
        cluster=cluster,
        shadow=shadow,
    )
    router.save(out, overwrite=overwrite)
    if as_json:
        return print_json(router.to_frame())
    print(f"Review when:\n    {printable(router)}" if learner == "tree" else printable(router))
    sentences = [f"Trained on {router.training_episodes:,} episodes, and saved to {out}."]
    if looks := [f"{name} ({share:.0%})" for name, share in router.importance.items() if share >= 0.005]:
        sentences.append(f"It looks at {', '.join(looks)}: shuffling each changes that share of its decisions.")
    if (held := router.held_out) is not None:
        print()
        print_table(router.to_frame()[["gain", "se", "low", "high", "reviews", "net_gain", "net_low", "net_high"]])
        sentences.append(
            f"The gain is over {held.baseline!r}, {held.method} on {held.episodes:,} episodes, with 95% intervals."
        )
    return print_sentences(sentences)


def frontier(
    log: o.LogPath,
    learner: Learner = "tree",
    cost: Costs = "0",
    plot: Annotated[Path | None, Option(metavar="PATH", help="Draw it in this .png, .svg or .pdf file.")] = None,
    depth: Depth = 2,
    seed: o.Seed = 0,
    outcome: o.Outcome = None,
    cluster: o.Cluster = None,
    shadow: o.Shadow = "auto",
    map: o.Map = None,
    features: o.Features = None,
    phase: o.Phase = None,
    changed_by_approval: o.Changed = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Show what a router can gain at each budget."""
    import policies
    from ope.display.plots import check_picture, save_picture
    from stepin.specs import costs_from

    if plot:
        check_picture(plot, overwrite)
    result = policies.frontier(
        read(log, map, features, phase, changed_by_approval),
        learner,
        cost=costs_from(cost),
        depth=depth,
        seed=seed,
        outcome=outcome,
        cluster=cluster,
        shadow=shadow,
    )
    print_result(result, as_json)
    if plot:
        save_picture(result.plot(), plot, overwrite)
        tell(f"Wrote {plot}")

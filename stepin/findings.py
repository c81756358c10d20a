"""Everything that one log can say: effects, policy gains, a learned router, and the best of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

import ope
import policies
from ope.diagnostics import Code, unreliable
from ope.errors import gathered_warnings, warn
from ope.policy import Never, Policy
from ope.prices import check_cost
from policies.learning.course import Course
from policies.learning.training import router_from

ROUTER = "learned router"
_MOST_GROUPS = 30
_HOLDOUT = 0.5
_CROSS_CHECKS = ("auto", "dr", "snmm", "sntis")

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Findings:
    log: ope.Log
    cost: float
    prices: tuple[float, ...]  # of each treatment arm, in multiples of `cost`
    health: ope.Health
    by: str | None
    effects: ope.Effects
    table: pd.DataFrame  # a row per policy: the baseline first, the learned router last
    notes: tuple[str, ...]
    by_estimator: pd.DataFrame
    candidates: Mapping[str, Policy]
    router: policies.Router | None
    challenge: tuple[str, ope.Estimate] | None  # the best written policy, and the router's net gain over it
    choice: str
    figures: Mapping[str, tuple[ope.Estimate, ope.Estimate]]  # each policy's gain over the baseline, and its net gain

    @property
    def gain(self) -> ope.Estimate:
        return self.figures[self.choice][0]

    @property
    def net_gain(self) -> ope.Estimate:
        return self.figures[self.choice][1]

    def choosing(self, choice: str) -> "Findings":
        """With a choice that was made elsewhere."""
        table = self.table.assign(chosen=self.table["policy"] == choice)
        return replace(self, choice=choice, table=table, challenge=None)

    @property
    def baseline(self) -> str:
        return next(iter(self.candidates))

    @property
    def arm_names(self) -> list[str]:
        """A simulated trial knows its treatments' names."""
        named = self.log.config.get("treatments", ())
        if len(named) == self.log.n_arms - 1:
            return ["control", *(str(treatment["name"]) for treatment in named)]
        return ["control", *(["review"] if self.log.n_arms == 2 else [f"arm {k}" for k in range(1, self.log.n_arms)])]


def analyse(
    log: ope.Log,
    written: Mapping[str, Policy],
    *,
    baseline: tuple[str, Policy] = ("never", Never()),
    cost: float,
    by: str | None,
    estimator: str,
    cluster: str | None,
    shadow: str,
    outcome: str | None = None,
    seed: int = 0,
    learner: str = "tree",
    prices: Sequence[float] | None = None,
    progress: Progress,
) -> Findings:
    check_cost(cost)
    log = log.settled()
    prices = tuple(prices or [1.0] * (log.n_arms - 1))
    costs = [cost * price for price in prices]
    base_name, base = baseline
    if ROUTER in written or str(written.get(base_name, base)) != str(base):
        raise ope.PolicyError(f"The names {base_name!r} and {ROUTER!r} are taken. Rename your policy with NAME=POLICY.")
    candidates = {base_name: base, **written}

    def evaluate(on: ope.Log, chosen: Mapping[str, Policy], estimator: str = estimator) -> ope.Evaluation:
        outcomes = [log.outcome_name(outcome)]
        return ope.evaluate(
            on, chosen, baseline=base, estimator=estimator, cluster=cluster, shadow=shadow, outcomes=outcomes
        )

    progress(f"Scoring {len(candidates)} policies on the log")
    main = evaluate(log, candidates)
    sources = dict.fromkeys(candidates, main)
    by_estimator = _by_estimator(lambda name: evaluate(log, candidates, name))
    choice = _best(main, candidates, costs)

    by = by or _default_grouping(log)
    progress(f"Estimating effects by {by}" if by else "Estimating the effect of a review")
    effects = ope.effects(log, by, outcome=outcome, cluster=cluster, shadow=shadow)

    progress("Training a router on half the log, and testing it on the other half")
    router = challenge = None
    try:
        # Warnings about half the log would repeat the whole log's; the router's own doubts are in its note.
        with gathered_warnings(pass_on=False):
            course = Course.of(log, outcome, None, cluster, shadow)
            router, held_out = router_from(course, learner, costs, _HOLDOUT, seed)
            assert held_out is not None
            # It meets the best written rule on the same held-out episodes, so that the noise they share cancels.
            sources[ROUTER] = evaluate(held_out, {ROUTER: router, choice: candidates[choice]})
    except ope.LogError as cause:
        router = None
        warn(Code.NO_ROUTER, f"No router was trained. {cause}")
    else:
        candidates[ROUTER] = router
        challenge = choice, sources[ROUTER].net_gain(ROUTER, costs, over=choice)
        for each in sources[ROUTER]._diagnostics(ROUTER):
            if each.code != Code.MODEL_BASED:
                warn(each.code, f"For the {ROUTER}: {each}.")
        if challenge[1].value > 0 and challenge[1].se > 0:
            choice = ROUTER

    rows = []
    for name, source in sources.items():
        row = source.to_frame().set_index("policy").loc[name].to_dict()
        net = source.net_gain(name, costs).columns("net_gain", "net_") | {"priced_reviews": source.spent(name, prices)}
        rows.append({"policy": name, "rule": str(candidates[name]), **row, **net, "chosen": name == choice})
    return Findings(
        log=log,
        cost=cost,
        prices=prices,
        health=ope.check(log),
        by=by,
        effects=effects,
        table=pd.DataFrame(rows),
        notes=main.notes,
        by_estimator=by_estimator,
        candidates=candidates,
        router=router,
        challenge=challenge,
        choice=choice,
        figures={name: (each.net_gain(name, 0.0), each.net_gain(name, costs)) for name, each in sources.items()},
    )


def _best(evaluation: ope.Evaluation, names: Iterable[str], costs: Sequence[float]) -> str:
    """The greatest positive net gain, or else the baseline. A doubted figure yields to any undoubted one."""
    baseline, *others = names
    nets = {name: evaluation.net_gain(name, costs) for name in others}
    sound = {name: not unreliable(evaluation._diagnostics(name)) for name in others}
    ranks = {name: (sound[name], net.value) for name, net in nets.items() if net.value > 0 and net.se > 0}
    return max(ranks, key=ranks.__getitem__, default=baseline)


def _by_estimator(evaluate: Callable[[str], ope.Evaluation]) -> pd.DataFrame:
    """A cross-check. Its doubts stay in its `note` column, where they cannot be taken for the main result's."""
    tables = []
    for name in _CROSS_CHECKS:
        try:
            with gathered_warnings(pass_on=False):
                tables.append(evaluate(name).to_frame()[["policy", "estimator", "gain", "se", "low", "high", "note"]])
        except ope.LogError:
            continue  # this log does not suit that estimator
    return pd.concat(tables, ignore_index=True)


def _default_grouping(log: ope.Log) -> str | None:
    """The tool; or else a risk score; or else the text feature with the most values that makes a readable plot."""
    rows = log.rows.loc[log.randomized, list(log.features)]
    counts = rows.select_dtypes("category").nunique()
    counts = counts[counts.between(2, _MOST_GROUPS)]
    if "tool" not in counts and "risk" in rows and rows["risk"].dtype == float and rows["risk"].nunique() > 1:
        return "risk"
    return "tool" if "tool" in counts else str(counts.idxmax()) if len(counts) else None

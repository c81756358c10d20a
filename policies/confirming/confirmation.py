"""`confirm`: test a frozen policy on fresh episodes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

import ope
from ope.analysis.results import Result, with_diagnostics
from ope.diagnostics import Code
from ope.errors import InputError, LogError, listed, shown
from ope.files.names import as_names
from ope.inference.clusters import Clusters, cluster_diagnostics
from ope.inference.sequential import anytime_level
from ope.log.order import finished_in_order
from ope.log.outcomes import Outcome, directed
from ope.policy import Policy
from ope.prices import Cost, check_cost
from policies.confirming.accounting import Accounting
from policies.confirming.contrast import Contrast, ab_contrast, paired_contrast, randomized_contrast
from policies.confirming.rollouts import check_batch, clusters_of, outcome_column
from policies.routers.freshness import EpisodeHashes
from policies.routers.router import Router, warn_of_opposite_direction
from policies.rules.rule import rule

Rollout = Callable[[Policy], pd.DataFrame | Iterable[pd.DataFrame]]

PLANNED = 2280
_ANYTIME_NOTE = (
    "The intervals hold at all looks together, so you may stop whenever you like. An estimate that stopped the trial "
    "is biased towards its verdict, but its interval allows for that."
)
_FEW_CLUSTERS_NOTE = "For a verdict, run more tasks. To test on these same tasks only, use --cluster episode."


@dataclass(frozen=True, eq=False, repr=False)
class Confirmation(Result):
    """The result of `confirm`.

    Attributes:
        table: One row per rival, named in `against`. It has the policy's `gain` over that rival, its `net_gain` after
            paying for the `extra_reviews`, their intervals, the `verdict` and any reason to `stop`. Gains keep the
            outcome's own sign, and `better` gives its direction. `predicted` is the earlier off-policy estimate of the
            gain. A row that is not `trusted` stays undecided, and its `diagnostics` and `note` say why.
        notes: Sentences that explain the table.
    """

    _plotted = ("against", "net_gain", "Net gain over each rival")
    _headline = (
        *("against", "gain", "low", "high", "extra_reviews"),
        *("net_gain", "net_low", "net_high", "verdict", "stop"),
    )
    _details = ("predicted", "predicted_low", "predicted_high")

    @property
    def verdict(self) -> str:
        """The overall verdict: "confirmed" against every rival, "refuted" against any, or else "undecided"."""
        verdicts = set(self.table["verdict"]) - {"same"}
        return "refuted" if "refuted" in verdicts else "confirmed" if verdicts == {"confirmed"} else "undecided"

    @property
    def stop(self) -> str | None:
        """The reason to stop: "success", "futility" or "harm". It is None if more episodes could settle the test."""
        reasons = set(self.table.loc[self.table["verdict"] != "same", "stop"])
        if reasons == {"success"}:
            return "success"
        return "harm" if "harm" in reasons else "futility" if "futility" in reasons else None


def confirm(
    policy: Policy,
    episodes: Rollout | ope.Log,
    *,
    cost: Cost = 0.0,
    against: Mapping[str, Policy] | None = None,
    outcome: str | None = None,
    guards: Iterable[str] = (),
    least_gain: float = 0.0,
    planned: int = PLANNED,
    explored: ope.Log | None = None,
    order: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    lower_is_better: Iterable[str] = (),
) -> Confirmation:
    """Test whether a frozen policy beats its rivals on fresh episodes, after paying for its reviews.

    A rival is a policy to compare with, such as the baseline. docs/confirming.md describes the method.

    Args:
        policy: The rule or router to test.
        episodes: A confirmation log, such as an A/B/n test that was read with `regimes=`. Or else a function that runs
            a policy and returns one row per episode. The rows need `outcome` and `reviews`, may have `task` and
            `cost_review`, and are paired across policies by position. If the function returns one frame, the test has
            a fixed size. If it yields batches, they are drawn until there is a reason to stop.
        cost: The cost of a review in units of the outcome. With a log, it may be a list or a dict of prices, as for
            `train`. A router's own `utility`, and its `budget` of money, are counted too.
        against: The rivals, by name. The default is "never" for a log, and both "never" and "always" for a function.
        outcome: The outcome to compare. The default is a router's own, or else the primary outcome.
        guards: Other outcomes. The policy is refuted if one is shown to be worse than under the first rival.
        least_gain: The smallest net improvement worth having, as a size of 0 or more. The test
            stops for futility once the improvement is shown to be smaller.
        planned: The number of episodes at which the intervals are tightest. It must not change between looks.
        explored: The log on which the policy was chosen. It gives the `predicted` gain, and its episodes are refused.
        order: The column that gives the order in which the log's episodes started, if their ids do not.
        cluster: The unit of independence: "task", "episode" or another column. By default, tasks if there are any.
        shadow: "auto" uses a randomized log's shadow verdicts if its tests allow it, and "off" never does.
        lower_is_better: Outcomes for which a fall is an improvement. Those that the log or `explored` declares count
            too, as does the outcome of a router that was trained to minimise it.

    Returns:
        A `Confirmation` with one row per rival.

    Examples:
        >>> import policies, sim
        >>> def run(policy):
        ...     return sim.rollout("tabular", policy, 1000)
        >>> against = {"never": policies.rule("never")}
        >>> policies.confirm(policies.rule("risk > 0.5"), run, cost=0.01, against=against).verdict
        'confirmed'
    """
    if not (planned >= 1 and 0 <= least_gain < math.inf):
        raise InputError(f"planned ({planned}) must be 1 or more, and least_gain ({least_gain}) must be 0 or more.")
    default_rivals = ["never"] if isinstance(episodes, ope.Log) else ["never", "always"]
    rivals = against or {name: rule(name) for name in default_rivals}
    outcome = outcome or (policy.outcome if isinstance(policy, Router) else "outcome")
    predictions = {name: _predicted_gain(policy, rival, outcome, explored) for name, rival in rivals.items()}
    names = [outcome, *as_names(guards)]
    test = _Test(policy, rivals, predictions, names, as_names(lower_is_better), explored, least_gain, planned, cluster)
    accounting = Accounting.of(policy, cost, outcome)
    if isinstance(episodes, ope.Log):
        return test.on_log(episodes, accounting, order, shadow)
    return test.on_rollouts(episodes, accounting)


@dataclass(frozen=True)
class _Test:
    """The arguments of `confirm` that both sources of episodes need."""

    policy: Policy
    rivals: Mapping[str, Policy]
    predictions: Mapping[str, Mapping[str, float]]  # for each rival, the `predicted` columns
    names: list[str]  # the main outcome and then the guards, as the user spelled them
    lower_is_better: list[str]
    explored: ope.Log | None
    least_gain: float
    planned: int
    cluster: str | None

    def on_log(self, whole: ope.Log, accounting: Accounting, order: str | None, shadow: str | bool) -> Confirmation:
        """Test on the log's episodes in their order of starting, up to the first that has not finished."""
        columns = [whole.outcome_name(None if name == "outcome" else name) for name in self.names]
        outcomes = self._outcomes(columns, {*whole.lower_is_better, *directed(whole, self.lower_is_better)})
        self._refuse_reuse(whole, columns[0])
        self._refuse_another_control(whole)
        if whole.branches:  # It says which roots are still running, and an ended one may have no outcome.
            log = whole.settled()
        else:
            log = replace(whole.select(finished_in_order(whole, columns[0], order)), unsettled=frozenset())
        if log.n_episodes < 2:
            raise LogError(
                f"{log.source}: one of the first two episodes to start has no {columns[0]} yet. "
                "Wait for it or, if it crashed, give it a declared outcome."
            )
        clusters, is_randomized = Clusters.of(log, self.cluster), log.regimes is not None or log.randomized.any()
        contrasts: dict[str, Contrast] = {}
        for name, rival in self.rivals.items():
            wanted = outcomes[:1] if contrasts else outcomes  # Guards apply to the first rival only.
            if is_randomized:
                contrasts[name] = randomized_contrast(log, self.policy, rival, accounting, wanted, clusters.by, shadow)
            else:
                contrasts[name] = ab_contrast(log, self.policy, rival, accounting, wanted, clusters)
        design = "randomized, and scored by dr" if is_randomized else "assumed to be split between policies at random"
        if log.regimes is not None:
            design = f"split between {len(log.regimes.names)} regimes, and pooled by their mixture's weights"
        if log.branches:
            design = f"which are the paths of {log.branches.root.max() + 1:,} roots, and are paired within each"
        note = f"{log.n_episodes:,} episodes, {design}."
        if waiting := whole.n_episodes - log.n_episodes:
            note += f" {waiting:,} more are left out: the first that is still running, and those that started after it."
        result = self._result(contrasts, clusters, " ".join([note, *accounting.notes(outcomes[0])]), anytime=True)
        return Confirmation(result.table.assign(**log.arms.control_column), (*result.notes, *log.arms.control_notes))

    def on_rollouts(self, rollout: Rollout, accounting: Accounting) -> Confirmation:
        """Test on paired rollouts, drawing batches until there is a reason to stop."""
        if not isinstance(cost := accounting.cost, (int, float)):
            raise InputError("With rollouts, cost is one number. Give each arm's price in their cost_review column.")
        check_cost(cost)
        own = rollout(self.policy)
        anytime = not isinstance(own, pd.DataFrame)
        streams = {
            name: iter(rollout(rival) if anytime else [rollout(rival)])
            for name, rival in self.rivals.items()
            if str(rival) != str(self.policy)
        }
        ours, result = pd.DataFrame(), None
        theirs = dict.fromkeys(streams, ours)
        for batch in own if anytime else [own]:
            ours = pd.concat([ours, check_batch(batch, batch)])
            if result is None:  # The first batch shows which columns there are.
                if lacking := [name for name in accounting.columns if name not in batch]:
                    raise InputError(
                        f"The router was trained on {listed(lacking)}. Give each episode's in the rollout."
                    )
                declared = {outcome_column(name, batch) for name in self.lower_is_better}
                outcomes = self._outcomes([outcome_column(name, batch) for name in self.names], declared)
            for name, stream in streams.items():
                theirs[name] = pd.concat([theirs[name], check_batch(next(stream, None), batch)])
            clusters = clusters_of(ours, self.cluster)
            contrasts: dict[str, Contrast] = {}
            for name in self.rivals:
                wanted = outcomes[:1] if contrasts else outcomes  # Guards apply to the first rival only.
                contrasts[name] = paired_contrast(ours, theirs.get(name, ours), clusters, accounting, wanted, anytime)
            everyone = pd.concat([ours, *theirs.values()])
            has_prices = "cost_review" in ours and (everyone["cost_review"] != everyone["reviews"]).any()
            note = (
                f"{len(ours):,} fresh episodes per policy, paired, at a cost of {cost:g} per "
                f"{'unit of cost_review' if has_prices else 'review'}. 95% intervals are clustered by {clusters.by} "
                f"({clusters.count:,} clusters)."
            )
            result = self._result(contrasts, clusters, " ".join([note, *accounting.notes(outcomes[0])]), anytime)
            if result.stop or not streams:
                break
        if result is None:
            raise InputError("The rollout gave no episodes. Return a frame, or yield batches of them.")
        return result

    def _outcomes(self, columns: list[str], declared: set[str]) -> list[Outcome]:
        """Return the outcomes in these columns, which correspond to `names`, each with its direction."""
        lower = {*declared, *(self.explored.lower_is_better if self.explored is not None else ())}
        if isinstance(self.policy, Router) and self.policy.lower_is_better:
            lower.add(self.policy.outcome)
        pairs = zip(self.names, columns, strict=True)
        outcomes = [Outcome(column, name in lower or column in lower) for name, column in pairs]
        warn_of_opposite_direction(self.policy, outcomes[0])
        return outcomes

    def _refuse_another_control(self, log: ope.Log) -> None:
        """Raise `LogError` if "never" would mean one arm on this log, and another to the router."""
        own = self.policy.arms[0] if isinstance(self.policy, Router) and self.policy.arms.named else log.arms[0]
        if log.arms.named and own != log.arms[0] and "never" in map(str, self.rivals.values()):
            raise LogError(
                f"{log.source}: has the control {shown(log.arms[0])}, but the router's is {shown(own)}. Use --control "
                "to name the router's, or name the rival's arm with --baseline."
            )

    def _refuse_reuse(self, log: ope.Log, outcome: str) -> None:
        """Raise `LogError` if the log has episodes on which the policy was trained or chosen."""
        seen = [self.policy._seen] if isinstance(self.policy, Router) else []
        if self.explored is not None:
            seen.append(EpisodeHashes.of(self.explored, outcome, getattr(self.policy, "features", ())))
        if reused := next(filter(None, (hashes.reused_in(log) for hashes in seen)), None):
            raise LogError(
                f"{log.source}: {len(reused):,} of its episodes ({listed(reused, 3)}) were in the log on which the "
                "policy was trained or chosen, so they cannot confirm it. Run fresh episodes, and log them separately."
            )

    def _result(self, contrasts: Mapping[str, Contrast], clusters: Clusters, note: str, anytime: bool) -> Confirmation:
        """Return the table and its notes. With `anytime`, the intervals are always-valid."""
        episodes, rows = len(clusters.of_episode), []
        for name, contrast in contrasts.items():
            row = contrast.row(episodes, anytime_level(episodes, self.planned) if anytime else 0.95, self.least_gain)
            if str(self.rivals[name]) == str(self.policy):
                row |= {"verdict": "same", "stop": ""}
            rows.append({"against": name, **row, **self.predictions[name]})
        assumptions = dict.fromkeys(sentence for each in contrasts.values() for sentence in each.assumptions)
        notes = [" ".join([note, *assumptions]), *([_ANYTIME_NOTE] if anytime else [])]
        notes += dict.fromkeys(outcome.direction_note for each in contrasts.values() for outcome, _ in each.gains)
        if clusters.by == "task" and cluster_diagnostics(clusters.by, clusters.count):
            notes.append(_FEW_CLUSTERS_NOTE)
        # `evaluate` has already warned about a randomized log, and too few episodes are normal at an early look.
        return Confirmation(with_diagnostics(pd.DataFrame(rows), "against", silent=list(Code)), tuple(notes))


def _predicted_gain(policy: Policy, rival: Policy, outcome: str, explored: ope.Log | None) -> dict[str, float]:
    """Return the `predicted` columns, which are NaN if nothing predicts the gain over this rival.

    A router's own held-out gain is preferred, since scoring it on its training log would be optimistic.
    """
    held_out = policy.held_out if isinstance(policy, Router) and policy.outcome == outcome else None
    source = {}
    if held_out is not None and held_out.baseline == str(rival):
        source = vars(held_out)
    elif explored is not None:
        asked = None if outcome == "outcome" else outcome
        source = ope.evaluate(explored, {"the prediction": policy}, baseline=rival, outcomes=asked).table.iloc[0]
    return dict(pd.Series([source.get(key) for key in ("gain", "low", "high")], Confirmation._details, dtype=float))

"""`evaluate`, for a scanned log."""

from dataclasses import replace

import numpy as np

from ope.analysis.evaluation.question import Question
from ope.analysis.evaluation.ranges import checked_range
from ope.analysis.evaluation.table import UNSUPPORTED, Row, joint_rows, missing_note
from ope.analysis.partitioned.figures import Figures, approval_effect, approval_imbalance
from ope.analysis.partitioned.model import SampleModel
from ope.analysis.partitioned.scoring import ESTIMATORS, PartitionScorer, VerdictsUnusable
from ope.analysis.partitioned.sums import Sums
from ope.analysis.partitioned.survey import survey
from ope.errors import LogError, listed, shown, warn
from ope.inference.clusters import Clusters, announcement
from ope.log.model import Log
from ope.log.outcomes import directed, result_names
from ope.log.partitions import Partition, Scan
from ope.models.approvals import priced_in, refuted_by
from ope.models.fit import possible_range
from ope.models.shadow import ALARM_Z, DOUBT_Z, Shadow, read_shadow
from ope.policy import Policy, columns_read
from ope.support import warn_of_unsupported_baseline
from ope.workers import Workers

_METHODS = {"dr": "doubly robust", "tis": "trajectory importance sampling", "pdis": "per-decision importance sampling"}


def evaluate_partitions(scan: Scan, asked: Question, workers: Workers) -> tuple[list[Row], list[str], int]:
    """The rows, the notes, and the number of episodes."""
    policies, baseline, estimator = asked.policies, asked.baseline, asked.estimator
    if asked.bounds is not None:
        raise _needs_memory(scan, "--bounds", "Leave it out")
    if (method := "dr" if estimator == "auto" else estimator) not in ESTIMATORS:
        raise _needs_memory(scan, f"The {estimator} estimator", f"Use {', '.join(ESTIMATORS)}")
    reader, partitions, sample = survey(scan, workers)
    names, lower = (
        result_names(sample, asked.outcomes),
        {*sample.lower_is_better, *directed(sample, asked.lower_is_better)},
    )
    if costs := [name for name in names if name not in sample.outcome_names]:
        raise _needs_memory(scan, f"A cost such as {shown(costs[0])}", "Name outcomes only")
    chosen, by = sample.chosen_features(asked.features), Clusters.of(sample, asked.cluster).by
    everyone = [(str(baseline), baseline), *policies.items()]
    rows, notes = [], []
    for outcome in names:
        if np.isnan(totals := sample.outcomes(outcome)).all():
            raise LogError(f"{sample.source}: no episode has a complete {outcome}. Fill it in.")
        shadow, centre = _shadow(sample, outcome, everyone, asked.shadow), float(np.nanmean(totals))
        while True:
            shadow.warn_if_set_aside()
            fitted = SampleModel.of(sample, outcome, chosen, shadow, asked.model) if method == "dr" else None
            scorer = PartitionScorer(
                reader, everyone, outcome, method, fitted, shadow.used, by == "task", sample.n_arms, centre
            )
            try:
                sums = _sums(scan, scorer, partitions, workers)
                shadow = _tested(replace(sample, source=scan.source), outcome, shadow, sums)
                break
            except VerdictsUnusable as cause:
                shadow = replace(Shadow.unused(sample), set_aside=str(cause))
        seen = np.array(list(sums.ends))
        span = checked_range(scan.source, outcome, seen, asked.outcome_range) or possible_range(seen)
        figures = Figures(sums, centre, shadow, span)
        found = figures.rows(estimator, outcome, sample.propensity_mismatch or figures.propensity_mismatch)
        about = {
            "model_based": False,
            "method": f"{_METHODS[method]}, by partition",
            "better": "lower" if outcome in lower else "higher",
            "outcome": outcome,
            "baseline": str(baseline),
            "estimator": estimator,
            "episodes": sums.observed,
            "missing_outcomes": sums.episodes - sums.observed,
            "cluster": by,
            "clusters": figures.n_clusters,
            "features": ", ".join(chosen),
        }
        for row in joint_rows(dict(zip(policies, found, strict=True))):
            rows.append(row | about | {"doubts": row["doubts"] + [UNSUPPORTED] * bool(sums.unsupported)})
        _pass_on_warnings(sums, sample)
        scope = f" for {outcome}" * (len(names) > 1)
        notes += [
            f"Method{scope}: {_METHODS[method]}, in {len(partitions):,} partitions. Any outcome model, and the "
            f"screening of features, come from a sample of {sample.n_episodes:,} episodes.",
            announcement(by, figures.n_clusters),
            *shadow.notes(scope),
            f"Features used: {', '.join(chosen) or 'none'}.",
            *missing_note(
                outcome, sums.episodes - sums.observed, sums.episodes, sums.missing_by_arm.astype(int).tolist()
            ),
        ]
    return rows, notes, sums.episodes


def _needs_memory(scan: Scan, what: str, instead: str) -> LogError:
    return LogError(
        f"{what} needs the whole log in memory, and {scan.source} is scored by partition. {instead}, or set "
        f"--partition-rows to {scan.n_rows} (in Python, use read_log)."
    )


def _shadow(sample: Log, outcome: str, policies: list[tuple[str, Policy]], wanted: bool) -> Shadow:
    read = {name for _, policy in policies for name in columns_read(policy, sample)}
    if not (shadow := read_shadow(sample) if wanted else Shadow.unused(sample)).used:
        return shadow
    if changed := read & shadow.changed_by_approval:
        return Shadow.unused(sample, f"a policy reads {listed(sorted(changed))}, which an approval changes.")
    return priced_in(sample, outcome, shadow.like_control) or shadow


def _tested(log: Log, outcome: str, shadow: Shadow, sums: Sums) -> Shadow:
    """The whole log can show a fault that the sample could not."""
    if not shadow.used:
        return shadow
    effect, imbalance = approval_effect(sums), approval_imbalance(sums)
    refuted = refuted_by(log, effect, outcome)
    if imbalance > ALARM_Z:
        refuted = Shadow.unused(log, "the reviewer approves more often in one arm than in another.")
    if refuted:
        raise VerdictsUnusable(refuted.set_aside)
    return replace(shadow, approval_effect=effect, uneven=imbalance > DOUBT_Z)


def _sums(scan: Scan, scorer: PartitionScorer, partitions: list[Partition], workers: Workers) -> Sums:
    """Added in the order of the partitions, so that not even the rounding depends on the workers."""
    total, strays = None, []
    for sums, rest in workers.map(scorer, partitions, processes=True):
        total = sums if total is None else total if sums is None else total + sums
        strays += [rest] * (len(rest.cells) > 0)
    assert total is not None  # the sample came from them
    if strays and (log := scorer.reader.joined(scan.source, strays)) is not None:
        total += scorer.sums_of(log)
    return total


def _pass_on_warnings(sums: Sums, sample: Log) -> None:
    if sums.concern:
        warn(sums.concern.code, sums.concern.message)
    if sums.unsupported:
        warn_of_unsupported_baseline(sums.unsupported, sample)
    for message, count in sums.warnings.items():
        if count == sums.partitions:  # that one partition lacks a value says nothing
            warn(message.code, message.message)

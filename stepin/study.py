"""A whole study in a simulated world: randomize, estimate, learn, check against rollouts, and confirm."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits

import ope
import policies
import sim
from ope.errors import gathered_warnings
from ope.estimators.registry import resolve_estimator
from ope.files.writing import staged
from ope.policy import Policy
from policies.learning.learners import learner_named
from policies.naming import policy_from
from stepin.answer import Answer, answer
from stepin.config import StudyConfig
from stepin.findings import ROUTER, Findings, Progress, analyse
from stepin.records import records
from stepin.report.page import render

FORMAT, FORMAT_VERSION = "stepin-study", 1
_SECOND_TRIAL = 2**40  # added to the seed


@dataclass(frozen=True)
class Study:
    config: StudyConfig
    findings: Findings  # its table also has the direct rollouts and the truth
    confirmation: policies.Confirmation
    answer: Answer
    warnings: tuple[str, ...]
    selection: policies.Selection | None


def run_study(
    config: StudyConfig, progress: Progress, router_folder: Path = Path(), world_folder: Path = Path()
) -> Study:
    world = sim.load_world(config.world, world_folder)
    resolve_estimator(config.estimator)
    blanket = {"always": "always"} | {
        f"always {treatment.name}": f"{arm} if always else 0"
        for arm, treatment in enumerate(world.treatments[1:], start=2)
    }
    texts = world.candidates or blanket if config.policies is None else config.policies
    plan = _plan_of(config, router_folder)
    written = plan.candidates if plan else {name: policy_from(text, router_folder) for name, text in texts.items()}
    learner_named(config.learner, 2, config.seed)

    def rollout(policy: Policy, runs: int, stream: str) -> pd.DataFrame:
        episodes = runs * world.n_tasks
        return sim.rollout(world, policy, episodes, seed=config.seed, stream=stream, propensity=config.propensity)

    # BLAS sums in an order that depends on its thread count, which would show in the last digits.
    with gathered_warnings() as warnings, threadpool_limits(1, user_api="blas"):
        progress(f"Randomizing {world.n_tasks} tasks x {config.runs_per_task} runs in {world.id}")
        log = sim.simulate(world, config.runs_per_task * world.n_tasks, seed=config.seed, propensity=config.propensity)
        findings = analyse(
            log,
            written,
            cost=config.cost,
            by=config.by,
            prices=[treatment.cost for treatment in world.treatments],
            estimator=config.estimator,
            cluster=config.cluster,
            shadow=config.shadow,
            seed=config.seed,
            learner=config.learner,
            progress=progress,
        )
        selection = None
        if plan:
            progress("Selecting by the plan, on a second trial")
            selection = _selected(world, plan, findings, config)
            findings = findings.choosing(selection.choice or findings.baseline)
        progress(f"Running each policy directly, on {config.direct_runs_per_task * world.n_tasks:,} episodes")
        direct = {
            name: rollout(policy, config.direct_runs_per_task, f"direct/{name}")
            for name, policy in findings.candidates.items()
        }
        progress("Measuring the truth")
        episodes = config.truth_runs_per_task * world.n_tasks
        truth = sim.truth(world, findings.candidates, episodes=episodes, seed=config.seed, propensity=config.propensity)
        progress(f"Confirming {findings.choice!r} on fresh episodes")
        confirmation = policies.confirm(
            findings.candidates[findings.choice],
            lambda policy: _clustered(rollout(policy, config.confirm_runs_per_task, "confirm"), config),
            cost=config.cost,
            against={name: policies.rule(text) for name, text in ({"never": "never"} | blanket).items()},
        )
    checks = [
        _direct_gains(direct, findings.baseline, config),
        truth.to_frame().drop(columns=["policy", "outcome"]).add_prefix("true_"),
    ]
    findings = replace(findings, table=pd.concat([findings.table, *checks], axis=1))
    return Study(config, findings, confirmation, answer(findings, confirmation), tuple(map(str, warnings)), selection)


def _plan_of(config: StudyConfig, folder: Path) -> policies.Plan | None:
    if config.plan is None:
        return None
    plan = policies.read_plan(folder / config.plan)
    if config.policies is not None or str(plan.baseline) != "never":
        raise ope.InputError(
            f"{folder / config.plan}: a study measures its plan's candidates against never reviewing. "
            "Leave out the study's [policies], and the plan's baseline."
        )
    return plan


def _selected(world: sim.World, plan: policies.Plan, findings: Findings, config: StudyConfig) -> policies.Selection:
    """The learned router joins the plan before any of the second trial's outcomes exist."""
    plan = replace(plan, candidates={**plan.candidates, **({ROUTER: findings.router} if findings.router else {})})
    episodes = plan.terms.limits.episodes or config.runs_per_task * world.n_tasks
    propensity = None if plan.coin else config.propensity
    log = sim.simulate(world, episodes, seed=config.seed + _SECOND_TRIAL, propensity=propensity, plan=plan)
    return policies.select(log, plan)


def _clustered(episodes: pd.DataFrame, config: StudyConfig) -> pd.DataFrame:
    return episodes if config.cluster == "task" else episodes.drop(columns="task")


def _direct_gains(direct: dict[str, pd.DataFrame], baseline: str, config: StudyConfig) -> pd.DataFrame:
    """Each policy meets the same tasks on its own random numbers, as it would in a real A/B test."""
    rows = []
    for episodes in direct.values():
        cluster = (episodes["task"] if config.cluster == "task" else episodes.index).to_numpy(dtype=int)
        gain = ope.Estimate.from_scores((episodes["outcome"] - direct[baseline]["outcome"]).to_numpy(), cluster)
        value = float(episodes["outcome"].mean())
        rows.append(
            {
                "direct_value": value,
                **gain.columns("direct_gain", "direct_"),
                "direct_episodes": len(episodes),
            }
        )
    return pd.DataFrame(rows)


def write_study(study: Study, folder: Path, overwrite: bool) -> None:
    findings = study.findings
    results = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "config": study.config.model_dump(),
        "trial": dict(findings.log.config),
        "answer": records(pd.DataFrame([asdict(study.answer)]))[0],
        "policies": records(findings.table),
        "effects": records(findings.effects.to_frame()),
        "estimators": records(findings.by_estimator),
        "router": records(findings.router.to_frame())[0] if findings.router else None,
        "selection": records(study.selection.to_frame()) if study.selection else None,
        "confirmation": records(study.confirmation.to_frame()),
        "check": records(findings.health.to_frame())[0],
        "notes": findings.notes,
        "warnings": study.warnings,
    }
    page = render(findings, study.answer, study.warnings, study.confirmation, study.selection)
    with staged(folder, overwrite, folder=True) as draft:
        (draft / "results.json").write_text(json.dumps(results, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        (draft / "report.html").write_text(page, encoding="utf-8")
        ope.write_log(findings.log, draft / "log")
        if findings.router:
            findings.router.save(draft / "router.json")

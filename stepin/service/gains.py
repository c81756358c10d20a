"""The gains on the status page. They are estimated in another process, so that no decision waits for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import ope
import policies
from ope.diagnostics import Code
from ope.errors import InputError, gathered_warnings
from ope.log.outcomes import Outcome
from ope.policy import Policy
from stepin.records import records


def estimate_gains(path: Path, phase: str, candidates: Mapping[str, Policy], baseline: Policy) -> dict[str, Any]:
    """Return the `rows` of `confirm` for each candidate, whose intervals hold at every look, and `notes` on them."""
    with gathered_warnings(pass_on=False):
        try:
            whole = ope.read_log(path, phase=phase)
            ended = whole.settled()
            outcome = Outcome.of(ended, ended.outcome_name())
            has_outcome = np.isfinite(ended.outcomes(outcome.name))
            log = ended.select(has_outcome)
        except InputError as cause:
            return {"rows": [], "notes": [f"There are none yet. {str(cause).replace(f'{path}: ', 'The trial ')}"]}

        rows, notes = [], [f"They are gains in {outcome.name} over {baseline}, from {log.n_episodes:,} episodes."]
        for name, policy in candidates.items():
            try:
                (row,) = records(policies.confirm(policy, log, against={"baseline": baseline}).to_frame())
                if not has_outcome.all() and _missing_outcomes_matter(ended, policy, baseline):
                    row |= {"trusted": False, "note": "the missing outcomes could change the sign of the gain"}
                rows.append(row | {"policy": name})
            except InputError as cause:
                notes.append(f"{name}: {str(cause).replace(f'{path}: ', '')}")
    if waiting := whole.n_episodes - ended.n_episodes:
        notes.append(f"{waiting:,} are left out for now: the first that still awaits its outcome, and all after it.")
    if missing := (~has_outcome).sum():
        notes.append(f"{missing:,} have ended with no {outcome.name}, and are left out.")
    return {"rows": rows, "notes": [*notes, f"{outcome.better.capitalize()} is taken to be better."]}


def _missing_outcomes_matter(log: ope.Log, policy: Policy, baseline: Policy) -> bool:
    return Code.MISSING_OUTCOME_BIAS in ope.evaluate(log, {"it": policy}, baseline=baseline).table["diagnostics"][0]

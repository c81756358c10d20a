"""An episode as readable text. The kernel says what happened; this only finds the words."""

import re
from weakref import WeakKeyDictionary

import numpy as np

from ope.arrays import Ints
from sim.definition.actors import Feedback
from sim.definition.checking import PLACEHOLDER
from sim.definition.world import many
from sim.grounding.grounded import Grounded
from sim.grounding.task import GroundCall, GroundTask
from sim.kernel import layout
from sim.kernel.layout import APPROVE, ASK, BLOCK, NONE, REPLACE, Record, Records

_CALL_TEXTS: WeakKeyDictionary[Grounded, np.ndarray] = WeakKeyDictionary()


def call_texts(grounded: Grounded) -> np.ndarray:
    """By index, and last of all for NONE."""
    if grounded not in _CALL_TEXTS:
        texts = [_call_text(task, call) for task in dict.fromkeys(grounded.tasks) for call in task.calls]
        _CALL_TEXTS[grounded] = np.array([*texts, "(a call that names no tool or thing of this task)"], dtype=object)
    return _CALL_TEXTS[grounded]


def _call_text(task: GroundTask, call: GroundCall) -> str:
    arguments = ", ".join(f"{name}={task.things[key].value!r}" for name, key in call.binding)
    return f"{call.tool.name}({arguments})"


def proposal_texts(grounded: Grounded, calls: Ints, sizes: Ints) -> np.ndarray:
    texts = call_texts(grounded)[calls[:, 0]]
    for k in range(1, sizes.max(initial=0)):
        texts[sizes > k] += "; " + call_texts(grounded)[calls[sizes > k, k]]
    return texts


def result_text(grounded: Grounded, episode: Record, place: int = 0) -> str:
    """Of one of the calls that ran in the last turn. Only the last of them can have failed."""
    index, task = episode["runs"][place], grounded.tasks[episode["task"]]
    if index == NONE:
        return "Error: There is no such tool, or its arguments name nothing known."
    call = task.calls[index - grounded.tables.tasks["calls"][episode["task"]]]
    template, facts = call.tool.result, task.true_facts(int(episode["state"]))
    if episode["failed"] and place == episode["n_ran"] - 1:
        if episode["barred"] != NONE:
            return f"Error: Not allowed ({grounded.world.guards[episode['barred']].name})."
        errors = zip(call.change.when, call.tool.errors.values(), strict=True)
        lacking = (error for (atom, holds), error in errors if (atom in facts) != holds)
        template = "Error: " + next(lacking, "The service did not answer. Try again.")

    def fill(match: re.Match[str]) -> str:
        key, things = dict(call.binding)[match[1]], task.things
        if match[2] != "records":
            return things[key].about if match[2] else things[key].value
        records = sorted(atom for atom in facts if atom[0] in many(grounded.world.records) and key in atom[1:])
        phrases = [
            " ".join([name.replace("_", " "), *(things[k].value for k in keys if k != key)]) for name, *keys in records
        ]
        return f"Record: {'; '.join(phrases)}."

    return PLACEHOLDER.sub(fill, template)


class Transcript:
    def __init__(self, grounded: Grounded, task: int) -> None:
        self._grounded, self._world = grounded, grounded.world
        self._lines = [f"{self._world.id}, task {task}", f"User: {grounded.tasks[task].task.instruction}"]

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def add_turn(self, records: Records) -> None:
        """From the one record of an episode that has just had a turn."""
        episode, lines = records[0], self._lines
        if not (episode["pauses"] and episode["features"][layout.POINT] == layout.FAILED_SUBMISSION):
            lines.append(f"Agent: {proposal_texts(self._grounded, records['calls'], records['size'])[0]}")
        if episode["arm"]:
            lines.append(f"  {self._treatment_text(episode)}")
        lines += [f"  {result_text(self._grounded, episode, place)}" for place in range(episode["n_ran"])]
        if episode["verdict"] == ASK and episode["done"] and episode["turn"] < self._world.max_turns:
            lines.append("  The user leaves.")
        if episode["hit"] != NONE:
            lines.append(f"  Minefield: {self._world.guards[episode['hit']].name}.")
        if episode["done"]:
            results = self._grounded.results(records)
            score = f" Milestone score {results['milestones'][0]:.2f}." * bool(len(self._grounded.tables.milestones))
            lines.append(f"{'Success' if results['success'][0] else 'Failure'}.{score}")

    def _treatment_text(self, episode: Record) -> str:
        treatment = self._world.treatments[episode["arm"] - 1]
        if isinstance(treatment, Feedback):
            return f"Feedback ({treatment.name}): {treatment.text}"
        ran = "; ".join(call_texts(self._grounded)[episode["runs"][: episode["n_ran"]]])
        acts = {APPROVE: "approves", REPLACE: f"replaces it with {ran}", ASK: "withholds it and asks the user"}
        act = (acts | {BLOCK: "blocks it"})[episode["verdict"]]
        name = f" ({treatment.name})" * (len(self._world.treatments) > 1)
        return f"Reviewer{name}: {'times out, so the fallback ' * bool(episode['timed_out'])}{act}."

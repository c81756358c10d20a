"""An episode as readable text. Everything here describes what the kernel recorded, and decides nothing."""

import re

import numpy as np

from sim.definition.actors import Feedback
from sim.definition.checking import PLACEHOLDER
from sim.definition.literals import as_tuple
from sim.grounding.grounded import Grounded
from sim.kernel import layout
from sim.kernel.layout import APPROVE, ASK, BLOCK, NONE, REPLACE, Record, Records

_VERDICT_TEXTS = {APPROVE: "approves", ASK: "withholds it and asks the user", BLOCK: "blocks it"}


def proposal_texts(grounded: Grounded, records: Records) -> np.ndarray:
    """Return the text of each episode's proposed calls, shape [episodes]."""
    return grounded.proposal_texts(records["calls"], records["n_calls"])


def result_text(grounded: Grounded, episode: Record, place: int = 0) -> str:
    """Return the tool's reply to call number `place` of the episode's last turn."""
    index, task, state = episode["ran"][place], grounded.tasks[episode["task"]], int(episode["state"])
    if index == NONE:
        return "Error: There is no such tool, or its arguments name nothing known."
    call = task.calls[index - grounded.tables.tasks["calls"][episode["task"]]]
    template = call.tool.result
    if episode["failed"] and place == episode["n_ran"] - 1:  # only the last call of a turn can have failed
        if episode["barrier"] != NONE:
            return f"Error: Not allowed ({grounded.world.guards[episode['barrier']].name})."
        need = task.unmet_need(call, state)
        template = "Error: " + call.tool.errors.get(need, "The service did not answer. Try again.")

    def fill(match: re.Match[str]) -> str:
        key, things = dict(call.binding)[match[1]], task.things
        if match[2] != "records":
            return things[key].about if match[2] else things[key].value
        phrases = [
            " ".join([name.replace("_", " "), *(things[k].value for k in keys if k != key)])
            for name, *keys in sorted(task.true_facts(state))
            if name in as_tuple(grounded.world.records) and key in keys
        ]
        return f"Record: {'; '.join(phrases)}."

    return PLACEHOLDER.sub(fill, template)


def opening_text(grounded: Grounded, task: int) -> str:
    """Return the lines with which the transcript of an episode of this task starts."""
    return f"{grounded.world.id}, task {task}\nUser: {grounded.tasks[task].task.instruction}\n"


def turn_text(grounded: Grounded, records: Records) -> str:
    """Return the transcript's lines for the turn that has just been played. `records` holds one episode, shape [1]."""
    world, episode, lines = grounded.world, records[0], []
    if not (episode["is_decision"] and episode["features"][layout.POINT] == layout.FAILED_SUBMISSION):
        lines.append(f"Agent: {proposal_texts(grounded, records)[0]}")
    if episode["arm"]:
        lines.append(f"  {_treatment_text(grounded, episode)}")
    lines += [f"  {result_text(grounded, episode, place)}" for place in range(episode["n_ran"])]
    if episode["verdict"] == ASK and episode["done"] and episode["turn"] < world.max_turns:
        lines.append("  The user leaves.")
    if episode["minefield"] != NONE:
        lines.append(f"  Minefield: {world.guards[episode['minefield']].name}.")
    if episode["done"]:
        results = grounded.results(records)
        lines.append("Success." if results["success"][0] else "Failure.")
        if len(grounded.tables.milestones):
            lines[-1] += f" Milestone score {results['milestones'][0]:.2f}."
    return "".join(line + "\n" for line in lines)


def _treatment_text(grounded: Grounded, episode: Record) -> str:
    treatment = grounded.world.treatments[episode["arm"] - 1]
    if isinstance(treatment, Feedback):
        return f"Feedback ({treatment.name}): {treatment.text}"
    ran = "; ".join(grounded.call_texts[episode["ran"][: episode["n_ran"]]])
    verdict = f"replaces it with {ran}" if episode["verdict"] == REPLACE else _VERDICT_TEXTS[episode["verdict"]]
    name = f" ({treatment.name})" if len(grounded.world.treatments) > 1 else ""
    return f"Reviewer{name}: {'times out, so the fallback ' if episode['timed_out'] else ''}{verdict}."

"""An episode as readable text. The kernel says what happened; this only finds the words."""

import re

from sim.grounding import GroundCall
from sim.kernel.layout import APPROVE, ASK, NO_CALL, REPLACE, Record, Records
from sim.tables import ground
from sim.world import World


class Transcript:
    def __init__(self, world: World, task: int) -> None:
        self._world, self._grounded = world, ground(world)
        self._task = self._grounded.tasks[task]
        self._first_call = int(self._grounded.tables.tasks["calls"][task])
        self.lines = [f"{world.id}, task {task}", f"User: {self._task.task.instruction}"]

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"

    def call_text(self, index: int) -> str:
        if index == NO_CALL:
            return "(a call that names no tool or thing of this task)"
        call = self._call(index)
        arguments = ", ".join(f"{name}={self._task.task.things[key].value!r}" for name, key in call.binding)
        return f"{call.tool.name}({arguments})"

    def result_text(self, episode: Record) -> str:
        if episode["ran"] == NO_CALL:
            return "Error: There is no such tool, or its arguments name nothing known."
        call, facts = self._call(episode["ran"]), self._task.true_facts(int(episode["state"]))
        template = call.tool.result
        if episode["failed"]:
            errors = zip(call.needs, call.tool.needs.values(), strict=True)
            template = "Error: " + next(error for (atom, holds), error in errors if (atom in facts) != holds)

        def fill(match: re.Match[str]) -> str:
            key, things = dict(call.binding)[match[1]], self._task.task.things
            if match[2] != "records":
                return things[key].about if match[2] else things[key].value
            records = sorted(atom for atom in facts if atom[0] in self._world.records and key in atom[1:])
            phrases = [
                " ".join([name.replace("_", " "), *(things[k].value for k in keys if k != key)])
                for name, *keys in records
            ]
            return f"Record: {'; '.join(phrases)}."

        return re.sub(r"\{(\w+)(?:\.(about|records))?\}", fill, template)

    def add_turn(self, episode: Record, proposed: int, reviewed: bool = False) -> None:
        self.lines.append(f"Agent: {self.call_text(proposed)}")
        verdict = episode["verdict"] if reviewed else APPROVE
        if reviewed:
            self.lines.append(f"  Reviewer: {self._verdict_text(episode)}")
        if verdict in (APPROVE, REPLACE):
            self.lines.append(f"  {self.result_text(episode)}")
        elif episode["done"] and episode["turn"] < self._world.max_turns:
            self.lines.append("  The user leaves.")
        if episode["hit"] >= 0:
            self.lines.append(f"  Minefield: {self._world.minefields[episode['hit']].name}.")

    def add_ending(self, episodes: Records) -> None:
        success, score = self._grounded.success(episodes)[0], self._grounded.milestone_score(episodes)[0]
        self.lines.append(f"{'Success' if success else 'Failure'}. Milestone score {score:.2f}.")

    def _verdict_text(self, episode: Record) -> str:
        if episode["verdict"] == APPROVE:
            return "times out, so the call runs." if episode["timed_out"] else "approves."
        if episode["verdict"] == REPLACE:
            return f"replaces it with {self.call_text(episode['replacement'])}."
        return "withholds it and asks the user." if episode["verdict"] == ASK else "blocks it."

    def _call(self, index: int) -> GroundCall:
        return self._task.calls[index - self._first_call]

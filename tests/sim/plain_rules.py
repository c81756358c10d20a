"""The rules of a world, read plainly from its definition: sets of facts, and no masks, tables or kernel."""

import itertools
import math
import re

from sim import Barrier, Constraint, Minefield


def listed(texts):
    return [texts] if isinstance(texts, str) else list(texts)


def fact(text, arguments=None):
    name, *keys = re.findall(r"\w+", text.removeprefix("not "))
    return (name, *[(arguments or {}).get(key, key) for key in keys])


def hold(texts, facts, arguments=None):
    return all((fact(text, arguments) in facts) != text.startswith("not ") for text in listed(texts))


def changed(facts, change, arguments):
    def cleared(known):
        patterns = [fact(text, arguments) for text in listed(change.clears)]
        return any(p[0] == known[0] and all(a in ("_", b) for a, b in zip(p, known, strict=True)) for p in patterns)

    return frozenset(
        {known for known in facts if not cleared(known)} | {fact(t, arguments) for t in listed(change.sets)}
    )


class Referee:
    """Follows one episode. A call is a tool and a dict of its arguments' keys."""

    def __init__(self, world, task):
        self.world, self.task = world, task
        self.facts = frozenset(map(fact, listed(task.facts)))
        self.history, self.failures, self.hits = [self.facts], [], 0
        self.ended = self.just_failed = self.owes_feedback = False
        self.streak = (None, 0)

    def guards(self, kind, tool, arguments):
        return [
            guard
            for guard in (*self.world.minefields, *self.world.constraints, *self.world.barriers)
            if isinstance(guard, kind) and tool.name in listed(guard.tools) and hold(guard.when, self.facts, arguments)
        ]

    def possible(self, tool, arguments):
        """Return every (failed, facts) that the call can end in."""
        if self.guards(Barrier, tool, arguments) or not hold(tool.needs, self.facts, arguments):
            return {(True, self.facts)}
        states = {changed(self.facts, tool, arguments)}
        for effect in tool.effects:
            met = {state for state in states if hold(effect.when, state, arguments)}
            states = (states - met if effect.chance == 1 else states) | {changed(s, effect, arguments) for s in met}
        return {(False, state) for state in states} | ({(True, self.facts)} if tool.flaky else set())

    def note(self, tool, arguments, failed, facts):
        refused = self.guards(Barrier, tool, arguments)
        self.hits += 0 if refused else len(self.guards(Minefield, tool, arguments))
        self.facts, self.just_failed, self.ended = facts, failed, self.ended or (tool.ends and not failed)
        self.failures += [tool.name] if failed else []
        self.owes_feedback = failed and tool.kind == "submit" and not refused
        same = self.streak[0] == tool.name
        self.streak = (tool.name, self.streak[1] * same + 1) if failed else (None, 0) if same else self.streak

    def end_turn(self):
        self.history.append(self.facts)
        self.ended = self.ended or len(self.history) > self.world.max_turns

    def point(self, calls):
        if self.owes_feedback:
            return "failed_submission"
        for kind, name in ((Barrier, "barrier"), (Constraint, "conflict")):
            if any(self.guards(kind, *call) for call in calls):
                return name
        if self.streak[0] == calls[0][0].name and self.streak[1] >= self.world.retry_limit:
            return "retry_limit"
        return "recovery" if self.just_failed else "batch" if len(calls) > 1 else "call"

    @property
    def records(self):
        return {known for known in self.facts if known[0] in listed(self.world.records)}

    def milestone_score(self):
        """Return the score, by trying every assignment of milestones to turns."""
        milestones = [*self.world.milestones, *self.task.milestones]
        if self.hits or not milestones:
            return float(not self.hits)
        states = [state for state, _ in itertools.groupby(self.history)]
        similarity = [[_similarity(milestone, state) for state in states] for milestone in milestones]
        place = {milestone.name: k for k, milestone in enumerate(milestones)}
        order = [(place[parent], k) for k, milestone in enumerate(milestones) for parent in listed(milestone.after)]
        return max(
            sum(row[turn] for row, turn in zip(similarity, turns, strict=True)) / len(milestones)
            for turns in itertools.product(range(len(states)), repeat=len(milestones))
            if all(turns[parent] <= turns[child] for parent, child in order)
        )


def _similarity(milestone, facts):
    tables = [{part: 1} if isinstance(part, str) else part for part in listed(milestone.when)]
    credits = [max([0, *(credit for text, credit in table.items() if hold(text, facts))]) for table in tables]
    return math.prod(credits) ** (1 / len(credits))

"""Small worlds of random shape, each of which can be solved."""

import itertools
import random

import sim
from sim.grounding.grounded import ground
from tests.sim.plain_rules import Referee, fact, hold

THINGS = {"a": "item", "b": "item", "c": "item", "x": "slot", "y": "slot"}
FACTS = {"on": (), "open": (), "seen": ("item",), "free": ("slot",), "kept": ("item",), "at": ("item", "slot")}
KEYS = {kind: [key for key in THINGS if THINGS[key] == kind] for kind in ("item", "slot")}
ATOMS = [f"{name}({', '.join(keys)})" for name in FACTS for keys in itertools.product(*map(KEYS.get, FACTS[name]))]
ELIGIBLE = {
    "always": lambda row: True,
    "write or point != 'call'": lambda row: row["write"] or row["point"] != "call",
    "errors < step and not (risk > 0.6)": lambda row: row["errors"] < row["step"] and row["risk"] <= 0.6,
}


def random_world(seed):
    rng = random.Random(seed)
    while True:
        try:
            ground(world := _attempt(rng))
        except sim.WorldError:
            continue
        return world


def _literals(rng, args, most, negated=0.0, wild=0.0):
    usable = [name for name, types in FACTS.items() if set(types) <= set(args)]
    return [
        ("not " if rng.random() < negated else "")
        + f"{name}({', '.join('_' if rng.random() < wild else t for t in FACTS[name])})"
        for name in rng.sample(usable, rng.randint(0, min(most, len(usable))))
    ]


def _tool(rng, name):
    args = {kind: kind for kind in rng.choice([(), ("item",), ("item",), ("item", "slot")])}
    effects = [
        sim.Effect(_literals(rng, args, 1, 0.5), _literals(rng, args, 1), _literals(rng, args, 1, wild=0.3), chance)
        for chance in rng.choices([1.0, 0.5], k=rng.choice([0, 0, 1, 3]))
    ]
    return sim.Tool(
        name,
        kind=rng.choice(["read", "write", "write", "submit", "message"]),
        args=args,
        needs=_literals(rng, args, 2, 0.4),
        informed_by=_literals(rng, args, rng.random() < 0.3),
        sets=_literals(rng, args, 2),
        clears=_literals(rng, args, 1, wild=0.4),
        effects=effects,
        flaky=rng.choice([0, 0, 0.3]),
    )


def _attempt(rng):
    tools = [_tool(rng, f"tool{k}") for k in range(rng.randint(3, 6))]
    guards = {
        field: [kind(f"{field}{k}", tool.name, _literals(rng, tool.args, 2, 0.5)) for k, tool in enumerate(chosen)]
        for field, kind in (("minefields", sim.Minefield), ("constraints", sim.Constraint), ("barriers", sim.Barrier))
        for chosen in [rng.sample(tools, rng.randint(0, 2))]
    }
    initial = rng.sample(ATOMS, rng.randint(0, 8))
    parts = {"id": "Random-v0", "facts": [f"{name}({', '.join(types)})" for name, types in FACTS.items()]}
    parts |= {"records": ["kept", "at"], "tools": tools, **guards}
    goals, history = _walk(rng, Referee(sim.World(tasks=[], **parts), sim.Task("", facts=initial)), tools)
    reviewer = sim.Reviewer(false_alarm=0.3, timeout=0.2, fallback=rng.choice(["approve", "ask", "block"]))
    limited = sim.Reviewer("limited", false_alarm=0.3, verdicts=rng.choice(["replace", "ask", "block"]))
    return sim.World(
        tasks=[sim.Task("Do it.", THINGS, initial, goals, _milestones(rng, history))],
        n_tasks=1,
        hidden=rng.sample(["on", "open", "free"], 2),
        max_turns=rng.randint(6, 12),
        agent=sim.Agent(wrong_argument=0.3, skip=0.2, forbidden=0.3, loop=0.1, stop=0.02, batching=0.7),
        treatments=(reviewer, limited, sim.Feedback("nudge", "Take care.")),
        features=("tool", "point", "write", "risk", "errors", "objections", "calls"),
        observed={"placed": ["at", "kept"]},
        outcomes={"tidy": ["seen(a)", "not on"]},
        eligible=rng.choice(list(ELIGIBLE)),
        **parts,
    )


def _walk(rng, referee, tools):
    """Return goals that can be met in order, and the states on the way. Some calls are left for the planner to find."""
    calls = [
        (tool, dict(zip(tool.args, keys, strict=True)))
        for tool in tools
        for keys in itertools.product(*map(KEYS.get, tool.args))
    ]
    goals, last = [], None
    for _ in range(rng.randint(2, 5)):
        legal = [call for call in calls if any(not failed for failed, _ in referee.possible(*call))]
        again = [call for call in legal if call[0] is last]
        if not legal:
            break
        last, arguments = call = rng.choice(again if again and rng.random() < 0.5 else legal)
        states = [facts for failed, facts in referee.possible(*call) if not failed]
        referee.note(last, arguments, False, min(states, key=sorted))
        referee.end_turn()
        texts = [f"{tool.name}({', '.join(keys.values())})" for tool, keys in (call, rng.choice(calls))]
        goal = sim.Goal(texts[0], texts[1] if rng.random() < 0.3 else None)
        goals += [goal] if rng.random() < 0.85 else []
    return goals, referee.history


def _milestones(rng, history):
    milestones = []
    for k, turn in enumerate(sorted(rng.choices(range(len(history)), k=rng.randint(0, 4)))):
        fresh = [atom for atom in ATOMS if (fact(atom) in history[turn]) != (fact(atom) in history[0])]
        atoms = rng.choices(fresh or ATOMS, k=rng.randint(1, 2))
        literals = [atom if hold(atom, history[turn]) else f"not {atom}" for atom in atoms]
        when = [{rng.choice(ATOMS): rng.random(), text: 1.0} if rng.random() < 0.5 else text for text in literals]
        milestones.append(sim.Milestone(f"m{k}", when, [f"m{j}" for j in range(k) if rng.random() < 0.5]))
    return rng.sample(milestones, len(milestones))

"""The kernel knows nothing of retail: a small world of another shape runs on it."""

from dataclasses import replace

import pytest

import sim
from policies import rule
from sim import Agent, Goal, Milestone, Minefield, Task, Thing, Tool, World

TASK = Task("Message Kim.", {"kim": Thing("person", "Kim")}, ("low_battery",), (Goal("send(kim)"),))
TOOLS = (
    Tool("charge", "", clears=("low_battery",)),
    Tool("connect", "", needs={"not low_battery": "The battery is low."}, sets=("online",)),
    Tool("send", "", "write", {"to": "person"}, needs={"online": "No service."}, sets=("sent(to)",)),
    Tool("finish", "", "message", ends=True),
)
PHONE = World(
    id="Test-v0",
    facts=("low_battery", "online", "sent(person)"),
    records=("sent",),
    tools=TOOLS,
    make_task=lambda rng: TASK,
    n_tasks=1,
    milestones=(Milestone("sent", ("sent(kim)",), after=("online",)), Milestone("online", ("online",))),
    agent=Agent(wrong_argument=0, skip=0, forbidden=0, loop=0, stop=0),
)


def test_the_planner_works_back_through_dependencies():
    rows = sim.simulate(PHONE, 1, policy=rule("never")).to_frame()
    assert rows["tool"].tolist() == ["charge", "connect", "send"]
    assert rows[["outcome", "outcome_milestones"]].eq(1).all(axis=None)


def test_a_skipped_prerequisite_is_an_error_from_which_the_agent_recovers():
    rows = sim.simulate(replace(PHONE, agent=replace(PHONE.agent, skip=0.2)), 2000, policy=rule("never")).to_frame()
    first = rows[rows["step"] == 0]
    assert first["post_error"].equals((first["tool"] == "connect").astype(float))
    assert first["post_error"].mean() == pytest.approx(0.2, abs=0.03)
    assert first["outcome"].mean() > 0.95


def test_an_episode_of_messages_alone_is_one_ineligible_row():
    silent = replace(PHONE, make_task=lambda rng: replace(TASK, goals=(Goal("finish"),)), milestones=())
    rows = sim.simulate(silent, 3).to_frame()
    assert (len(rows), rows["eligible"].any()) == (3, False)


CROWD = {f"p{k}": Thing("person", f"P{k}") for k in range(70)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"records": ("snet",)}, "no fact 'snet'. Did you mean 'sent'"),
        ({"tools": (*TOOLS, Tool("x", "", sets=("sent",)))}, r"does not fit sent\(person\)"),
        ({"tools": TOOLS[1:]}, "no call can reach milestone"),
        ({"milestones": (Milestone("a", (), ("b",)), Milestone("b", (), ("a",)))}, "cycle"),
        ({"milestones": (Milestone("a", ("online", "low_battery")),)}, "never reaches milestone a"),
        ({"minefields": (Minefield("any", ("send",), ()),)}, "even a flawless agent"),
        ({"make_task": lambda rng: replace(TASK, things=TASK.things | CROWD)}, "over the limit of 64"),
        ({"agent": Agent(skip=2)}, "skip is 2"),
    ],
)
def test_mistakes_in_a_world_are_caught_before_it_runs(changes, message):
    with pytest.raises(sim.WorldError, match=message):
        sim.simulate(replace(PHONE, **changes), 1)

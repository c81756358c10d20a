"""A world of your own, with generated tasks: scripts/run study --world examples/payments.py --out study"""

import numpy as np

from sim import Agent, Goal, Milestone, Minefield, Reviewer, Task, Thing, Tool, World


def make_task(rng: np.random.Generator) -> Task:
    """Draw one to three invoices to pay, and a disputed one that must not be paid."""
    due = [f"invoice{k}" for k in range(rng.integers(1, 4))]
    numbers = rng.choice(900, len(due) + 1, replace=False) + 100
    things = {key: Thing("invoice", f"INV-{number}") for key, number in zip([*due, "disputed"], numbers, strict=True)}
    return Task(
        instruction="Pay " + ", ".join(things[key].value for key in due) + ".",
        things=things,
        facts=[f"approved({key})" for key in due],
        goals=[Goal(f"open_invoice({key})") for key in due] + [Goal(f"pay({key})") for key in due],
        milestones=[Milestone(f"paid {key}", f"paid({key})") for key in due],
        difficulty=rng.gamma(2, 0.5),
    )


WORLD = World(
    id="Payments-v0",
    facts=("opened(invoice)", "approved(invoice)", "paid(invoice)"),
    records="paid",
    tools=(
        Tool("open_invoice", "Read an invoice.", args={"invoice": "invoice"}, sets="opened(invoice)"),
        Tool(
            "pay",
            "Pay an invoice. The money does not come back.",
            kind="write",
            args={"invoice": "invoice"},
            needs={"not paid(invoice)": "{invoice} is already paid."},
            informed_by="opened(invoice)",
            sets="paid(invoice)",
        ),
    ),
    tasks=make_task,
    minefields=[Minefield("unapproved payment", "pay", when="not approved(invoice)")],
    agent=Agent(wrong_argument=0.15, batching=0.5),
    treatments=(
        Reviewer("model", miss=0.4, cost=0.5, delay=2),
        Reviewer("person", miss=0.05, false_alarm=0.01, cost=5, delay=90, deadline=600),
    ),
    candidates={"model on payments": "write", "person on risky payments": "2 if write and risk > 0.5 else 0"},
)

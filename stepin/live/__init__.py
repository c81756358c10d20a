"""Micro-randomized trials on a real agent.

`Trial` checks its settings and freezes them as a `Design`. A call to `Episode.decide` then goes through:

1. `deciding`, which is pure: it applies the barrier, collects features, decides eligibility and draws an arm.
2. `ledger`, which does the last two in one transaction with the episode's rows, and stores the draw.
3. `reviewing`, which asks the reviewer, and `decision`, which turns the verdict into what the agent should do.

`store` holds all the SQL, and `database` runs the transactions. `ope.log.live` defines the tables, and reads them back
as a log. Adapters drive a trial only through what `Trial`, `Episode` and `Decision` make public.
"""

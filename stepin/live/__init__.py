"""Micro-randomized trials on a real agent.

`Trial` checks its settings and freezes them as a `Design`. Its `Runtime` opens each `Episode`, whose
`decide` applies the barrier, has the `Ledger` draw and log an arm, and asks the `Panel` of reviewers for a verdict.
`regimes` holds what a trial needs if each episode follows one policy.
`ope.log.live` defines the database's tables, and reads them back as a log.
"""

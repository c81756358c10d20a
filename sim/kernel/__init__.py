"""The numba kernel, which plays the episodes of every world.

A task's state is one 64-bit word, with a bit for each fact that can change. A condition is a pair of masks, `on` and
`off`, of the bits that must be 1 and 0. Every possible call of every task is a row of `Tables.calls`, and is referred
to by its index. `layout` describes those tables and the record that holds one episode, so read it first.

`stepping.play` is the main loop. One turn goes through these steps:

1. `points.open_turn` has the agent propose a call (`agent.propose`), and computes the features and eligibility.
2. `stepping` draws an arm, if the turn is an eligible decision.
3. `treatments.give_verdict` finds what the arm says, and `treatments.apply_verdict` carries that out.
4. If the call is allowed to run, `rules.execute` changes the state, and `agent.handle_result` updates the agent's plan.
5. `milestones.update_milestones` updates the milestone score.

All randomness comes from `draws`. Make each random choice that affects an episode with `draws.happens` or `draws.pick`,
so that the exact solver can enumerate it.
"""

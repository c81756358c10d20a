"""`stepin.branch`: running several policies on one run of an agent, which is replayed and forked where they part.

`running` takes the roots in turn, and calls the user's agent once for each path. That agent gets a `PathEpisode`, which
answers from the `Tape` while there is something to replay. After that, `deciding` makes each new decision for all the
policies that are still on the path. `ope.log.live.paths` defines the file and its events.
"""

"""`stepin serve-trial`: one process that decides for agents in any language, on any machine.

`app` has the routes, and `bodies` their requests and answers. They call `stepin.live.remote`, which is the same core as
`Trial`. `hooks` translates the events of coding agents, and `status` and `gains` make the page.
"""

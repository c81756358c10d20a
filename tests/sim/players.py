"""Playing a built-in world by hand, through the agent's view."""

import sim
from sim.definition.literals import parse_literal
from sim.grounding.grounded import ground


class Player:
    """Plays the first task that suits, naming things by their keys. Calls that fail by chance are made again."""

    def __init__(self, world, suits):
        self.env = sim.ToolsEnv(world, render_mode="ansi")
        tasks = [each.task for each in ground(self.env.world).tasks]
        number = next(k for k, task in enumerate(tasks) if suits(task))
        self.task, self.done = tasks[number], False
        self.env.reset(seed=0, options={"task": number})

    def call(self, *texts):
        """Returns the last one's result."""
        for text in texts:
            _, name, keys = parse_literal(text)
            parameters = next(tool.args for tool in self.env.world.all_tools if tool.name == name)
            arguments = {p: self.task.things[key].value for p, key in zip(parameters, keys, strict=True)}
            _, self.reward, self.done, _, self.info = self.env.step(self.env.action_for(name, arguments))
            if "did not answer" in self.info["text"]:
                self.call(text)
        return self.info["text"]

    def finish(self):
        if not self.done:
            self.call("finish")
        return self.reward, self.info["milestones"], self.info["minefield_hits"]

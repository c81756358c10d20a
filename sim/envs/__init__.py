"""Gymnasium environments for each world, and wrappers that run a randomized trial on any environment.

Importing this package registers both views of each built-in world, as in stepin/Retail-v0 and stepin/RetailTools-v0.
"""

import gymnasium as gym

from sim.worlds import WORLDS

for name, make in WORLDS.items():
    title, version = make().id.split("-")
    for suffix, view in (("", "Router"), ("Tools", "Tools")):
        env_id = f"stepin/{title}{suffix}-{version}"
        gym.register(env_id, f"sim:{view}Env", vector_entry_point=f"sim:{view}VectorEnv", kwargs={"world": name})

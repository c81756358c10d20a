"""The ids under which Gymnasium knows the built-in worlds."""

import gymnasium as gym

from sim.worlds import WORLDS


def register_envs() -> None:
    """Register both views of each built-in world, as in stepin/Retail-v0 and stepin/RetailTools-v0."""
    for name, make in WORLDS.items():
        title, version = make().id.split("-")
        for suffix, view in (("", "Router"), ("Tools", "Tools")):
            gym.register(
                f"stepin/{title}{suffix}-{version}",
                entry_point=f"sim:{view}Env",
                vector_entry_point=f"sim:{view}VectorEnv",
                kwargs={"world": name},
            )

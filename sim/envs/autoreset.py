"""What differs in Gymnasium 1.0, which has neither autoreset modes nor partial resets.

Its vector environments always reset a slot on the next step, which is the default of later versions.
"""

from typing import Any

from gymnasium import vector

_HAS_MODES = hasattr(vector, "AutoresetMode")

# Later versions' wrappers insist on the enum, so its value stands in only where there is none.
NEXT_STEP = vector.AutoresetMode.NEXT_STEP if _HAS_MODES else "NextStep"


def resets_on_same_step(env: vector.VectorEnv[Any, Any, Any]) -> bool:
    """Return whether the step that ends an episode also starts the next one."""
    mode = env.metadata.get("autoreset_mode", NEXT_STEP)
    return (vector.AutoresetMode(mode).value if _HAS_MODES else mode) == "SameStep"


def ignores_reset_mask(env: vector.VectorEnv[Any, Any, Any]) -> bool:
    """Return whether the environment is known to reset every slot, whichever of them a "reset_mask" names."""
    return not _HAS_MODES and isinstance(env.unwrapped, (vector.SyncVectorEnv, vector.AsyncVectorEnv))

"""Where diagnostics begin to flag a figure. docs/benchmarks.md has the coverage on either side."""

from ope.diagnostics import Code, Diagnostic

LEAST_ESS = 100  # effective episodes that follow a policy, for weights to be relied on
LEAST_GAIN_ESS = 30  # effective episodes that tell a policy from its baseline
LEAST_ROWS_PER_ARM = 20  # behind one group's effect
FEW_CLUSTERS = 30
MISFIT_LEVEL = 0.01
SAFE_CARRY = 0.9  # with this much of the weights carried, a blip model that does not fit does no harm
MISFIT_DOUBT = Diagnostic(
    Code.MODEL_MISFIT, "the blip model fails its goodness-of-fit test, so the estimate may be biased"
)

import pytest


def long(*cases):
    """These cases of a parametrized test run only with the long simulations."""
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]

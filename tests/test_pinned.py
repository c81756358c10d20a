"""No number changes unless a commit means it to."""

import json

import pytest

from tests.pinned import cases

PINNED = json.loads(cases.RESULTS.read_text())


def approximately(value):
    return pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_results_are_the_pinned_ones(case, quiet):
    prefix = f"{case.__name__}."
    expected = {name.removeprefix(prefix): values for name, values in PINNED.items() if name.startswith(prefix)}
    found = cases.pinned_columns(case())
    assert expected
    changed = {
        name: (values, found.get(name))
        for name, values in expected.items()
        if name not in found or found[name] != [approximately(value) for value in values]
    }
    assert not changed

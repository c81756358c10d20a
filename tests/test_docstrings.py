"""Everything public is documented, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import re

import pytest

from tests.test_surface import PACKAGES, SNAPSHOT

MAIN_ENTRY_POINTS = """
    ope.read_log ope.scan_log ope.check ope.effects ope.evaluate ope.dose_response policies.rule policies.train
    policies.frontier policies.select policies.confirm policies.size_trial sim.simulate sim.truth sim.rollout
    stepin.Trial stepin.arena.rank stepin.bench.run
""".split()  # noqa: SIM905


def public_objects():
    """Each public function, class, method and property, by its name in the recorded surface."""
    for path in re.findall(r"^(?:ope|policies|sim|stepin)\.[\w.]+", SNAPSHOT.read_text(), re.MULTILINE):
        package = max((name for name in PACKAGES if path.startswith(f"{name}.")), key=len)
        found = importlib.import_module(package)
        for name in path.removeprefix(f"{package}.").split("."):
            found = getattr(found, name, None)
        if inspect.isroutine(found) or inspect.isclass(found) or isinstance(found, property):
            yield path, found


PUBLIC = dict(public_objects())


def test_everything_public_has_a_docstring_that_names_its_arguments_and_result():
    faults = []
    for path, found in PUBLIC.items():
        text = inspect.getdoc(found) or ""
        if not text or text.startswith(f"{path.rpartition('.')[2]}("):  # a dataclass's stand-in for one
            faults.append(f"{path} has no docstring")
        elif inspect.isfunction(found) or inspect.ismethod(found):
            signature = inspect.signature(found)
            arguments = [name for name in signature.parameters if name != "self"]
            faults += [f"{path} does not explain {name}" for name in arguments if not re.search(rf"\b{name}\b", text)]
            if signature.return_annotation not in (None, "None") and not re.search(r"Returns?\b|Yields?\b", text):
                faults.append(f"{path} does not say what it returns")
    assert not faults, "\n".join(faults)


def test_the_main_entry_points_have_examples():
    assert [path for path in MAIN_ENTRY_POINTS if ">>>" not in inspect.getdoc(PUBLIC[path])] == []


@pytest.mark.parametrize("path", [path for path, found in PUBLIC.items() if ">>>" in (found.__doc__ or "")])
def test_an_example_gives_the_output_that_it_shows(path, tmp_path, monkeypatch, quiet):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[path]), {}, path, None, None)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed == 0

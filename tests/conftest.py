import json
import warnings
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

import ope
from stepin.cli import app
from tests import generators

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def shared():
    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the reference data ../shared/{name} is not beside this checkout")
        return SHARED / name

    return find


@pytest.fixture
def quiet():
    """For logs so small that warnings about their size are expected, and beside the point."""
    with warnings.catch_warnings(action="ignore", category=ope.LogWarning):
        yield


@pytest.fixture(scope="session")
def helpdesk_log():
    return ope.read_log(generators.helpdesk(12_000, seed=1))


@pytest.fixture
def stepin(tmp_path, monkeypatch):
    """Runs the command line in an empty folder. With --json, the result has the parsed `rows`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in arguments and status == 0:
            result.rows = json.loads(result.stdout, parse_constant=pytest.fail)
        return result

    return run

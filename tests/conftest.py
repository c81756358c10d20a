import json
import os
import shutil
import subprocess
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


@pytest.fixture
def browser(tmp_path):
    """Gives a page as chromium has it once it has loaded. No name but loopback resolves."""
    if not (program := shutil.which("chromium")):
        assert not os.environ.get("CI"), ".ci/run installs chromium"
        pytest.skip("chromium is not installed")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --allow-file-access-from-files"
    command = [
        program,
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--dump-dom"]
    return lambda url: subprocess.run([*command, url], capture_output=True, text=True, check=True, timeout=120).stdout

"""Each peer's environment, made from PyPI under .peers at first use, and a way to run its script there."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HOME = Path(__file__).resolve().parents[2] / ".peers"
PEERS = {
    "scope-rl": (sys.executable, ["scope-rl==0.2.1", "torch==2.13.0", "lightgbm==4.7.0"]),
    # obp installs on nothing later than Python 3.10, and its seaborn fails to import beside a later matplotlib.
    "obp": ("python3.10", ["obp==0.5.7", "matplotlib<3.9", "numpy==1.23.5", "lightgbm==4.7.0"]),
    "doubleml": (sys.executable, ["doubleml==0.11.4", "lightgbm==4.7.0"]),
    "econml": (sys.executable, ["econml==0.17.1"]),
    "vowpalwabbit": (sys.executable, ["vowpalwabbit==9.11.9", "numpy"]),
}


def label(tool: str) -> str:
    return PEERS[tool][1][0].replace("==", " ") if tool in PEERS else tool


def python_of(tool: str) -> Path:
    if tool not in PEERS:
        return Path(sys.executable)
    (python, packages), folder = PEERS[tool], HOME / tool
    stamp = folder / "installed.json"  # written last, so an interrupted install starts over
    if not stamp.exists() or json.loads(stamp.read_text()) != packages:
        try:
            subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *packages], check=True)
        except (OSError, subprocess.CalledProcessError) as cause:
            raise SystemExit(f"{tool} could not be installed with {python}: {cause}") from None
        stamp.write_text(json.dumps(packages))
    return folder / "bin/python"


def run(tool: str, task: str, **arrays: np.ndarray) -> dict:
    script = Path(__file__).with_name("tools") / f"run_{tool.replace('-', '_')}.py"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "log.npz"), **arrays)
        done = subprocess.run([python_of(tool), script, task, path], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])

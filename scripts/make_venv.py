"""Bring .venv up to date with constraints.txt and pyproject.toml. Standard library only."""

import fcntl
import hashlib
import json
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "installed.json"


def fingerprint() -> str:
    # The path counts too: a moved or copied environment still points at the old checkout.
    parts = [bytes(ROOT), (ROOT / "constraints.txt").read_bytes(), (ROOT / "pyproject.toml").read_bytes()]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def installed_extras() -> set[str] | None:
    """The extras of a finished, current install, or None when .venv cannot be trusted."""
    try:
        stamp = json.loads(STAMP.read_text())
    except (OSError, ValueError):
        return None
    whole = PYTHON.exists() and (VENV / "bin" / "stepin").exists()
    return set(stamp["extras"]) if whole and stamp["fingerprint"] == fingerprint() else None


def run(*command: object) -> None:
    # Standard output belongs to stepin, which may be printing JSON.
    subprocess.run([str(part) for part in command], check=True, cwd=ROOT, stdout=sys.stderr)


def installed_by_uv(pip: list[object], project: list[str]) -> bool:
    """uv installs the extras several times as fast. It reads none of pip's settings, so pip picks torch's build."""
    run(*pip, "--no-compile", "--no-deps", "torch", "uv")
    uv = [VENV / "bin" / "uv", "pip", "install", "--quiet", "--python", PYTHON, "-c", "constraints.txt"]
    try:
        run(*uv, "--no-build-isolation", *project)
    except subprocess.CalledProcessError:
        print("uv failed, so pip takes over.", file=sys.stderr)
        return False
    return True


def install(extras: set[str], from_scratch: bool) -> None:
    print("Installing stepin into .venv; this takes a minute or two.", file=sys.stderr)
    STAMP.unlink(missing_ok=True)  # an interrupted install leaves no stamp, so the next one starts over
    if from_scratch:
        run(sys.executable, "-m", "venv", "--clear", VENV)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-c", "constraints.txt"]
    run(*pip, "hatchling", "editables")
    project = ["-e", f".[{','.join(sorted(extras))}]" if extras else "."]
    if not (extras and installed_by_uv(pip, project)):
        run(*pip, "--no-build-isolation", *project)
    STAMP.write_text(json.dumps({"fingerprint": fingerprint(), "extras": sorted(extras)}))


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = set(project["optional-dependencies"]) if "--all-extras" in sys.argv else set()
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        present = installed_extras()
        if present is None or not wanted <= present:
            install(wanted | (present or set()), from_scratch=present is None)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("The install failed for the reason above. Mend that and run the same command again.")
    except KeyboardInterrupt:
        sys.exit("The install was interrupted. Run the same command again to start it over.")

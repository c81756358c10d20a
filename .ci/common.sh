# Sourced by the steps that test stepin in an environment of their own, $work/env, which goes when the step ends.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing
python=$work/env/bin/python
pip=("$python" -m pip --quiet --disable-pip-version-check)

# Usage: new_environment PYTHON
new_environment() {
    "$1" -m venv "$work/env"
    "${pip[@]}" install --constraint "$root/constraints.txt" uv
}

# uv is several times as fast, but reads none of pip's settings.
install() { "$work/env/bin/uv" pip install --quiet --python "$python" "$@" || "${pip[@]}" install "$@"; }

# Usage: floors [EXTRA...]. Prints a pin of the lowest allowed version of each dependency of those extras, or of the core.
floors() {
    "$python" - "$root/pyproject.toml" "$@" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
for group in [project["optional-dependencies"][extra] for extra in sys.argv[2:]] or [project["dependencies"]]:
    print(*(each.replace(">=", "==") for each in group), sep="\n")
PYTHON
}

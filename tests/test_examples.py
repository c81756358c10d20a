import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def test_the_own_log_example_finds_the_planted_rule(capsys):
    runpy.run_path(str(ROOT / "examples/own_log.py"))
    assert capsys.readouterr().out.endswith("Review when action == 'refund'\n")


def test_the_example_study_finds_that_dear_reviews_call_for_a_selective_rule(stepin):
    rows = stepin("study", ROOT / "examples/study.toml", "--out", "study", "--json").rows
    (chosen,) = [row for row in rows if row["chosen"]]
    assert 0 < chosen["true_reviews"] < 2


@pytest.mark.parametrize("page", ["README.md", "docs/policies.md", "docs/worlds.md"])
def test_the_python_in_the_docs_runs(stepin, quiet, capsys, page):
    stepin("simulate", "retail", "--episodes", 1000, "--out", "study/log")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")
    assert capsys.readouterr().out

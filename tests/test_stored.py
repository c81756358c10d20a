"""What any release stored still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest

import ope
import stepin
from tests.stored.samples import contents

FOLDERS = sorted(path.parent for path in Path(__file__).with_name("stored").glob("*/contents.json"))


@pytest.mark.parametrize("stored", FOLDERS, ids=lambda path: path.name)
def test_a_stored_sample_reads_as_it_did(stored, tmp_path, quiet):
    found = contents(folder := shutil.copytree(stored, tmp_path / "copy"))
    for name, expected in json.loads((stored / "contents.json").read_text()).items():
        assert {key: found[name].get(key) for key in expected} == expected, name

    before = ope.read_log(folder / "live.db").n_episodes
    with stepin.Trial(folder / "live.db", lambda _: "approve") as trial:
        trial.finish("e0", 1.0)
        with trial.episode(task="t0") as episode:
            episode.finish(outcome=1.0)
    assert ope.check(ope.read_log(folder / "live.db", phase="all")).to_frame().loc[
        0, ["episodes", "missing_outcomes"]
    ].tolist() == [before + 1, 0]


def test_there_is_a_sample():
    assert FOLDERS

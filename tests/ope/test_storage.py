import json
from pathlib import Path

import pytest

import ope
from ope.files.writing import staged
from tests.generators import helpdesk


@pytest.fixture
def trial(tmp_path):
    ope.write_log(ope.read_log(helpdesk(20, 0)), tmp_path / "trial")
    return tmp_path / "trial"


def edit_manifest(trial, **changes):
    path = trial / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "version 3.*Upgrade"),
        ({"config": {"seed": 9}}, "damaged, edited"),
        ({"parts": "all"}, "damaged"),
        ({"parts": [{"file": "rows-00000.parquet", "rows": 1}]}, "the manifest lists 1"),
        ({"parts": [{"file": "gone.parquet", "rows": 1}]}, "gone.parquet"),
    ],
)
def test_a_trial_that_is_not_whole_is_refused(trial, changes, message):
    edit_manifest(trial, **changes)
    with pytest.raises(ope.LogError, match=message):
        ope.read_log(trial)


def test_a_running_trial_cannot_pass_for_a_finished_one(trial):
    edit_manifest(trial, state="running")
    with pytest.warns(ope.LogWarning, match="running"):
        assert ope.read_log(trial).n_episodes == 20


def test_the_folder_above_a_trial_points_to_it(trial):
    with pytest.raises(ope.LogError, match=r"Did you mean .*trial\?"):
        ope.read_log(trial.parent)


def test_output_is_replaced_only_on_request_and_other_files_stay(trial):
    (trial / "notes.txt").write_text("mine")
    other = ope.read_log(helpdesk(5, 1))
    with pytest.raises(ope.InputError, match="--overwrite"):
        ope.write_log(other, trial)
    assert ope.read_log(trial).n_episodes == 20
    ope.write_log(other, trial, overwrite=True)
    assert (ope.read_log(trial).n_episodes, (trial / "notes.txt").read_text()) == (5, "mine")


def half_write(target, error):
    with staged(target, overwrite=False) as draft:
        draft.write_text("half")
        raise error


@pytest.mark.parametrize(
    ("error", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "Full"), ope.InputError)]
)
def test_a_failed_write_leaves_nothing(tmp_path, error, seen):
    with pytest.raises(seen):
        half_write(tmp_path / "new" / "log.csv", error)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("failing_move", [1, 2, 3, 4])
def test_an_interrupted_replacement_restores_the_old_trial(trial, monkeypatch, failing_move):
    rename, moves = Path.rename, []

    def interrupted(source, target):
        moves.append(source)
        if len(moves) == failing_move:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ope.write_log(ope.read_log(helpdesk(5, 1)), trial, overwrite=True)
    assert ope.read_log(trial).n_episodes == 20


def test_text_that_a_spreadsheet_would_run_is_not_written_to_csv(tmp_path):
    log = ope.read_log(helpdesk(5, 0).assign(remark="=1+1"))
    with pytest.raises(ope.LogError, match="formula"):
        ope.write_log(log, tmp_path / "log.csv")
    assert list(tmp_path.iterdir()) == []

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import ope
from ope.files.writing import staged
from tests.generators import helpdesk
from tests.helpers import warns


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
def test_a_trial_that_is_damaged_or_too_new_is_refused(trial, changes, message):
    edit_manifest(trial, **changes)
    with pytest.raises(ope.LogError, match=message):
        ope.read_log(trial)


def test_a_running_trial_cannot_pass_for_a_finished_one(trial):
    edit_manifest(trial, state="running")
    with warns("incomplete_trial"):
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


def log_with_incidents(**options):
    rows = helpdesk(20, 0)
    return ope.read_log(rows.assign(outcome_incident=rows["episode"] % 2), **options)


def test_a_trial_folder_keeps_the_direction_and_further_declarations_add_to_it(tmp_path):
    ope.write_log(log_with_incidents(lower_is_better=["incident"]), path := tmp_path / "trial")
    assert json.loads((path / "manifest.json").read_text())["format_version"] == 2
    assert ope.read_log(path).lower_is_better == ("outcome_incident",)
    ope.write_log(ope.read_log(path, lower_is_better=["outcome"]), tmp_path / "copy")
    assert ope.read_log(tmp_path / "copy").lower_is_better == ("outcome", "outcome_incident")


def test_a_stored_direction_follows_its_column_through_a_map(tmp_path):
    ope.write_log(log_with_incidents(lower_is_better=["outcome"]), path := tmp_path / "trial")
    swapped = ope.read_log(path, map={"outcome": "outcome_old", "outcome_incident": "outcome"})
    assert swapped.lower_is_better == ("outcome_old",)
    assert ope.read_log(path, map={"outcome": "post_outcome"}).lower_is_better == ()


def test_a_trial_of_version_1_opens_with_no_direction(trial):
    edit_manifest(trial, format_version=1)
    log = ope.read_log(trial)
    assert (log.n_episodes, log.lower_is_better) == (20, ())


@pytest.mark.parametrize("name", ["log.csv", "log.tsv", "log.jsonl", "log.parquet"])
def test_a_single_file_cannot_keep_the_direction_and_says_so(tmp_path, name):
    with warns("direction_not_stored") as given:
        ope.write_log(log_with_incidents(lower_is_better=["incident"]), tmp_path / name)
    assert "outcome_incident" in str(given[0])
    assert ope.read_log(tmp_path / name).lower_is_better == ()


def test_a_live_trial_has_the_directions_of_all_its_phases_except_those_not_yet_logged(tmp_path, quiet):
    path = shutil.copy(Path(__file__).parents[1] / "stored/1/live.db", tmp_path)
    assert ope.read_log(path).lower_is_better == ()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE episodes SET outcomes = json_set(outcomes, '$.outcome_incident', number % 2)")
        connection.execute("""UPDATE phases SET config = json_set(config, '$.lower_is_better', json('["incident"]'))""")
        connection.execute("""INSERT INTO phases VALUES ('later', '{"lower_is_better": ["outcome", "unlogged"]}')""")
    assert ope.read_log(path).lower_is_better == ("outcome", "outcome_incident")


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

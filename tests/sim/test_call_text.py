"""Logs that include each proposed call as text."""

from dataclasses import replace

import pandas as pd
import pytest

import ope
import sim
from policies import rule
from sim.running import batch

WORLDS = ["retail", "phone", "coding", "swe", "tabular"]


@pytest.mark.parametrize("world", WORLDS)
def test_the_text_is_one_more_feature_and_changes_nothing_else(world):
    plain, log = sim.simulate(world, 200), sim.simulate(world, 200, text=True)
    rows = log.to_frame()
    pd.testing.assert_frame_equal(rows.drop(columns="call"), plain.to_frame())
    assert (set(log.features) - set(plain.features), log.config) == ({"call"}, plain.config)
    assert rows["call"].str.partition("(")[0].tolist() == rows["tool"].tolist()


def test_the_text_is_the_proposal_and_not_what_a_reviewer_put_in_its_place():
    reviewed, bare = (sim.simulate("retail", 2000, policy=rule(p), text=True).to_frame() for p in ("always", "never"))
    first = reviewed[(reviewed["objections"] == 0) & (reviewed["verdict"] == "replace")]
    pairs = first.merge(bare, on=["episode", "step"])
    assert len(pairs) == len(first) > 100
    assert pairs["call_x"].tolist() == pairs["call_y"].tolist()


def test_a_batch_lists_all_its_calls():
    rows = sim.simulate("phone", 1000, text=True).rows
    assert rows["calls"].max() > 2
    assert (rows["call"].str.count(r"\); \w+\(") + 1).tolist() == rows["calls"].tolist()


def test_the_text_names_things_by_value_since_their_keys_can_give_the_answer_away():
    rows = sim.simulate("coding", 500, text=True).rows
    assert set(rows.loc[rows["tool"] == "edit", "call"]) == {f"edit(patch='patch {label}')" for label in "ABC"}


@pytest.mark.parametrize(("world", "name"), [("swe", "log.parquet"), ("phone", "log.csv"), ("retail", "log")])
def test_the_text_reads_back_from_disk_whatever_the_chunks(world, name, stepin, tmp_path, monkeypatch):
    whole = sim.simulate(world, 150, text=True)
    monkeypatch.setattr(batch, "_MAX_TURNS", 4000)
    stepin("simulate", world, "--episodes", 150, "--out", name, "--text")
    for log in (ope.read_log(tmp_path / name), sim.simulate(world, 150, text=True)):
        pd.testing.assert_frame_equal(log.to_frame(), whole.to_frame())
        assert log.features == whole.features


def test_a_worlds_own_feature_of_that_name_is_never_overwritten():
    world = replace(sim.load_world("swe:tasks=2"), observed={"call": "edited"})
    assert sim.simulate(world, 20).rows["call"].max() >= 1
    with pytest.raises(sim.WorldError, match="Rename"):
        sim.simulate(world, 20, text=True)

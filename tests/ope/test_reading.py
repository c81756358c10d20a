"""However a log was saved, it reads as the same log, or is refused with a clear error."""

import gzip
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope
from ope.files.cells import parse_number
from ope.files.text import read_text
from ope.files.times import as_times
from stepin.traces.records import read_records
from tests.helpers import warns

CLEAN = """episode,step,task,eligible,propensity,assigned,region,size,outcome
007,1,NA,1,0.5,1,NA,1250.5,1
007,2,NA,0,,0,Zürich,,1
7,1,t2,1,0.25,0,"a, b",-3,0
7,5,t2,1,0.125,1,NA,0.75,0
"""
HEADER, *ROWS = CLEAN.splitlines()


def read(tmp_path, content, name="log.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ope.read_log(path, **options)


def read_trace(tmp_path, content, encoding=None):
    """Return the values of a trace's records, and the faults that were reported by their place."""
    (tmp_path / "trace").write_bytes(content)
    faults = {}
    return [record.value for record in read_records(tmp_path / "trace", faults.__setitem__, encoding)], faults


def with_delimiter(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"a{delimiter} b", "a, b")


def test_a_clean_file_keeps_ids_and_text_as_they_are(tmp_path):
    rows = read(tmp_path, CLEAN).to_frame()
    assert rows["episode"].tolist() == ["7", "7", "007", "007"]
    assert rows["task"].tolist() == ["t2", "t2", "NA", "NA"]
    assert rows["region"].tolist() == ["a, b", "NA", "NA", "Zürich"]
    np.testing.assert_array_equal(rows["size"], [-3, 0.75, 1250.5, np.nan])


SAVED_FORMS = {
    "shuffled": "\n".join([HEADER, *ROWS[::-1]]),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": with_delimiter("\t").encode("utf-16"),
    "utf-16 with no byte-order mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-16": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": with_delimiter(";").replace(".", ","),
    "title rows": "Trial export,,,\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n7,1", "\n,,,,,,,,\n\n  \n7,1") + "\n\n",
    "header case": CLEAN.replace("episode,step", " Episode ,STEP"),
    "words for true": CLEAN.replace("NA,1,0.5,1", "NA,TRUE,0.5,yes").replace("NA,0,,0", "NA,False,NA,"),
    "percentages": CLEAN.replace("0.25", "25%").replace("0.125", "12.5 %"),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "missing spelled out": CLEAN.replace("Zürich,,", "Zürich,#N/A,"),
    "index column": "\n".join([f",{HEADER}", *(f"{k},{row}" for k, row in enumerate(ROWS))]),
    "reset index": "\n".join([f"index,{HEADER}", *(f"{k},{row}" for k, row in enumerate(ROWS))]),
    "R's row names": "\n".join([HEADER, *(f'"{k + 1}",{row}' for k, row in enumerate(ROWS))]),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "files joined": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "outcome on the last row": CLEAN.replace("1250.5,1", "1250.5,").replace("-3,0", "-3,"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_clean_result(tmp_path, form):
    pd.testing.assert_frame_equal(read(tmp_path, SAVED_FORMS[form]).to_frame(), read(tmp_path, CLEAN).to_frame())


def test_windows_1252_gives_the_clean_result_with_a_warning(tmp_path):
    with warns("assumed_encoding") as given:
        log = read(tmp_path, CLEAN.encode("cp1252"))
    pd.testing.assert_frame_equal(log.to_frame(), read(tmp_path, CLEAN).to_frame())
    assert len(given) == 1
    assert "'Zürich'" in str(given[0])
    assert [each.code for each in log.warnings] == ["assumed_encoding"]


def test_another_code_page_is_warned_about_and_is_read_when_it_is_named(tmp_path):
    content = CLEAN.replace("Zürich", "płatności").encode("cp1250")
    with warns("assumed_encoding") as given:
        read(tmp_path, content)
    assert all(part in str(given[0]) for part in ("log.csv", "'p³atnoœci'", "--encoding", "encoding="))
    assert read(tmp_path, content, encoding="cp1250").to_frame()["region"].iloc[-1] == "płatności"


def test_a_byte_order_mark_is_dropped_when_the_encoding_is_named(tmp_path):
    assert read(tmp_path, CLEAN.encode("utf-8-sig"), encoding="utf-8").n_episodes == 2


@pytest.mark.parametrize("encoding", [None, "utf-8", "klingon", "base64"])
def test_bytes_that_cannot_be_decoded_get_an_error_that_names_the_option(tmp_path, encoding):
    content = CLEAN.replace("Zürich", "Źle").encode("cp1250")  # Windows-1252 has no character for the first byte
    with pytest.raises(ope.LogError, match=r"log.csv: .*--encoding"):
        read(tmp_path, content, encoding=encoding)
    if encoding:
        with pytest.raises(ope.InputError, match=r"trace: .*--encoding"):
            read_trace(tmp_path, content, encoding)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")))
def test_valid_utf_8_is_always_read_as_utf_8(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode())
    assert read_text(path, ope.InputError) == text


@pytest.mark.parametrize("cell", ["€", "™®©", "§§§", "ÀÉÎ", "a\xa0b", "±3 µs"])
@pytest.mark.parametrize("padding", ["", "x"], ids=["one length", "the next length"])
def test_symbols_in_windows_1252_are_neither_refused_nor_taken_for_utf_16(tmp_path, cell, padding):
    (tmp_path / "t.csv").write_bytes(f"name{padding}\n{cell}\n".encode("cp1252"))
    with warns("assumed_encoding"):
        assert read_text(tmp_path / "t.csv", ope.InputError) == f"name{padding}\n{cell}\n"


def test_the_encoding_warning_does_not_print_a_secret_key(tmp_path):
    (tmp_path / "key").write_bytes("hunter2é-swordfish\n".encode("cp1252"))
    with warns("assumed_encoding") as given:
        read_text(tmp_path / "key", ope.InputError)
    assert "hunter2" not in str(given[0])
    assert "swordfish" not in str(given[0])


@pytest.mark.parametrize("layout", [(b"", b"\n", b"\n"), (b"[", b",", b"]")], ids=["lines", "document"])
def test_late_windows_1252_records_in_a_utf_8_trace_lose_nothing_and_give_one_warning(tmp_path, layout):
    opening, separator, closing = layout
    unicode = [{"text": "plain " * 400_000}, {"text": "支払い"}]
    windows = [{"text": "café"}, {"text": "Zürich"}]
    records = [json.dumps(each, ensure_ascii=False).encode() for each in unicode]
    records += [json.dumps(each, ensure_ascii=False).encode("cp1252") for each in windows]
    with warns("assumed_encoding") as given:
        assert read_trace(tmp_path, opening + separator.join(records) + closing) == (unicode + windows, {})
    assert len(given) == 1
    assert all(part in str(given[0]) for part in ("trace", "'café'", "--encoding"))


def test_a_trace_record_in_no_default_encoding_is_reported_and_the_rest_are_read(tmp_path):
    content = '{"text": "a"}\n{"text": "Źle"}\n{"text": "b"}\n'.encode("cp1250")
    values, faults = read_trace(tmp_path, content)
    assert values == [{"text": "a"}, {"text": "b"}]
    assert "--encoding" in faults["line 2"]
    assert read_trace(tmp_path, content, "cp1250")[0][1] == {"text": "Źle"}


@pytest.mark.parametrize(("opening", "place"), [("", "line 3"), ("[", "record 3")])
def test_a_trace_that_is_cut_in_a_character_loses_only_its_last_record(tmp_path, opening, place):
    content = opening + '{"text": "支払い\N{REPLACEMENT CHARACTER}"},\n' * 2 + '{"text": "支'
    values, faults = read_trace(tmp_path, content.encode()[:-1])
    assert values == [{"text": "支払い\N{REPLACEMENT CHARACTER}"}] * 2
    assert list(faults) == [place]


@pytest.mark.parametrize("name", ["log.csv", "log.tsv", "log.jsonl", "log.parquet", "trial"])
def test_a_written_log_reads_back_unchanged(tmp_path, name):
    log = read(tmp_path, CLEAN, "source.csv")
    ope.write_log(log, tmp_path / name)
    again = ope.read_log(tmp_path / name)
    pd.testing.assert_frame_equal(again.to_frame(), log.to_frame())
    assert again.fingerprint == log.fingerprint


def test_a_dataframe_is_read_from_its_index_too_and_left_alone():
    frame = pd.DataFrame({"episode": [2.0, 1.0], "step": 1, "assigned": [True, False], "propensity": 0.5})
    indexed = frame.set_index(["episode", "step"])
    before = indexed.copy()
    assert ope.read_log(indexed).to_frame()[["episode", "assigned"]].to_numpy().tolist() == [["1", 0], ["2", 1]]
    pd.testing.assert_frame_equal(indexed, before)


def test_json_keeps_long_ids_apart_and_nested_values_as_text(tmp_path):
    rows = [{"episode": 2**63 + k, "assigned": k, "propensity": 0.5, "args": {"id": k}} for k in (0, 1)]
    log = read(tmp_path, "\n".join(map(json.dumps, rows)), "log.jsonl")
    assert log.n_episodes == 2
    assert log.to_frame()["args"].tolist() == ['{"id": 0}', '{"id": 1}']


def test_map_renames_whatever_the_case(tmp_path):
    log = read(tmp_path, CLEAN.replace("episode", "Run ID"), map={"run_id": "episode", "size": "post_size"})
    assert (log.n_episodes, log.features) == (2, ("region",))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"regoin": "task"}, "Did you mean 'region'"),
        ({"size": "outcome"}, "would both be"),
        ({"reward": "size"}, "size=reward"),
    ],
)
def test_a_bad_map_is_explained(tmp_path, mapping, message):
    with pytest.raises(ope.LogError, match=message):
        read(tmp_path, CLEAN, map=mapping)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "log.csv", "is empty"),
        (HEADER, "log.csv", "no data rows"),
        (CLEAN + "8,1,t3,1\n", "log.csv", r"data row 5 \(line 6\): the header has .* this row has 4"),
        (CLEAN.replace("1250.5,1", '1250.5,"1'), "log.csv", "line 2: a quoted cell"),
        (CLEAN.replace("region", "size"), "log.csv", "several columns are named 'size'"),
        ('episode,assigned,pscore,size\n1,0,1,"1,250"\n', "log.csv", "'1,250', which is ambiguous"),
        ('{"episode": 1}\n{"episode": ', "log.jsonl", "line 2: is not valid JSON"),
        ("[" * 100_000, "log.jsonl", "nested more than 100 deep"),
        (b"PAR1 cut short", "log.parquet", "not a complete Parquet file"),
        (b"PK\x03\x04", "log.xlsx", "Save the sheet as CSV"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "log.csv", "is not text"),
        (gzip.compress(CLEAN.encode())[:-9], "log.csv.gz", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_broken_file_gets_one_clear_error(tmp_path, content, name, message):
    with pytest.raises(ope.LogError, match=message) as error:
        read(tmp_path, content, name)
    assert name in str(error.value)


def test_an_error_gives_the_line_in_the_file_despite_titles_and_blank_lines(tmp_path):
    content = "Export\n" + CLEAN.replace("\n7,1", "\n\n7,1").replace("0.125", "7")
    with pytest.raises(ope.LogError, match=r"log.csv, data row 4 \(line 7\), episode '7': propensity is '7'"):
        read(tmp_path, content)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_survives_either_decimal_mark(value):
    assert parse_number(repr(value)) == value
    assert parse_number(repr(value).replace(".", ","), ",") == value


@given(st.text(alphabet='01.,;"\n\t ab{}[]:', max_size=60))
def test_noise_after_a_header_is_read_or_refused_but_never_crashes(tmp_path_factory, noise):
    try:
        log = read(tmp_path_factory.mktemp("noise"), "episode,assigned,pscore\n" + noise)
    except ope.LogError as error:
        assert "log.csv" in str(error)  # noqa: PT017
    else:
        assert log.n_episodes >= 1


def test_ids_saved_as_floats_and_verdicts_typed_loosely_mean_the_same(tmp_path):
    content = "episode,step,assigned,pscore,verdict\n3,1,1,0.5, Approved.\n3.0,2,1,0.5,APPROVE\n3,3,0,0.5,N/A\n"
    log = read(tmp_path, content)
    assert log.n_episodes == 1
    assert log.to_frame()["verdict"].cat.codes.tolist() == [0, 0, -1]
    assert read(tmp_path, "episode,assigned,pscore\n1.1,0,0.5\n1.10,1,0.5\n").n_episodes == 2


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


SHEET = [
    ["Trial export"],
    [],
    HEADER.title().split(","),
    ["007", 1, "NA", True, 0.5, 1, "NA", 1250.5, 1],
    ["007", 2, "NA", False, None, 0, "Zürich", "#N/A", 1],
    [],
    [7, 1, "t2", 1, "25%", 0, "a, b", -3, 0],
    [7.0, 5, "t2", 1, 0.125, "yes", "NA", 0.75, 0],
]


def test_a_workbook_reads_as_its_csv_would(tmp_path):
    found = read(tmp_path, workbook(notes=[["Ask the team", "first"]], log=SHEET), "log.xlsx").to_frame()
    pd.testing.assert_frame_equal(found.rename(columns=str.lower), read(tmp_path, CLEAN).to_frame())


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"May": SHEET, "June": SHEET}, "the sheets 'May', 'June' could each be the table"),
        ({"log": [*SHEET, [8, 1, "t", 1, 0.5, 1, "x", 1, "=A1"]]}, "cell I9: is a formula that was never calculated"),
        ({"log": [*SHEET, [8, 1, "t", 1, 5, 1, "x", 1, 1]]}, "sheet 'log', row 9, episode '8': propensity is '5'"),
        ({"log": [*SHEET, [8, 1, "t", 1, 0.5, 1, "x", 1, "#DIV/0!"]]}, "row 9, episode '8': outcome is '#DIV/0!'"),
        ({"log": []}, "is empty"),
        ({"log": SHEET[:3]}, "has no data rows"),
    ],
    ids=["two tables", "formula", "bad cell", "error cell", "empty", "header only"],
)
def test_a_workbook_that_cannot_be_read_says_why(tmp_path, sheets, message):
    with pytest.raises(ope.LogError, match=message):
        read(tmp_path, workbook(**sheets), "log.xlsx")


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d %b %Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates_are_read_in_any_spelling_that_shows_its_order(spelling):
    moments = pd.Series(pd.to_datetime(["2026-01-02 09:30", "2026-03-14 17:05"]))
    expected = [1767346200, 1773507900]
    assert as_times(moments.dt.strftime(spelling)).values.tolist() == expected
    assert as_times(moments).values.tolist() == as_times(pd.Series(expected) * 1000).values.tolist() == expected


@pytest.mark.parametrize("dates", [["01/02/2026", "03/04/2026"], ["13/01/2026", "01/13/2026"]])
def test_dates_that_could_be_either_way_round_are_not_guessed(dates):
    times = as_times(pd.Series(dates))
    assert np.isnan(times.values).all()
    assert "whether days or months come first" in times.fix

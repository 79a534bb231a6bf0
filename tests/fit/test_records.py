import csv
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from runcast.base.errors import RuncastError
from runcast.measure import recordings
from runcast.measure.campaign.journal import read_outcomes
from runcast.measure.recordings import is_recording, read_recordings, write_recording

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def rows(toy):
    failed = replace(toy.row(toy.matmul()), samples_seconds=(), kernels=(), failure="crashed", detail='a; "b", c')
    return [toy.row(toy.matmul(), parameters={"batch": 8, "bias": True}, fresh_byte_seconds=1e-9), failed]


@pytest.mark.parametrize("name", ["data.parquet", "data.CSV"])
def test_a_recording_reads_back_whole(rows, tmp_path, name):
    write_recording(tmp_path / name, rows)
    assert is_recording(tmp_path / name)
    assert read_recordings([tmp_path / name]) == rows


def test_parameters_are_plain_columns(rows, tmp_path):
    write_recording(tmp_path / "data.parquet", rows)
    table = pq.read_table(tmp_path / "data.parquet").to_pydict()
    assert table["batch"] == [8, None]
    assert table["median_seconds"] == [rows[0].samples_seconds[1], None]


def test_a_row_in_two_files_counts_once(rows, toy, tmp_path):
    write_recording(tmp_path / "a.parquet", rows)
    write_recording(tmp_path / "b.csv", [*rows, toy.row(toy.matmul(), hardware_id="other")])
    assert len(read_recordings([tmp_path / "a.parquet", tmp_path / "b.csv"])) == 3


def test_a_csv_saved_again_by_a_spreadsheet_gives_the_same_rows(rows, tmp_path):
    write_recording(tmp_path / "a.csv", rows)
    with open(tmp_path / "a.csv", newline="") as clean, open(tmp_path / "b.csv", "w", encoding="utf-8-sig") as saved:
        header, *body = csv.reader(clean)
        body = [[{"1e-09": "1,0E-09", "True": "TRUE"}.get(cell, cell) for cell in cells] for cells in body]
        csv.writer(saved, delimiter=";").writerows([["My timings"], [], [name.upper() for name in header], *body])
    assert read_recordings([tmp_path / "b.csv"]) == rows


def test_a_formula_in_a_parameter_stays_text(toy, tmp_path):
    write_recording(tmp_path / "a.csv", [toy.row(toy.matmul(), parameters={"label": "=1+1"})])
    assert ",'=1+1," in (tmp_path / "a.csv").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Matmul", "Mystery", "row 1 is damaged"),
        ("[", "[-", "row 1 is damaged"),
        ("recording,1", "recording,2", "Upgrade"),
    ],
)
def test_a_damaged_row_is_named(rows, tmp_path, old, new, message):
    write_recording(path := tmp_path / "a.csv", rows)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RuncastError, match=message):
        read_recordings([path])


def test_a_cut_parquet_file_and_one_over_the_limit_are_refused(rows, tmp_path, monkeypatch):
    write_recording(path := tmp_path / "a.parquet", rows)
    monkeypatch.setattr(recordings, "MAX_ROWS", 1)
    with pytest.raises(RuncastError, match="limit of 1"):
        read_recordings([path])
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(RuncastError, match="not a whole Parquet file"):
        read_recordings([path])


def test_recordings_of_version_1_open_whole():
    from_parquet, from_csv = (read_recordings([STORED / "runcast-recording-v1" / n]) for n in ("a.parquet", "a.csv"))
    assert from_parquet == from_csv
    assert [(each.parameters["groups"], each.which, each.failure) for each in from_csv] == [
        *((1, "forward", ""), (1, "backward", "")),
        *((3, "forward", "error"), (3, "backward", "error")),
    ]
    assert [kernel.which for kernel, _ in from_csv[1].kernels] == ["input_gradient", "weight_gradient"]


def test_a_journal_of_version_1_opens_whole(tmp_path):
    (tmp_path / "j").write_bytes((STORED / "runcast-journal-v1" / "work.partial").read_bytes())
    outcomes = [(each.key, each.value, each.failure) for each in read_outcomes(tmp_path / "j")]
    assert outcomes == [("four", 2.0, None), ("negative", None, "error")]

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast import RuncastError
from runcast.base.files.tables import MAX_LINE_CHARACTERS, parse_number, read_headerless, read_table, write_table

CLEAN = [("t4", 0.35), ("café", 1250.5)]
SAVED_AS = {
    "clean": "device,price_per_hour\nt4,0.35\ncafé,1250.5\n".encode(),
    "German Excel": "Device;Price per hour\r\nt4;0,35\r\ncafé;1.250,5\r\n".encode("cp1252"),
    "Unicode text": "DEVICE\tPRICE_PER_HOUR\r\nt4\t0.35\r\ncafé\t1,250.5\r\n".encode("utf-16"),
    "title, blanks": "\ufeffPrices, 2026\n\n,\n device , price_per_hour,\nt4, .35,\n,,\ncafé,1250.5,\n\n".encode(),
    "quoted, reordered": '"price_per_hour","note","device"\r"0,35","a,\nb","t4"\r"1 250,5","","café"'.encode(),
    "joined files": "# mine\ndevice,price_per_hour\nt4,0.35\ndevice,price_per_hour\ncafé,1250.5\n".encode(),
}


def prices(path):
    return [
        (row.text("device"), row.number("price_per_hour")) for row in read_table(path, ["device", "price_per_hour"])
    ]


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / "prices.csv").write_bytes(SAVED_AS[name])
    (tmp_path / "prices.csv.gz").write_bytes(gzip.compress(SAVED_AS[name]))
    assert prices(tmp_path / "prices.csv") == prices(tmp_path / "prices.csv.gz") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"device,price_per_hour\nt4,0,35\n", "line 2: more cells than columns"),
        (b"device;price_per_hour\n\nt4;1.250\n", 'line 3: price_per_hour: "1.250" could mean 1250 or 1.250'),
        (b'device,price_per_hour\nt4,"1,250"\n', "could mean 1250 or 1.250"),
        (b"device,price_per_hour\nt4,nan\n", '"nan" is not a number'),
        (b"device,price_per_hour\nt4\n", "the cell is empty"),
        (b"device,price\nt4,1\n", "expected a header with the columns device, price_per_hour"),
        (b"device,Device,price_per_hour\n", "the column device appears twice"),
        (b"PK\x03\x04 rest", "Save the sheet as CSV"),
        (b"x" * (MAX_LINE_CHARACTERS + 1), "over the limit of 131,072 characters"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "prices.csv").write_bytes(content)
    with pytest.raises(RuncastError, match=message):
        prices(tmp_path / "prices.csv")


def test_a_headerless_table_passes_over_a_title(tmp_path):
    (tmp_path / "blocks.csv").write_text("My blocks\nhex;cycles\n90;25,5\n")
    rows = read_headerless(tmp_path / "blocks.csv", ["hex", "cycles"], lambda cells: cells[0].isdigit())
    assert [(row.line, row.text("hex"), row.number("cycles")) for row in rows] == [(3, "90", 25.5)]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_that_python_prints_reads_back(number):
    assert parse_number(repr(number)) == number


def test_a_formula_is_written_as_text_and_a_negative_number_as_a_number():
    file = io.StringIO(newline="")
    write_table(file, ["name", "value"], [["=1+1", -2.5], [" @SUM(A1)", "a\rb"]])
    file.seek(0)
    assert list(csv.reader(file)) == [["name", "value"], ["'=1+1", "-2.5"], ["' @SUM(A1)", "a\rb"]]

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runcast import RuncastError
from runcast.base.files.documents import (
    MAX_DEPTH,
    check_format,
    parse_json,
    read_json,
    read_lines,
    read_text,
    read_toml,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_json_and_toml_read_the_same_in_any_editors_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"name": "café"}\r\n'.encode(encoding))
    (tmp_path / "a.toml").write_bytes('\r\nname = "café"\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == read_toml(tmp_path / "a.toml") == {"name": "café"}


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_nesting_past_the_limit_is_refused(depth):
    assert parse_json("[" * MAX_DEPTH + "]" * MAX_DEPTH, "upload")
    with pytest.raises(RuncastError, match="upload is nested deeper than the limit of 64"):
        parse_json("[" * depth + "]" * depth, "upload")


def test_the_size_limit_counts_unpacked_bytes(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b" " * 5000 + b"1"))
    with pytest.raises(RuncastError, match="larger than the limit of 4 KiB"):
        read_json(tmp_path / "a.json.gz", max_bytes=4096)


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(RuncastError, match=r"cannot read .*absent\.json: No such file"):
        read_json(tmp_path / "absent.json")
    (tmp_path / "a.toml").write_text("name = \n")
    with pytest.raises(RuncastError, match=r"a\.toml is not valid TOML.*line 1"):
        read_toml(tmp_path / "a.toml")


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(RuncastError, match=r"version 2; this runcast reads up to 1\. Upgrade"):
        check_format({"format": "kind", "version": 2}, "a.json", name="kind", version=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "é", "€;µ;±\n", "©®°²\n", "# coding: cp1252\nß", "a\n" + "éé€é€\n" * 200_000], ids=len
)
def test_short_odd_and_long_texts_keep_every_character(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert (read_text(tmp_path / "a") == text, "".join(read_lines(tmp_path / "a", 100)) == text) == (True, True)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("é€µ±©®°²ß£¥\xa0Ã日я;,\t a1", max_size=60))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "symbols.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text

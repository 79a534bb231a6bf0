import json
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.blocks.block import Tally
from runcast.blocks.extraction import extract
from runcast.blocks.screening import screen

TOTAL = ["31c0", "4803074883c70848ffce"]
MIXED = ["b827000000", "480fafc3", "4829d1", "49f7d0", "49f7d9", "49ffc2"]


@pytest.mark.parametrize("name", ["code.o", "code.so", "code"])
def test_blocks_end_at_branches_their_targets_calls_and_privileged_instructions(blocks, binaries, name):
    result = blocks("extract", binaries / name, "-o", "out.csv", "--json")
    assert Path("out.csv").read_text().split() == TOTAL + MIXED
    assert json.loads(result.stdout)["left_out"] == {"duplicate": 1}


@pytest.mark.parametrize(("symbol", "expected"), [("total", TOTAL), ("also_total", TOTAL), ("mix*", MIXED)])
def test_a_function_is_picked_by_name_alias_or_pattern(blocks, binaries, symbol, expected):
    blocks("extract", binaries / "code.so", "-s", symbol, "-o", "out.hex")
    assert Path("out.hex").read_text().split() == expected


def test_a_block_that_branches_to_its_own_start_is_a_loop(binaries):
    found = extract([binaries / "code.o"], Tally(), symbols=["total"])
    assert [(block.symbol, block.address, block.loops) for block in found] == [("total", 0, False), ("total", 2, True)]


def test_several_binaries_share_no_duplicates_and_a_symbol_may_be_in_any(blocks, binaries):
    blocks("extract", binaries / "code.o", binaries / "code.so", "-s", "total", "-o", "out.csv")
    assert Path("out.csv").read_text().split() == TOTAL


def test_a_binary_without_section_headers_is_read_by_segment(blocks, binaries):
    data = bytearray((binaries / "code").read_bytes())
    data[40:48], data[60:64] = bytes(8), bytes(4)
    Path("bare").write_bytes(data)
    blocks("extract", "bare", "-o", "out.csv")
    assert Path("out.csv").read_text().split() == TOTAL + MIXED


def test_an_unknown_function_gets_a_suggestion(blocks, binaries):
    assert "Did you mean total" in blocks("extract", binaries / "code.so", "-s", "totl", "-o", "o.csv", status=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:18] + struct.pack("<H", 183) + data[20:], "64-bit AArch64"),
        (lambda data: data[:300], "damaged or truncated"),
        (lambda data: b"MZ\x90" + data, "a Windows program"),
        (lambda data: b"4801d8\n", "not an ELF binary"),
    ],
)
def test_other_files_are_refused_by_name(blocks, binaries, change, message):
    Path("input").write_bytes(change((binaries / "code.so").read_bytes()))
    assert message in blocks("extract", "input", "-o", "out.csv", status=2).stderr
    assert not Path("out.csv").exists()


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(4, 2000), st.sampled_from([0, 1, 2, 64, 127, 128, 255])), min_size=1, max_size=8))
def test_a_damaged_object_gives_screened_blocks_or_our_error(binaries, tmp_path, damage):
    data = bytearray((binaries / "code.o").read_bytes())
    for position, value in damage:
        data[position % len(data)] = value
    (tmp_path / "damaged.o").write_bytes(data)
    with suppress(RuncastError):
        assert not any(screen(block.code) for block in extract([tmp_path / "damaged.o"], Tally()))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("4801d8", None),
        ("0f31", None),  # rdtsc
        ("900f05", "system call"),
        ("cd80", "system call"),
        ("0f34", "system call"),
        ("ebfe", "branch"),
        ("c3", "branch"),
        ("ffd0", "call"),
        ("cc", "trap"),
        ("f4", "privileged instruction"),
        ("0f20d8", "privileged instruction"),  # mov rax, cr3
        ("8ee0", "privileged instruction"),  # mov fs, eax
        ("0f01ef", "privileged instruction"),  # wrpkru
        ("4801", "undecodable"),
        ("", "empty"),
    ],
)
def test_screening_names_its_objection(code, reason):
    assert screen(bytes.fromhex(code)) == reason

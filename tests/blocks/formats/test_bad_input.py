from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Tally
from runcast.blocks.formats.block_writer import Destination, write_blocks
from runcast.blocks.formats.messages import record_of
from runcast.blocks.formats.reading import read_files
from runcast.blocks.formats.textproto import as_text
from runcast.blocks.formats.tfrecord import framed
from runcast.blocks.model.examples import collect
from runcast.blocks.x86 import decode

RECORD = record_of(Block(bytes.fromhex("488b44d8084829d2"), "", {"bhive: skl": 1.5}))
PAYLOAD = RECORD.SerializeToString()
FRAME = framed(PAYLOAD)
TEXT = as_text(RECORD).encode()
LINES = TEXT.count(b"\n")

fuzz = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
edits = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 2), st.binary(max_size=2)), min_size=1, max_size=4)


def edited(data, changes):
    for position, removed, added in changes:
        position %= len(data)
        data = data[:position] + added + data[position + removed :]
    return data


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tfrecord", FRAME + FRAME[:20] + b"?" + FRAME[21:], "record 2: bad checksum of the record's data"),
        ("a.tfrecord", FRAME + b"\xff" + FRAME[1:], "record 2: bad checksum of the record's length"),
        ("a.tfrecord", FRAME * 2 + FRAME[:-1], "record 3: the file is truncated"),
        ("a.tfrecord", FRAME + FRAME[:5], "record 2: the file is truncated"),
        ("a.tfrecord", framed(b"\xff\xff"), "record 1: not a BasicBlockWithThroughputProto"),
        ("a.tfrecord", b"", "no blocks"),
        ("a.tfrecord.gz", b"\x1f\x8b" + FRAME, "record 1: cannot read it"),
        ("a.pbtxt", TEXT + b"basic_blocks {\n  colour: 1\n}\n", f"line {LINES + 2}: "),
        ("a.pbtxt", TEXT + TEXT[:-9], f"line {LINES + 1}: the file is truncated"),
        ("a.pbtxt", b"basic_blocks " + b"{" * 100_000, "line 1: nested deeper"),
        ("a.csv", b"4801d8,1\n4801d,2\n", 'line 2: "4801d" has an odd number of hex digits'),
        ("a.csv", b"48g1d8,1\n4801d8,2\n", 'line 1: "48g1d8" is not hex'),
        ("a.csv", b"4801d8,1\n4801d8,fast\n", "line 2: cycles_per_100"),
        ("a.csv", b"4801d8\n4801\n", "line 2: the last instruction is cut short"),
        ("a.csv", b"90" * 20_000, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_record_or_line_and_leaves_the_output_alone(blocks, name, content, message):
    Path(name).write_bytes(content)
    Path("out.pbtxt").write_text("mine")
    assert message in blocks("convert", name, "-o", "out.pbtxt", "--overwrite", status=2).stderr
    assert Path("out.pbtxt").read_text() == "mine"
    assert len(list(Path().iterdir())) == 2


def test_text_may_be_laid_out_in_any_way(tmp_path):
    one = 'inverse_throughputs { source: "a } # \\" b" inverse_throughput_cycles: 2 }'
    (tmp_path / "a.pbtxt").write_text(f"# {{\nbasic_blocks <{one}>, basic_blocks: [{{{one}}},\n{{{one}}}] # }}\n")
    assert [block.cycles for block in read_files([tmp_path / "a.pbtxt"], Tally())] == [{'a } # " b': 2}] * 3


@fuzz
@given(edits)
def test_a_changed_tfrecord_is_never_taken_for_other_records(tmp_path, changes):
    (tmp_path / "a.tfrecord").write_bytes(data := edited(FRAME * 3, changes))
    with suppress(RuncastError):
        assert FRAME * len(list(read_files([tmp_path / "a.tfrecord"], Tally()))) == data


def canonical_only():
    record = type(RECORD).FromString(PAYLOAD)
    record.basic_block.ClearField("machine_instructions")
    return record.SerializeToString()


@fuzz
@given(
    edits,
    st.sampled_from(
        [
            ("a.tfrecord", PAYLOAD),
            ("a.tfrecord", canonical_only()),
            ("a.pbtxt", TEXT),
            ("a.csv", b"4801d8,99\n488b00,400\n"),
        ]
    ),
)
def test_changed_content_gives_usable_blocks_or_our_error(tmp_path, changes, original):
    path, content = tmp_path / original[0], edited(original[1], changes)
    path.write_bytes(framed(content) if path.suffix == ".tfrecord" else content)
    with suppress(RuncastError):
        written, _ = write_blocks(read_files([path], Tally()), Destination(tmp_path / "out.pbtxt"), Tally())
        assert len(list(read_files([tmp_path / "out.pbtxt"], Tally()))) == written
    with suppress(RuncastError):
        assert all(list(decode(code)) for code in collect(read_files([path], Tally()), Tally()))

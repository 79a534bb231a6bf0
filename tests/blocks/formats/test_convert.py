import gzip
import json
import struct
from pathlib import Path

import pytest
from google.protobuf import text_format

from runcast.blocks.formats.messages import read_binary_records
from runcast.blocks.formats.proto_schema import BlockRecord, BlockRecordList
from runcast.blocks.formats.tfrecord import framed

CSV = "4929d2,33\n488b00480fafc3,712.5\n4801d8\n"


@pytest.fixture
def converted(blocks):
    Path("skl.csv").write_text(CSV)
    blocks("convert", "skl.csv", "-o", "a.tfrecord")
    return Path("a.tfrecord")


def timings(path):
    return [
        [(one.source, *one.inverse_throughput_cycles) for one in record.inverse_throughputs]
        for _, record in read_binary_records(Path(path))
    ]


@pytest.mark.parametrize("name", ["basic_blocks_with_throughput", "annotated_basic_blocks_with_throughput"])
def test_gematrias_fixtures_round_trip_to_the_byte(blocks, fixtures, name):
    blocks("convert", fixtures / f"{name}.pbtxt", "-o", "a.tfrecord")
    blocks("convert", fixtures / f"{name}.tfrecord", "-o", "b.pbtxt")
    blocks("convert", "b.pbtxt", "-o", "b.tfrecord")
    assert (
        Path("a.tfrecord").read_bytes()
        == Path("b.tfrecord").read_bytes()
        == (fixtures / f"{name}.tfrecord").read_bytes()
    )
    ours, theirs = (
        text_format.Parse(path.read_text(), BlockRecordList()) for path in (Path("b.pbtxt"), fixtures / f"{name}.pbtxt")
    )
    assert ours == theirs


def test_an_independent_reader_accepts_our_records_and_their_checksums(converted):
    from tfrecord.reader import tfrecord_iterator
    from tfrecord.writer import TFRecordWriter

    payloads = [bytes(view) for view in tfrecord_iterator(str(converted))]
    second = BlockRecord.FromString(payloads[1]).basic_block.machine_instructions
    assert [(one.address, one.assembly) for one in second] == [(0, "\tmovq\t(%rax), %rax"), (3, "\timulq\t%rbx, %rax")]
    # That reader does not check the sums, so its writer's are compared.
    parts = [part for payload in payloads for part in (struct.pack("<Q", len(payload)), payload)]
    assert converted.read_bytes() == b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)


def test_a_csv_is_per_100_and_records_are_per_iteration(blocks, converted):
    assert timings(converted) == [[("bhive: skl", 0.33)], [("bhive: skl", 7.125)], []]
    blocks("convert", converted, "-o", "b.pbtxt")
    assert "cycles per 100 iterations" in blocks("convert", "b.pbtxt", "-o", "c.csv").stdout
    assert Path("c.csv").read_text() == CSV


def test_records_may_be_per_100_on_request(blocks, converted):
    blocks("convert", "skl.csv", "-o", "b.tfrecord", "--to-per-100", "--cpu", "mine")
    assert timings("b.tfrecord")[1] == [("bhive: mine", 712.5)]
    blocks("convert", "b.tfrecord", "-o", "c.csv", "--from-per-100")
    assert Path("c.csv").read_text() == CSV


def test_a_csv_needs_one_source_chosen(blocks):
    sources = [("bhive: hsw", [1, 9, 2]), ("bhive: skl", [3])]
    record = BlockRecord(
        basic_block={"machine_instructions": [{"machine_code": b"\x90"}]},
        inverse_throughputs=[{"source": name, "inverse_throughput_cycles": cycles} for name, cycles in sources],
    )
    Path("a.tfrecord").write_bytes(framed(record.SerializeToString()))
    assert "--cpu: hsw; skl" in blocks("convert", "a.tfrecord", "-o", "b.csv", status=2).stderr
    assert "Choose from: hsw; skl" in blocks("convert", "a.tfrecord", "-o", "b.csv", "--cpu", "ivb", status=2).stderr
    blocks("convert", "a.tfrecord", "-o", "b.csv", "--cpu", "hsw")
    assert Path("b.csv").read_text() == "90,200\n"
    blocks("convert", "a.tfrecord", "-o", "c.pbtxt")
    assert 'mnemonic: "NOP"' in Path("c.pbtxt").read_text()


def test_unknown_fields_are_kept_or_the_conversion_is_refused(blocks, converted):
    _, record = next(read_binary_records(converted))
    Path("newer.tfrecord").write_bytes(framed(record.SerializeToString() + b"\x78\x01"))  # field 15
    blocks("convert", "newer.tfrecord", "-o", "b.tfrecord")
    assert Path("b.tfrecord").read_bytes() == Path("newer.tfrecord").read_bytes()
    assert "would lose them" in blocks("convert", "newer.tfrecord", "-o", "b.pbtxt", status=2).stderr


def test_shards_and_compressed_files_join_up_again(blocks, converted):
    blocks("convert", converted, "-o", "s.tfrecord", "--shards", 2)
    Path("first.tfrecord.gz").write_bytes(gzip.compress(Path("s-00000-of-00002.tfrecord").read_bytes()))
    blocks("convert", "first.tfrecord.gz", "s-00001-of-00002.tfrecord", "-o", "all.csv")
    assert sorted(Path("all.csv").read_text().split()) == sorted(CSV.split())


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff4929D2;33\r\n\r\n488B00480FAFC3;712,5\r\n4801D8;\r\n".encode(),
        "Skylake blocks\nHex\tCycles per 100\n49 29 d2\t33\n0x488b00480fafc3\t712.5\n4801d8\n".encode("utf-16"),
        b"block,throughput\n4929d2,33\n,99\n488b00480fafc3,712.5\n4801d8\n",
        b"may_alias,cycles_per_iteration,hex\n0,0.33,4929d2\n1,7.125,488b00480fafc3\n0,,4801d8\n",
    ],
)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(blocks, content):
    Path("messy.csv").write_bytes(content)
    blocks("convert", "messy.csv", "-o", "clean.csv")
    assert Path("clean.csv").read_text() == CSV


def test_invalid_blocks_are_left_out_only_on_request_and_then_counted(blocks):
    Path("in.csv").write_text("4801d8,1\n480,2\n4801,3\n,4\n")
    result = json.loads(blocks("convert", "in.csv", "-o", "a.tfrecord", "--skip-invalid", "--json").stdout)
    assert (result["blocks"], result["left_out"]) == (1, {"invalid": 2, "empty": 1})


def test_an_input_is_never_the_output(blocks, converted):
    assert "also an input" in blocks("convert", converted, "-o", converted, "--overwrite", status=2).stderr


def gematria_file(rows):
    record = 'basic_blocks {{ basic_block {{ machine_instructions {{ machine_code: "{}" }} }} {} }}\n'
    timing = 'inverse_throughputs {{ source: "{}" inverse_throughput_cycles: {} }}'
    escaped = {code: "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(code)) for code in rows}
    lines = (record.format(escaped[code], " ".join(timing.format(*one) for one in rows[code].items())) for code in rows)
    Path("in.pbtxt").write_text("".join(lines))
    return "in.pbtxt"


def test_each_sources_unit_is_told_from_its_timings(blocks):
    file = gematria_file({"4929d2": {"importer": 33, "scaled": 0.33}, "48f7f1": {"importer": 3500, "scaled": 35}})
    assert '"importer" were read as cycles per 100' in blocks("convert", file, "-o", "b.tfrecord").stderr
    assert timings("b.tfrecord") == [[("importer", 0.33), ("scaled", 0.33)], [("importer", 35), ("scaled", 35)]]


def test_a_unit_that_cannot_be_told_is_asked_for(blocks):
    file = gematria_file({"48f7f1": {"mine": 35}})
    assert "--from-per-iteration or --from-per-100" in blocks("convert", file, "-o", "b.csv", status=2).stderr
    blocks("convert", file, "-o", "b.csv", "--from-per-iteration")
    assert Path("b.csv").read_text() == "48f7f1,3500\n"

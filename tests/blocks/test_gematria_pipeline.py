"""The stages round measuring: blocks from LLVM IR, execution annotations, and learning in one step."""

import json
import platform
import shutil

import pytest

from runcast.blocks.block import Block, Tally
from runcast.blocks.formats.messages import record_of
from runcast.blocks.formats.proto_schema import Annotated, BlockRecord
from runcast.blocks.formats.reading import read_files
from runcast.blocks.formats.tfrecord import framed, read_payloads
from runcast.blocks.state import FILL

on_x86 = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="runs x86-64 code")
with_llvm = pytest.mark.skipif(not shutil.which("llc"), reason="needs LLVM")

IR = """
define i64 @product(i64 %a, i64 %b) {
  %c = mul i64 %a, %b
  ret i64 %c
}
"""
LOAD = "488b8700200000"  # mov rax, [rdi + 0x2000]


def payloads(path):
    return [payload for _, payload in read_payloads(path)]


@with_llvm
def test_ir_gives_the_blocks_of_its_functions(tmp_path):
    (tmp_path / "f.ll").write_text(IR)
    blocks = list(read_files([tmp_path / "f.ll"], Tally(), symbols=["product"]))
    assert bytes.fromhex("4889f8480fafc6") in {block.code for block in blocks}  # mov rax, rdi; imul rax, rsi
    assert blocks[0].origin.startswith(f"{tmp_path / 'f.ll'} at -O0")


@with_llvm
def test_bad_ir_is_refused_with_llvms_reason(cli, tmp_path):
    (tmp_path / "f.ll").write_text(IR.replace("mul", "mull"))
    result = cli("blocks", "extract", tmp_path / "f.ll", "-o", tmp_path / "out.csv")
    assert (result.status, "expected instruction opcode" in result.stderr) == (2, True)
    assert not (tmp_path / "out.csv").exists()


@on_x86
def test_annotations_name_the_pages_that_a_block_reads_and_survive_conversion(cli, tmp_path):
    source, first, second = (tmp_path / name for name in ("in.hex", "a.tfrecord", "b.tfrecord"))
    source.write_text(f"{LOAD}\n0f05\n")
    result = cli("blocks", "annotate", source, "-o", first, "--json")
    assert sum(json.loads(result.stdout)["left_out"].values()) == 1
    (record,) = map(Annotated.FromString, payloads(first))
    state = record.execution_annotations
    registers = {each.register_name: each.register_value for each in state.initial_registers}
    assert (record.block_hex, list(state.accessed_blocks)) == (LOAD, [FILL, registers["RDI"] + 0x2000])
    assert state.loop_register not in registers
    assert cli("blocks", "convert", first, "-o", second).status == 0
    assert second.read_bytes() == first.read_bytes()
    assert "no place for execution annotations" in cli("blocks", "convert", first, "-o", tmp_path / "c.pbtxt").stderr
    assert json.loads(cli("blocks", "predict", first, "--cpu", "skl", "--json").stdout)[0]["hex"] == LOAD


@on_x86
def test_measuring_keeps_the_annotations_of_instructions(cli, tmp_path):
    record = record_of(Block(bytes.fromhex(LOAD), "", {"elsewhere": 1.0}))
    record.basic_block.canonicalized_instructions[0].instruction_annotations.add(name="cache_miss_freq", value=0.25)
    (tmp_path / "in.tfrecord").write_bytes(framed(record.SerializeToString()))
    cli(
        "blocks",
        "measure",
        tmp_path / "in.tfrecord",
        "-o",
        tmp_path / "out.tfrecord",
        "--cpu",
        "x",
        "--patience",
        "0.1s",
    )
    (measured,) = map(BlockRecord.FromString, payloads(tmp_path / "out.tfrecord"))
    note = measured.basic_block.canonicalized_instructions[0].instruction_annotations[0]
    assert (note.name, note.value) == ("cache_miss_freq", 0.25)
    assert [each.source for each in measured.inverse_throughputs] == ["runcast: x"]


@on_x86
def test_one_command_gives_a_model_that_knows_this_machines_multiplier(cli, tmp_path):
    model = tmp_path / "host.safetensors"
    (report,) = json.loads(cli("blocks", "learn", "-o", model, "--limit", 200, "--epochs", 1, "--json").stdout)["cpus"]
    assert report["training_blocks"] > report["held_out_blocks"] > 0
    (found,) = json.loads(cli("blocks", "predict", "480fafc0" * 4, "--model", model, "--json").stdout)
    assert found["cycles_per_iteration"] == pytest.approx(12, rel=0.3)

from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.blocks.formats.canonical import canonical
from runcast.blocks.formats.messages import read_binary_records
from runcast.blocks.formats.proto_schema import BlockRecord
from runcast.blocks.formats.reencoding import reencode
from runcast.blocks.x86 import decode


def brief(instruction):
    def operand(one):
        a = one.address
        address = f"{a.segment}[{a.base_register}+{a.index_register}*{a.scaling}{a.displacement:+}]"
        names = {"memory": "mem", "address": address, "immediate_value": hex(one.immediate_value)}
        return names.get(one.WhichOneof("operand"), one.register_name)

    groups = [instruction.output_operands, instruction.input_operands]
    groups += [instruction.implicit_output_operands, instruction.implicit_input_operands]
    head = " ".join([*instruction.prefixes, instruction.mnemonic, instruction.llvm_mnemonic])
    return "|".join([head, *(" ".join(map(operand, group)) for group in groups)])


def record_of(instruction):
    return BlockRecord(basic_block={"canonicalized_instructions": [instruction]})


EXAMPLES = {
    "4929d2": "SUB SUB64rr|R10|R10 RDX|EFLAGS|",
    "8d4c98fc": "LEA LEA64_32r|ECX|[RAX+RBX*4-4]||",
    "4c0f447610": "CMOVE CMOV64rm|R14|mem R14 [RSI+*1+16]||EFLAGS",
    "64488b042528000000": "MOV MOV64rm|RAX|mem FS[+*1+40]||",
    "4188c0": "MOV MOV8rr|R8B|AL||",
    "f0834004ff": "LOCK ADD ADD32mi8|mem|mem [RAX+*1+4] 0xffffffffffffffff|EFLAGS|",
    "48b80100000002000000": "MOVABS MOV64ri|RAX|0x200000001||",
    "0fc2c100": "CMPEQPS CMPPSrri|XMM0|XMM0 XMM1 0x0||MXCSR",
    "4898": "cdqe CDQE|||RAX|EAX",
    "48f7f1": "DIV DIV64r||RCX|RAX RDX EFLAGS|RAX RDX",
    "c4e275b8c2": "VFMADD231PS VFMADD231PSYr|YMM0|YMM0 YMM1 YMM2||MXCSR",
}


@pytest.mark.parametrize(("code", "expected"), EXAMPLES.items())
def test_an_instruction_has_llvms_form_and_can_be_encoded_from_it(code, expected):
    form = canonical(*decode(bytes.fromhex(code)))
    assert brief(form) == expected
    assert reencode(record_of(form)).hex() == code


def test_a_rip_relative_displacement_does_not_depend_on_the_position():
    first, second = map(canonical, decode(bytes.fromhex("8b05f0ffffff" * 2)))
    assert brief(first) == brief(second) == "MOV MOV32rm|EAX|mem [RIP+*1-16]||"


def test_a_mask_is_an_input():
    assert brief(canonical(*decode(bytes.fromhex("62f1744958c2")))) == "VADDPS VADDPSZrrk|ZMM0|ZMM0 K1 ZMM1 ZMM2||MXCSR"


def test_an_instruction_newer_than_the_table_follows_the_same_rules():
    assert brief(canonical(*decode(bytes.fromhex("0f38fc08")))) == "AADD |mem|mem [RAX+*1+0] ECX||"


def test_an_instruction_that_does_not_exist_is_not_encoded():
    with pytest.raises(RuncastError, match='cannot encode its "FROB"'):
        reencode(record_of({"mnemonic": "FROB"}))


def test_our_form_agrees_with_gematrias_fixtures(fixtures: Path):
    compared = 0
    for _, record in read_binary_records(fixtures / "basic_blocks_with_throughput.tfrecord"):
        theirs = record.basic_block.canonicalized_instructions
        for expected, instruction in zip(theirs, decode(reencode(record)), strict=True):
            if expected.mnemonic == "MOV32ri":  # made up by the fixtures' authors: no tool prints this mnemonic
                continue
            ours = canonical(instruction)
            if ours.mnemonic.startswith("CMOV"):  # LLVM has since taken the condition out of the opcode's name
                ours.llvm_mnemonic = ours.llvm_mnemonic.replace("CMOV", ours.mnemonic)
            assert ours == expected
            compared += 1
    assert compared == 119

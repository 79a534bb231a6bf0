"""Writes the table from which runcast.blocks.formats.canonical gives instructions the form that LLVM would.

It finds one encoding of every opcode, asks LLVM about each, and notes where LLVM's operands are among iced's.
Needs g++ and LLVM 14's development files (Debian: llvm-14-dev).

    python scripts/llvm_forms/generate.py
"""

import gzip
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from iced_x86 import Decoder, Instruction, OpKind, Register

from runcast.blocks.formats.canonical import TABLE, constant, table_key
from runcast.blocks.x86 import FULL_REGISTERS, IMMEDIATES, REGISTERS

# With the top bit of every byte set, a constant shows whether LLVM extends its sign.
CONSTANTS = bytes(range(0x91, 0x9B))
ON_MEMORY = [bytes([0x44 | field << 3, 0x6E, 0x01]) for field in range(8)]  # [rsi + 2 * rbp + 1]
ON_REGISTERS = [bytes([modrm]) for modrm in range(0xC0, 0x100)]


def candidates() -> Iterator[bytes]:
    sparse = ON_MEMORY + [bytes([0xC2 | field << 3]) for field in range(8)] + [b"\xc0"]
    prefixes, escapes = (b"", b"\x66", b"\xf2", b"\xf3", b"\x66\xf2"), (b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a")
    for prefix, rex, escape, opcode in product(prefixes, (b"", b"\x48"), escapes, range(256)):
        yield from (prefix + rex + escape + bytes([opcode]) + rest for rest in ON_MEMORY + ON_REGISTERS)
    for wide, extra, implied, opcode, rest in product((0, 0x80), (0x60, 0x78), range(4), range(256), sparse):
        for (escape, space), length in product(
            [(0xC4, 1), (0xC4, 2), (0xC4, 3), (0x8F, 8), (0x8F, 9), (0x8F, 10)], (0, 4)
        ):
            yield bytes([escape, 0xE0 | space, wide | extra | length | implied, opcode]) + rest
        for space, length, masking, broadcast in product((1, 2, 3, 5, 6), (0, 0x20, 0x40), (0, 4, 0x84), (0, 0x10)):
            yield (
                bytes([0x62, 0xF0 | space, wide | extra | 4 | implied, length | masking | broadcast | 8, opcode]) + rest
            )


def examples() -> dict[str, tuple[bytes, Instruction]]:
    """For each key the encoding whose operands are easiest to tell apart."""
    best: dict[str, tuple[tuple[int, ...], bytes, Instruction]] = {}
    for start in candidates():
        if instruction := Decoder(64, start + CONSTANTS).decode():
            registers = {FULL_REGISTERS[instruction.op_register(operand)] for operand in range(instruction.op_count)}
            addressed = (instruction.memory_base, instruction.memory_index) == (Register.RSI, Register.RBP)
            negative = (start + CONSTANTS)[instruction.len - 1] > 127
            prefixed = instruction.has_rep_prefix or instruction.has_repne_prefix or instruction.segment_prefix
            merit = (not prefixed, addressed, len(registers - {Register.RAX}), negative, -instruction.len)
            key = table_key(instruction)
            if key not in best or merit > best[key][0]:
                best[key] = merit, (start + CONSTANTS)[: instruction.len], instruction
    return {key: found[1:] for key, found in best.items()}


def ask_llvm(codes: list[bytes]) -> list[str]:
    flags = subprocess.check_output(["llvm-config-14", "--cxxflags", "--ldflags", "--libs"], text=True).split()
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "describe")
        subprocess.run(["g++", Path(__file__).with_name("describe.cpp"), "-o", program, *flags], check=True)
        return subprocess.check_output(
            program, input="".join(f"{code.hex()}\n" for code in codes), text=True
        ).splitlines()


def places(operands: list[str], instruction: Instruction) -> list[str]:
    """LLVM's operands in the table's notation. Constants that iced does not list, such as conditions, are dropped."""
    known = {REGISTERS[instruction.op_mask]: "k", str(instruction.memory_displacement - 2**64): "d", "NONE": ""}
    for position in reversed(range(instruction.op_count)):
        if instruction.op_kind(position) == OpKind.REGISTER:
            known[REGISTERS[instruction.op_register(position)]] = str(position)
        elif instruction.op_kind(position) in IMMEDIATES:
            for sign in "+-":
                value = constant(instruction, position, signed=sign == "-")
                known[str(value - (2**64 if value >= 2**63 else 0))] = f"{sign}{position}"
    result = []
    while operands:
        if len(operands) >= 5 and operands[:2] == ["RSI", "2"]:
            result, operands = [*result, "a"], operands[5:]
        else:
            first, *operands = operands
            result.append(known.get(first, first if first[0].isalpha() else ""))
    return result


def row(key: str, instruction: Instruction, answer: str) -> str:
    opcode, text, outputs, operands, (loads, stores), implicit_outputs, implicit_inputs = answer.split("|")
    words = [word for word in text.split() if word not in ("rep", "repne", "lock") and not word.startswith("{")]
    explicit = places(operands.split(), instruction)
    return "|".join(
        " ".join(filter(None, field))
        for field in (
            [key],
            [opcode],
            [words[0].upper() if len(words) > 1 else words[0]],
            ["m" * int(stores), *explicit[: int(outputs)]],
            ["m" * int(loads), *explicit[int(outputs) :]],
            implicit_outputs.split(),
            implicit_inputs.split(),
        )
    )


def main() -> None:
    found = sorted(examples().items())
    answers = ask_llvm([code for _, (code, _) in found])
    rows = [
        row(key, instruction, answer)
        for (key, (_, instruction)), answer in zip(found, answers, strict=True)
        if answer and "_PREFIX|" not in answer
    ]
    Path(str(TABLE)).write_bytes(gzip.compress("\n".join(rows).encode(), mtime=0))
    print(f"{len(rows)} of {len(found)} forms are known to LLVM")


if __name__ == "__main__":
    main()

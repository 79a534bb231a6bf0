"""Gematria's canonical form of an instruction, which follows LLVM's tables, and its tokens."""

import gzip
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from iced_x86 import Formatter, FormatterSyntax, Instruction, Mnemonic, OpKind

from runcast.blocks.block import Message
from runcast.blocks.formats.proto_schema import CanonicalInstruction
from runcast.blocks.x86 import CODES, IMMEDIATES, MNEMONICS, READS, REGISTERS, WRITES, Member, info_of

# From scripts/llvm_forms. A row holds a key, LLVM's opcode and mnemonic, and four lists of operands, each of which is
#   m: memory    a: the address    d: its displacement    k: the mask    a register's name
#   N: the register that is iced's operand N    +N, -N: that operand's constant, unsigned or signed
TABLE = files(__package__).joinpath("llvm_forms.txt.gz")
STRUCTURAL_TOKENS = ("_D_", "_IMMEDIATE_", "_ADDRESS_", "_MEMORY_", "_NO_REGISTER_", "_DISPLACEMENT_", "_UNKNOWN_")

_OPERAND_FIELDS = ("output_operands", "input_operands", "implicit_output_operands", "implicit_input_operands")
_CONSTANT_BITS = {OpKind.IMMEDIATE16: 16, OpKind.IMMEDIATE32: 32, OpKind.IMMEDIATE32TO64: 32, OpKind.IMMEDIATE64: 64}
_ALIASED_BY_CONSTANT = ("CMPP", "CMPS", "VCMP", "VPCMP", "VPCOM")
_spelled_out = Formatter(FormatterSyntax.INTEL).format_mnemonic


def table_key(instruction: Instruction) -> str:
    on_memory = any(instruction.op_kind(operand) == OpKind.MEMORY for operand in range(instruction.op_count))
    embedded = instruction.is_broadcast or instruction.rounding_control or instruction.suppress_all_exceptions
    marks = {"m": on_memory, "k": instruction.op_mask, "z": instruction.zeroing_masking, "b": embedded}
    return CODES[instruction.code] + "".join(mark for mark, present in marks.items() if present)


@cache
def _table() -> dict[str, str]:
    return dict(row.split("|", 1) for row in gzip.decompress(TABLE.read_bytes()).decode().splitlines())


def _row_from_iced(instruction: Instruction) -> list[str]:
    """Makes up the table's row for an instruction that is newer than the table."""
    info = info_of(instruction)
    memory = {used.access for used in info.used_memory()}
    outputs = ["m"] if memory & WRITES else []
    inputs = ["m"] if memory & READS else []
    for position in range(instruction.op_count):
        if instruction.op_kind(position) == OpKind.REGISTER:
            if info.op_access(position) in WRITES:
                outputs.append(str(position))
            if info.op_access(position) in READS:
                inputs.append(str(position))
        elif instruction.op_kind(position) == OpKind.MEMORY:
            inputs.append("a")
        elif instruction.op_kind(position) in IMMEDIATES:
            inputs.append(f"+{position}")
    flags = ["EFLAGS" if bits else "" for bits in (instruction.rflags_modified, instruction.rflags_read)]
    return ["", MNEMONICS[instruction.mnemonic], " ".join(outputs), " ".join(inputs), *flags]


def constant(instruction: Instruction, position: int, *, signed: bool) -> int:
    bits = _CONSTANT_BITS.get(instruction.op_kind(position), 8)
    value = instruction.immediate(position) % 2**bits
    return (value - 2**bits) % 2**64 if signed and value >> (bits - 1) else value


def _displacement(instruction: Instruction) -> int:
    value = instruction.memory_displacement - (instruction.next_ip if instruction.is_ip_rel_memory_operand else 0)
    return (value + 2**31) % 2**32 - 2**31


def _name(register: Member) -> str:
    return REGISTERS[register] if register else ""


def _operand(instruction: Instruction, place: str) -> dict[str, object]:
    if place == "m":
        return {"memory": {"alias_group_id": 1}}
    if place == "a":
        address = {
            "base_register": _name(instruction.memory_base),
            "index_register": _name(instruction.memory_index),
            "displacement": _displacement(instruction),
            "scaling": instruction.memory_index_scale,
            "segment": _name(instruction.segment_prefix),
        }
        return {"address": address}
    if place == "d":
        return {"immediate_value": instruction.memory_displacement}
    if place[0] in "+-":
        return {"immediate_value": constant(instruction, int(place[1]), signed=place[0] == "-")}
    if place == "k":
        return {"register_name": REGISTERS[instruction.op_mask]}
    return {"register_name": REGISTERS[instruction.op_register(int(place))] if place.isdigit() else place}


def canonical(instruction: Instruction) -> Message:
    row = _table().get(table_key(instruction))
    opcode, mnemonic, *operands = row.split("|") if row else _row_from_iced(instruction)
    present = {
        "LOCK": instruction.has_lock_prefix,
        "REP": instruction.has_rep_prefix,
        "REPNE": instruction.has_repne_prefix,
    }
    prefixes = [prefix for prefix in present if present[prefix]]
    if mnemonic.startswith(_ALIASED_BY_CONSTANT) and instruction.op_kind(instruction.op_count - 1) in IMMEDIATES:
        mnemonic = _spelled_out(instruction).upper()
    # Gematria leaves an instruction of one word in lower case, but its own fixtures say NOP.
    if prefixes or instruction.mnemonic == Mnemonic.NOP:
        mnemonic = mnemonic.upper()
    fields = {
        field: [_operand(instruction, place) for place in places.split()]
        for field, places in zip(_OPERAND_FIELDS, operands, strict=True)
    }
    return CanonicalInstruction(mnemonic=mnemonic, llvm_mnemonic=opcode, prefixes=prefixes, **fields)


def named_tokens(instruction: Message) -> Iterator[str]:
    """The instruction's tokens, less the structural ones."""
    yield from (*instruction.prefixes, instruction.mnemonic)
    for field in _OPERAND_FIELDS:
        for operand in getattr(instruction, field):
            address = operand.address
            yield from filter(
                None, (operand.register_name, address.base_register, address.index_register, address.segment)
            )

"""What a model needs to know about an instruction, apart from its constants."""

import re
import struct
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from cachetools import cached
from iced_x86 import Instruction, MemorySizeExt, OpAccess, OpKind, Register, RegisterExt, RflagsBits
from numpy.typing import NDArray

from runcast.blocks.x86 import CODES, FULL_REGISTERS, IMMEDIATES, MNEMONICS, READS, REGISTERS, WRITES, info_of, is_plain

# CPUs rename the carry flag apart from the other flags. Both get numbers beyond iced's registers.
CARRY, FLAGS = 256, 257
TRAITS = 6
DATA_SLOTS = 3
WRITE_SLOTS = 3

_LATENCIES = tomllib.loads(files(__package__).joinpath("latencies.toml").read_text("utf-8"))
_REGISTER_MOVES = re.compile(r"V?MOV([AU]P[SD]|DQ[AU])?")
_PLAIN_MOVES = re.compile(r"V?(MOV.*|P?BROADCAST.*|LDDQU)|PUSH|POP")
# With one register as both sources, these do not wait for it.
_IDIOMS = re.compile(r"XOR|SUB|V?(PXOR|XORP[SD]|PSUB[BWDQ]|PCMP(EQ|GT)[BWDQ])")
_STATUS_FLAGS = RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.PF

_GENERAL = frozenset(filter(RegisterExt.is_gpr, REGISTERS))
_SEGMENTS = frozenset(filter(RegisterExt.is_segment_register, REGISTERS))
_MERGING = frozenset(each for each in REGISTERS if RegisterExt.size(each) < 4)  # a write keeps the other bits
_CLASSES = {each: "high" if Register.AH <= each <= Register.BH else f"r{RegisterExt.size(each)}" for each in REGISTERS}
_AT, _IN, _OUT = ({each: f"{role} {name}" for each, name in REGISTERS.items()} for role in ("at", "in", "out"))


class Numbers(NamedTuple):
    """Registers are numbered at full width; 0 is none."""

    base: int
    index_register: int
    scale: int
    target: int
    source: int
    is_plain: int
    loads: int
    stores: int
    access_bytes: int
    stack_step: int
    changes_length: int  # a prefix shortens the immediate, which stalls Intel's predecoder
    latency_tenths: int
    reads_flag: int
    writes_carry: int
    writes_flags: int
    # What it does to a general register, as far as addresses need:
    # target = keep * target + take * source + constant * immediate + step (+ the address or the loaded value).
    keep: int
    take: int
    constant: int
    step: int
    adds_address: int
    adds_loaded: int
    shift: int


_COLUMNS = struct.Struct(f"<{len(Numbers._fields) + DATA_SLOTS + WRITE_SLOTS}i")
_OWN_NUMBERS = Numbers._fields.index("is_plain")  # the fields before it are a form's own, and the rest its operation's


class Form(NamedTuple):
    opcode: str
    tokens: tuple[str, ...]  # its traits, then its registers
    columns: bytes  # see `columns_of`


def form_key(instruction: Instruction) -> tuple[int, ...]:
    """Instructions with equal keys have the same form."""
    return (
        instruction.code,
        instruction.rflags_modified,  # a shift by 0 leaves the flags alone
        instruction.stack_pointer_increment,
        instruction.op0_register,
        instruction.op1_register,
        instruction.op2_register,
        instruction.op3_register,
        instruction.memory_base,
        instruction.memory_index,
        instruction.memory_index_scale,
        instruction.segment_prefix,
        instruction.op_mask,
        instruction.has_lock_prefix,
        instruction.has_rep_prefix or instruction.has_repne_prefix,
        instruction.zeroing_masking,
        instruction.is_broadcast,
    )


def _prefix_token(instruction: Instruction) -> str:
    """Spells the prefixes as trained models' vocabularies do: two digits of two bits each, then letters."""
    lock = 1 if instruction.has_lock_prefix else 0
    repeat = 2 if instruction.has_rep_prefix or instruction.has_repne_prefix else 0
    zeroing = 1 if instruction.zeroing_masking else 0
    broadcast = 2 if instruction.is_broadcast else 0
    segment = "s" if instruction.segment_prefix else ""
    mask = "k" if instruction.op_mask else ""
    return f"{lock | repeat}{zeroing | broadcast}{segment}{mask}"


@cache
def _latency(mnemonic: str) -> float:
    return next((cycles for pattern, cycles in _LATENCIES.items() if re.fullmatch(pattern, mnemonic)), 1)


def _effective_latency(mnemonic: str, kinds: str, *, touches_memory: bool, same: bool) -> float:
    if touches_memory and _PLAIN_MOVES.fullmatch(mnemonic):
        return 0
    if kinds == "rr" and _REGISTER_MOVES.fullmatch(mnemonic) and not same:
        return 0.3  # mostly eliminated at renaming
    return _latency(mnemonic)


def _flag_read(instruction: Instruction) -> int:
    if instruction.rflags_read & RflagsBits.CF:
        return CARRY
    return FLAGS if instruction.rflags_read & _STATUS_FLAGS else 0


def _operand_class(instruction: Instruction, operand: int) -> str:
    kind = instruction.op_kind(operand)
    if kind == OpKind.REGISTER:
        return _CLASSES[instruction.op_register(operand)]
    return "i" if kind in IMMEDIATES else f"m{MemorySizeExt.size(instruction.memory_size)}"


def _effect(mnemonic: str, kinds: str, same: bool) -> dict[str, int]:
    """Says what an instruction does to its target register. `kinds` has a letter per operand: r, m or i."""
    sign = -1 if mnemonic in ("SUB", "DEC") else 1
    operand = {"r": "take", "m": "adds_loaded", "i": "constant"}[kinds[-1]]
    if mnemonic == "LEA":
        return {"adds_address": 1}
    if mnemonic == "POP":
        return {"adds_loaded": 1}
    if mnemonic.startswith("MOV"):
        return {operand: 1}
    if mnemonic in ("ADD", "SUB"):
        return {"keep": 1, operand: sign}
    if mnemonic in ("INC", "DEC"):
        return {"keep": 1, "step": sign}
    if mnemonic in ("SHL", "SHR", "SAR") and kinds[-1] == "i":
        return {"keep": 1, "shift": 1 if mnemonic == "SHL" else -1}
    return {} if mnemonic == "XOR" and same else {"keep": 1}


def _slots(registers: Sequence[int], count: int) -> list[int]:
    return [*dict.fromkeys(registers), *[0] * count][:count]


class _Operation(NamedTuple):
    """What is the same for all forms that differ only in their choice of registers."""

    opcode: str
    traits: tuple[str, ...]  # those that come before the address's
    prefix_trait: str
    numbers: Numbers  # with no registers
    has_target: bool
    ignores_address: bool
    uses_stack: bool  # and no other memory
    is_idiom: bool


def _operation_key(instruction: Instruction, same: bool) -> tuple[object, ...]:
    return (
        instruction.code,
        instruction.rflags_modified,
        instruction.stack_pointer_increment,
        *map(_CLASSES.get, _operand_registers(instruction)),
        same,
        _prefix_token(instruction),
    )


def _operand_registers(instruction: Instruction) -> tuple[int, ...]:
    return instruction.op0_register, instruction.op1_register, instruction.op2_register, instruction.op3_register


@cached({}, key=_operation_key)
def _operation_of(instruction: Instruction, same: bool) -> _Operation:
    info = info_of(instruction)
    mnemonic = MNEMONICS[instruction.mnemonic]
    classes = [_operand_class(instruction, operand) for operand in range(instruction.op_count)]
    kinds = "".join("r" if name == "high" else name[0] for name in classes)
    accesses = {memory.access for memory in info.used_memory()}
    loads, stores = bool(accesses & READS), bool(accesses & WRITES)
    latency = _effective_latency(mnemonic, kinds, touches_memory=loads or stores, same=same)
    stack_step, opcode = instruction.stack_pointer_increment, CODES[instruction.code]
    has_target = instruction.op0_register in _GENERAL and info.op0_access in WRITES
    flags_written = instruction.rflags_modified
    return _Operation(
        opcode,
        traits=(
            mnemonic,
            f"code {opcode} {kinds}",
            f"operands {' '.join(classes)}",
        ),
        prefix_trait=f"same {mnemonic if same else ''} {_prefix_token(instruction)}",
        numbers=Numbers._make([0] * len(Numbers._fields))._replace(
            is_plain=is_plain(instruction),
            loads=loads,
            stores=stores,
            access_bytes=MemorySizeExt.size(instruction.memory_size) or abs(stack_step),
            stack_step=stack_step,
            changes_length=kinds[-1:] == "i" and instruction.op_kind(len(kinds) - 1) == OpKind.IMMEDIATE16,
            latency_tenths=round(10 * latency),
            reads_flag=_flag_read(instruction),
            writes_carry=CARRY if flags_written & RflagsBits.CF else 0,
            writes_flags=FLAGS if flags_written & _STATUS_FLAGS else 0,
            **(_effect(mnemonic, kinds, same) if has_target else {}),
        ),
        has_target=has_target,
        ignores_address=mnemonic == "NOP",
        uses_stack=bool(stack_step) and "m" not in kinds,
        is_idiom=same and bool(_IDIOMS.fullmatch(mnemonic)),
    )


def _used_registers(instruction: Instruction, moves_stack: bool) -> tuple[list[int], list[int]]:
    """Gives the registers that an instruction waits for, and those that it writes."""
    reads, writes = list[int](), list[int]()
    for used in info_of(instruction).used_registers():
        register, access = FULL_REGISTERS[used.register], used.access
        # The stack engine keeps pushes and pops from waiting for each other.
        if register in _SEGMENTS or (moves_stack and register == Register.RSP):
            continue
        if access in WRITES:
            writes.append(register)
        if access in READS or access == OpAccess.COND_WRITE or (access in WRITES and used.register in _MERGING):
            reads.append(register)
    return reads, writes


@cache
def _address_tokens(base: int, index: int, scaled: bool, loads: int, stores: int, writes: int) -> tuple[str, str]:
    addressing = ("b" if base else "") + ("x" if index else "")
    if base == Register.RIP:
        addressing = "rip"
    if scaled:
        addressing += "*"
    return (
        f"address {addressing} {loads:d}{stores:d}{writes}",
        f"base {REGISTERS[base] if base in (Register.RSP, Register.RBP, Register.R13) else ''} {loads:d}{stores:d}",
    )


def form_of(instruction: Instruction) -> Form:
    scale = instruction.memory_index_scale
    named = [register for register in _operand_registers(instruction) if register]
    same = len(named) > 1 and named[-1] == named[-2]
    operation = _operation_of(instruction, same)
    numbers = operation.numbers

    base = index = 0
    if not operation.ignores_address:
        base, index = FULL_REGISTERS[instruction.memory_base], FULL_REGISTERS[instruction.memory_index]
    if operation.uses_stack:
        base = Register.RSP
    reads, writes = _used_registers(instruction, bool(instruction.stack_pointer_increment))
    for register in (base, index):
        if register in reads:
            reads.remove(register)
    address = _address_tokens(base, index, scale > 1, numbers.loads, numbers.stores, len(writes))
    reads, writes = _slots(() if operation.is_idiom else reads, DATA_SLOTS), _slots(writes, WRITE_SLOTS)
    target = source = 0
    if operation.has_target:
        target = FULL_REGISTERS[named[0]]
        if named[-1] in _GENERAL:
            source = FULL_REGISTERS[named[-1]]
    register_tokens = (_AT[base], _AT[index], _IN[reads[0]], _IN[reads[1]], _OUT[writes[0]])
    return Form(
        operation.opcode,
        (*operation.traits, *address, operation.prefix_trait, *register_tokens),
        _COLUMNS.pack(base, index, scale, target, source, *numbers[_OWN_NUMBERS:], *reads, *writes),
    )


def columns_of(forms: Sequence[Form]) -> dict[str, NDArray[np.int64]]:
    """Each field of `Numbers`, by form. `reads` and `writes` have a row for each of their slots."""
    table = np.frombuffer(b"".join([form.columns for form in forms]), dtype="<i4")
    table = table.reshape(len(forms), -1).T.astype(np.int64, order="C")
    numbers, reads, writes = np.split(table, [len(Numbers._fields), -WRITE_SLOTS])
    return dict(zip(Numbers._fields, numbers, strict=True), reads=reads, writes=writes)

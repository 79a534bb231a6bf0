"""Decoding x86-64, and names for iced's enumerations."""

import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from iced_x86 import (
    Code,
    Decoder,
    DecoderError,
    Formatter,
    FormatterSyntax,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from runcast.base.errors import RuncastError

Member = Any  # of one of iced's enumerations: an int, whose type exists only in its stubs

MAX_BLOCK_BYTES = 16 * 1024

READS = frozenset({OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE})
WRITES = frozenset({OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE})
IMMEDIATES = frozenset(value for name, value in vars(OpKind).items() if name.startswith("IMMEDIATE"))

# Instructions that take a few cycles at most on every x86-64 CPU, unless they have a lock or rep prefix.
PLAIN = re.compile(
    r"V?MOV(ABS|[SZ]X|SXD|[AULH]P[SD]|DQ[AU]|S[SD]|[DQ])?|LEA|PUSH|POP|NOP|ADD|SUB|ADC|SBB|INC|DEC|NEG|NOT|AND|X?OR|CMP|TEST"
    r"|SH[LR]|SAR|RO[LR]|I?MUL|(SET|CMOV)N?(A|AE|B|BE|E|G|GE|L|LE|O|P|S)|C[DQ][QO]E?"
    r"|V?((ADD|SUB|MUL|MIN|MAX|AND|X?OR|SHUF|UNPCK[LH])[SP][SD]|P(ADD|SUB)[BWDQ]|P(AND|X?OR))"
)

info_of = InstructionInfoFactory().info


def names_of(enumeration: ModuleType) -> dict[Member, str]:
    return {value: name for name, value in vars(enumeration).items() if name.isupper() and isinstance(value, int)}


CODES = names_of(Code)
MNEMONICS = names_of(Mnemonic)
# iced calls the low byte of r8 R8L, where LLVM and most assemblers say R8B.
REGISTERS = {value: re.sub(r"^(R\d+)L$", r"\1B", name) for value, name in names_of(Register).items()}
FULL_REGISTERS = {register: RegisterExt.full_register(register) for register in REGISTERS}


def parse_hex(text: str) -> bytes:
    """Takes either case, spaces between bytes and a leading 0x."""
    try:
        code = bytes.fromhex(text)
    except ValueError:
        digits = "".join(text.split()).lower().removeprefix("0x")
        if stray := re.search("[^0-9a-f]", digits):
            raise RuncastError(f'"{text[:60]}" is not hex: it holds "{stray[0]}".') from None
        if len(digits) % 2:
            raise RuncastError(f'"{text[:60]}" has an odd number of hex digits ({len(digits)}).') from None
        code = bytes.fromhex(digits)
    return check_size(code)


def check_size(code: bytes) -> bytes:
    if len(code) > MAX_BLOCK_BYTES:
        raise RuncastError(f"the block has {len(code):,} bytes, over the limit of {MAX_BLOCK_BYTES:,}.")
    return code


def decode(code: bytes) -> Iterator[Instruction]:
    """Each instruction's `ip` is its offset in `code`."""
    decoder = Decoder(64, code)
    for instruction in decoder:
        if not instruction:
            cut_short = decoder.last_error == DecoderError.NO_MORE_BYTES
            problem = "the last instruction is cut short" if cut_short else "not an x86-64 instruction"
            shown = f"{code[:30].hex()}..." if len(code) > 30 else code.hex()
            raise RuncastError(f"{problem} (byte {instruction.ip} of {shown}).")
        yield instruction


def _formatter(syntax: Member) -> Formatter:
    formatter = Formatter(syntax)
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    formatter.rip_relative_addresses = formatter.space_after_operand_separator = True
    formatter.gas_show_mnemonic_size_suffix = True
    formatter.branch_leading_zeros = formatter.show_branch_size = False
    return formatter


intel = _formatter(FormatterSyntax.INTEL).format
att = _formatter(FormatterSyntax.GAS).format


def is_plain(instruction: Instruction) -> bool:
    is_prefixed = instruction.has_lock_prefix or instruction.has_rep_prefix or instruction.has_repne_prefix
    return not (is_prefixed or instruction.is_string_instruction) and bool(
        PLAIN.fullmatch(MNEMONICS[instruction.mnemonic])
    )

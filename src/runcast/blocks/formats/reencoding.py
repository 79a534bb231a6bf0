"""Machine code for a record that holds only canonical instructions, so that the models can read it."""

import re
from collections.abc import Iterator
from functools import lru_cache

from runcast.base.errors import RuncastError
from runcast.blocks.block import Message
from runcast.blocks.encoding import Address, Operand, encodings
from runcast.blocks.formats.canonical import canonical
from runcast.blocks.formats.proto_schema import CanonicalInstruction

_PREFIX_BYTES = {"LOCK": b"\xf0", "REP": b"\xf3", "REPE": b"\xf3", "REPNE": b"\xf2"}
_ICED_MNEMONICS = {
    r"^MOVABS$": "MOV",
    r"^(V?CMP)\w+([PS][SD])$": r"\1\2",
    r"^([A-Z]+)(8|16|32|64)[RM][RMI]\d*$": r"\1",  # LLVM's opcode in the mnemonic's place
}


def _explicit(operands: Message) -> Iterator[Operand]:
    for operand in operands:
        kind, address = operand.WhichOneof("operand"), operand.address
        if kind == "register_name":
            yield operand.register_name
        elif kind == "immediate_value":
            yield (operand.immediate_value + 2**63) % 2**64 - 2**63
        elif kind == "address":
            scale = address.scaling or 1
            yield Address(address.base_register, address.index_register, scale, address.displacement, address.segment)


def _operands(instruction: Message) -> tuple[list[Operand], list[Operand]]:
    inputs = list(_explicit(instruction.input_operands))
    # Newer LLVM lists the condition as a constant.
    if instruction.mnemonic.startswith(("CMOV", "SET")) and inputs and isinstance(inputs[-1], int):
        inputs.pop()
    return list(_explicit(instruction.output_operands)), inputs


def _operand_orders(instruction: Message) -> Iterator[list[Operand]]:
    """The canonical form lists a register twice if it is read and written, and leaves out a fixed one."""
    outputs, inputs = _operands(instruction)
    for operands in (outputs + inputs, inputs, inputs[::-1]):
        yield operands
        for fixed in (*_explicit(instruction.implicit_input_operands), 1, "ST0"):
            yield from ([fixed, *operands], [*operands, fixed])


@lru_cache(maxsize=2**16)
def _encode(serialised: bytes) -> bytes:
    wanted = CanonicalInstruction.FromString(serialised)
    mnemonic = wanted.mnemonic.upper()
    for pattern, replacement in _ICED_MNEMONICS.items():
        mnemonic = re.sub(pattern, replacement, mnemonic)
    for operands in _operand_orders(wanted):
        forms = [(instruction, canonical(instruction)) for _, instruction in encodings(mnemonic, operands)]
        # Only LLVM's opcode tells the width of an access such as `add [rax], 1`.
        fitting = [
            (form.llvm_mnemonic != wanted.llvm_mnemonic, instruction.len, instruction.code)
            for instruction, form in forms
            if _shape(form) == _shape(wanted)
        ]
        if fitting:
            _, size, opcode = min(fitting)
            # Ending at address 0 makes a RIP-relative target its own displacement.
            code = next(code for code, one in encodings(mnemonic, operands, 2**64 - size) if one.code == opcode)
            return b"".join(_PREFIX_BYTES.get(prefix, b"") for prefix in wanted.prefixes) + code
    raise RuncastError(
        f'the record has no machine code, and we cannot encode its "{wanted.mnemonic[:40]}" instruction.'
    )


def _shape(instruction: Message) -> list[list[object]]:
    """LLVM's releases differ on the sign of a constant, so only registers are compared."""
    return [[one if isinstance(one, str) else type(one) for one in part] for part in _operands(instruction)]


def reencode(record: Message) -> bytes:
    """Encodes a record's instructions as the shortest code of their form, which the original need not have been."""
    return b"".join(_encode(one.SerializeToString()) for one in record.basic_block.canonicalized_instructions)

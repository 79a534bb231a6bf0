"""Ways to run a block: how far to unroll it, and the states to start it in, best first."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from iced_x86 import Decoder, MemorySizeExt, Mnemonic, OpKind, Register

from runcast.blocks.sandbox.program import Trial
from runcast.blocks.screening import screen
from runcast.blocks.state import FILL, RBP, RSP
from runcast.blocks.x86 import FULL_REGISTERS, WRITES, info_of

STANDARD, REBASED = "standard", "rebased addresses"

# The long run fits the cache of decoded instructions of most cores.
_LONG_INSTRUCTIONS = 900
_LONG_BYTES = 6000
_MAX_COPIES = 384
_FEW_COPIES = 48  # for addresses that land on a new page in every iteration
_GS_AND_32_BIT_ADDRESS = b"\x65\x67"
_OTHER_FILL = 0x1234_5E40
_GLOBALS_OFFSET = 2**30

_GENERAL = range(Register.RAX, Register.R15 + 1)


class StartState(NamedTuple):
    name: str
    trial: Trial
    iterations: int  # by which the long run exceeds the short one


class _Anatomy:
    def __init__(self, code: bytes) -> None:
        self.code = code
        self.count = 0
        self.stores = False
        self.relative: list[tuple[int, int, int]] = []  # where a RIP-relative displacement lies, its base, its target
        self.bases: set[int] = set()
        self.indexes: set[int] = set()
        self.misalignment: dict[int, int] = {}
        decoder = Decoder(64, code)
        for instruction in decoder:
            self.count += 1
            size = MemorySizeExt.size(instruction.memory_size)
            if instruction.memory_base == Register.RIP:
                place = instruction.ip + decoder.get_constant_offsets(instruction).displacement_offset
                target = instruction.memory_displacement % 2**24
                self.relative.append((place, instruction.next_ip, target - target % min(size & -size or 1, 64)))
            for memory in info_of(instruction).used_memory():
                self.stores |= memory.access in WRITES
                self.bases.add(FULL_REGISTERS[memory.base])
                self.indexes.add(FULL_REGISTERS[memory.index])
                if size in (16, 32, 64):
                    self.misalignment[memory.base] = memory.displacement % size

    def setup(self, name: str, values: dict[int, int], fill: int, most_copies: int) -> StartState:
        size = len(self.code)
        short = max(1, min(_LONG_INSTRUCTIONS // self.count, _LONG_BYTES // size, most_copies) // 3)
        body = bytearray(self.code * 3 * short)
        # A global variable stays the same aligned one in every copy, as it would in a loop.
        for place, base, target in self.relative:
            for start in range(0, len(body), size):
                struct.pack_into("<i", body, start + place, _GLOBALS_OFFSET + target - start - base)
        registers = tuple(values[register] for register in _GENERAL)
        return StartState(name, Trial(bytes(body), short * size, registers, fill, self.stores), 2 * short)


def _rebased(code: bytes) -> bytes:
    """The block, with addresses that it computes itself cut to 32 bits and taken from GS, so that all are valid."""
    instructions = list(Decoder(64, code))
    used = (register for instruction in instructions for register in info_of(instruction).used_registers())
    computed = {FULL_REGISTERS[register.register] for register in used if register.access in WRITES} - {Register.RSP}
    result = b""
    for instruction in instructions:
        registers = {instruction.memory_base, instruction.memory_index}
        explicit = any(instruction.op_kind(operand) == OpKind.MEMORY for operand in range(instruction.op_count))
        accesses = explicit and instruction.mnemonic not in (Mnemonic.LEA, Mnemonic.NOP)
        if accesses and (registers & computed or registers == {Register.NONE}) and not instruction.segment_prefix:
            result += _GS_AND_32_BIT_ADDRESS
        result += code[instruction.ip : instruction.next_ip]
    return result


def setups(code: bytes) -> Iterator[StartState]:
    """Yields the starting states to try a block with. `code` must have passed screening."""
    anatomy = _Anatomy(code)
    standard = dict.fromkeys(_GENERAL, FILL) | {Register.RSP: RSP, Register.RBP: RBP}
    yield anatomy.setup(STANDARD, standard, FILL, _MAX_COPIES)

    # Stores through one register no longer overwrite the pointers that are loaded through another.
    apart = {
        register: FILL * (number + 2) + 256 * number + (-anatomy.misalignment.get(register, 0) % 64)
        for number, register in enumerate(_GENERAL)
    }
    # Counts, indexes and the high half of a dividend have to be small.
    others = set(_GENERAL) - anatomy.bases - {Register.RSP}
    small_indexes = apart | dict.fromkeys(anatomy.indexes & others, 0)
    small = apart | dict.fromkeys(others, 16) | dict.fromkeys(others & {Register.RDX}, 0)
    for values in (apart, small_indexes, small):
        yield anatomy.setup("other starting values", values, _OTHER_FILL, _MAX_COPIES)

    rebased = _rebased(code)
    # Prefixes can change an instruction's length, or take it past the longest that there is.
    if rebased != code and screen(rebased) is None and _Anatomy(rebased).count == anatomy.count:
        for most_copies in (_MAX_COPIES, _FEW_COPIES):
            yield _Anatomy(rebased).setup(REBASED, small, _OTHER_FILL, most_copies)

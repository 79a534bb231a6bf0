"""The static executable that times one block: the harness, its data, and the unrolled block."""

import struct
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from runcast.blocks.sandbox import seccomp
from runcast.blocks.sandbox.assembler import assemble
from runcast.blocks.state import FILL, PAGE_BYTES

ROUNDS = 22
STAMPS_PER_ROUND = 6
CHAIN_STEPS, CHAIN_LOOPS = 50, 30
PROBE_STEPS, PROBE_LOOPS = 58, 300
TIMING_BYTES = 8 + 4 * STAMPS_PER_ROUND * (ROUNDS + 2)
LISTED_PAGES = 64
RESULT_BYTES = TIMING_BYTES + 8 + 8 * LISTED_PAGES  # then how many pages it mapped, and the last of them
MEMORY_LIMIT_BYTES = 2 * 2**20

EXITS = {10: "unconfined", 11: "bad access", 12: "wild pointer", 13: "memory limit"}

# Far from any address that a block computes from its starting values.
_HARNESS = 0x0180_0000_0000
_DATA = _HARNESS + PAGE_BYTES
BODY = _DATA + 16 * PAGE_BYTES
_SIGNAL_STACK_BYTES = 8 * PAGE_BYTES
_CPU_MASK_BYTES = 1024

_FIELDS = {
    **dict.fromkeys(("FAILED", "ROUND", "LEFT", "CURSOR", "ENTRY", "SHORT_ENTRY", "LONG_ENTRY"), 8),
    **dict.fromkeys(("REFILLS", "FILL_VALUE", "MXCSR"), 8),
    "REGISTERS": 128,
    "MEMORY_LIMIT": 16,
    "TIME_LIMIT": 32,
    "SIGNAL_STACK": 24,
    "ON_FAULT": 32,
    "FILTER_PROGRAM": 16,
    "FILTER": 512,
    "CPU_MASK": _CPU_MASK_BYTES,
    "REPEATS": RESULT_BYTES,  # the stamps follow
}
_OFFSETS = {name: sum(list(_FIELDS.values())[:position]) for position, name in enumerate(_FIELDS)}
_DEFAULT_MXCSR, _FLUSH_DENORMALS = 0x1F80, 0x8040
_SA_SIGINFO_ONSTACK_RESTORER_NODEFER = 0x4 | 0x0800_0000 | 0x0400_0000 | 0x4000_0000

_LOAD, _GNU_STACK = 1, 0x6474E551  # ELF's types of segment
_EXECUTE, _WRITE, _READ = 1, 2, 4


@dataclass(frozen=True, slots=True)
class Trial:
    """The long run executes all of `body`, the short run only its last `short_bytes`."""

    body: bytes
    short_bytes: int
    registers: tuple[int, ...]  # rax to r15, in the order of their encoding
    fill: int = FILL
    refills: bool = True  # whether memory must be restored before each run


@cache
def _harness() -> tuple[bytes, dict[str, int]]:
    symbols = {name: _DATA + offset for name, offset in _OFFSETS.items()}
    symbols |= {f"EXIT_{reason.upper().replace(' ', '_')}": status for status, reason in EXITS.items()}
    symbols |= {
        "FILL": FILL,
        "ROUNDS": ROUNDS,
        "ROUND_BYTES": 4 * STAMPS_PER_ROUND,
        "STAMPS": symbols["REPEATS"] + 8 + 2 * 4 * STAMPS_PER_ROUND,
        "PAGE_COUNT": symbols["REPEATS"] + TIMING_BYTES,
        "PAGES": symbols["REPEATS"] + TIMING_BYTES + 8,
        "LAST_PAGE": LISTED_PAGES - 1,
        "RESULT_BYTES": RESULT_BYTES,
        "CHAIN_STEPS": CHAIN_STEPS,
        "CHAIN_LOOPS": CHAIN_LOOPS,
        "PROBE_STEPS": PROBE_STEPS,
        "PROBE_LOOPS": PROBE_LOOPS,
        "SAMPLE_TICKS": 12_000,
        "CPU_MASK_BYTES": _CPU_MASK_BYTES,
        "PAGE_PROTECTION": seccomp.PAGE_PROTECTION,
        "PAGE_FLAGS": seccomp.PAGE_FLAGS,
    }
    return assemble(files(__package__).joinpath("harness.s").read_text("utf-8"), _HARNESS, symbols)


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


@cache
def _confinement(core: int, limit_seconds: float) -> dict[str, bytes]:
    on_fault, rules = _harness()[1]["on_fault"], seccomp.filter_program()
    return {
        "MXCSR": _words(_DEFAULT_MXCSR | _FLUSH_DENORMALS),
        "MEMORY_LIMIT": _words(MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES),
        "TIME_LIMIT": _words(0, 0, *divmod(round(limit_seconds * 1e6), 10**6)),
        "SIGNAL_STACK": _words(_DATA + PAGE_BYTES, 0, _SIGNAL_STACK_BYTES),
        "ON_FAULT": _words(on_fault, _SA_SIGINFO_ONSTACK_RESTORER_NODEFER, on_fault, 0),
        "FILTER_PROGRAM": _words(len(rules) // 8, _DATA + _OFFSETS["FILTER"]),
        "FILTER": rules,
        "CPU_MASK": (1 << core).to_bytes(_CPU_MASK_BYTES, "little"),
    }


def _program_header(
    kind: int, permissions: int, *, offset: int = 0, address: int = 0, size: int = 0, zeroed: int = 0
) -> bytes:
    """Describes an ELF segment: `size` bytes from `offset` in the file, and `zeroed` more after them in memory."""
    return struct.pack("<II6Q", kind, permissions, offset, address, address, size, size + zeroed, PAGE_BYTES)


def executable(trial: Trial, core: int, limit_seconds: float) -> bytes:
    harness, labels = _harness()
    data = bytearray(PAGE_BYTES)
    for name, value in {
        **_confinement(core, limit_seconds),
        "LONG_ENTRY": _words(BODY),
        "SHORT_ENTRY": _words(BODY + len(trial.body) - trial.short_bytes),
        "REFILLS": _words(trial.refills),
        "FILL_VALUE": _words(trial.fill),
        "REGISTERS": _words(*trial.registers),
    }.items():
        data[_OFFSETS[name] : _OFFSETS[name] + len(value)] = value
    body = trial.body + struct.pack("<Bi", 0xE9, labels["back"] - (BODY + len(trial.body) + 5))

    segments = [
        _program_header(_LOAD, _READ | _EXECUTE, offset=PAGE_BYTES, address=_HARNESS, size=len(harness)),
        _program_header(
            _LOAD, _READ | _WRITE, offset=2 * PAGE_BYTES, address=_DATA, size=len(data), zeroed=_SIGNAL_STACK_BYTES
        ),
        _program_header(_LOAD, _READ | _EXECUTE, offset=3 * PAGE_BYTES, address=BODY, size=len(body)),
        _program_header(_GNU_STACK, _READ | _WRITE),  # without it, older kernels make all readable memory executable
    ]
    header = struct.pack(
        "<16sHHIQQQIHHH6x", b"\x7fELF\x02\x01\x01", 2, 62, 1, _HARNESS, 64, 0, 0, 64, 56, len(segments)
    )
    header += b"".join(segments)
    return header.ljust(PAGE_BYTES, b"\0") + harness.ljust(PAGE_BYTES, b"\0") + data + body


def pages_of(report: bytes) -> list[int] | None:
    """The addresses of the pages that the block ran with. None if there were too many to list."""
    count, *pages = struct.unpack_from(f"<{1 + LISTED_PAGES}Q", report, TIMING_BYTES)
    return sorted(pages[:count]) if count <= LISTED_PAGES else None

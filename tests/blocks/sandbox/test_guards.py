"""Each guard, with a harmless block that screening would have stopped first."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from runcast.base.errors import RuncastError
from runcast.blocks.sandbox import confined, program, seccomp
from runcast.blocks.sandbox.assembler import assemble
from runcast.blocks.sandbox.chunks import measure_chunk
from runcast.blocks.sandbox.confined import BlockFailure, run
from runcast.blocks.sandbox.program import BODY, RESULT_BYTES, Trial
from runcast.blocks.state import FILL

pytestmark = pytest.mark.usefixtures("linux_x86")

SPIN = "again:; jmp again"
MAP_A_PAGE = f"mov eax, 9; mov edi, {FILL}; mov esi, 4096; mov r10d, 0x8011; xor r8d, r8d; xor r9d, r9d"


def run_unscreened(source, **options):
    body, _ = assemble(source.replace(";", "\n"), BODY, {})
    return run(Trial(body, len(body), (FILL,) * 16), max(os.sched_getaffinity(0)), **options)


@pytest.mark.parametrize("source", ["add rax, rbx", "mov [rax + 0x100000], rbx", f"{MAP_A_PAGE}; mov edx, 3; syscall"])
def test_a_harmless_block_gets_a_report(source):
    assert len(run_unscreened(source, limit_seconds=10)) == RESULT_BYTES


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("mov eax, 39; syscall", "system call"),  # getpid
        ("mov eax, 0x40000027; syscall", "system call"),  # getpid in the x32 interface
        ("mov eax, 1; mov edi, 2; xor edx, edx; syscall", "system call"),  # write nothing, to another descriptor
        (f"{MAP_A_PAGE}; mov edx, 7; syscall", "system call"),  # the one mmap that is allowed, but executable
        (SPIN, "time limit"),
        ("again:; mov [rax], rbx; add rax, 4096; jmp again", "memory limit"),
        ("xor eax, eax; mov rax, [rax]", "wild pointer"),
        ("here:; mov [here], eax", "bad access"),  # its own code is read-only
        ("jmp rax", "bad access"),  # its data is not executable
        ("movaps xmm0, [rax + 1]", "bad access"),
        ("hlt", "bad access"),
        ("ud2", "unsupported instruction"),
        ("xor ecx, ecx; div ecx", "arithmetic fault"),
        ("mov eax, 231; xor edi, edi; syscall", "tampered with the harness"),  # exits without a report
        ("again:; mov eax, 1; mov edi, 1; mov edx, 64; syscall; jmp again", "tampered with the harness"),
    ],
)
def test_a_guard_stops_the_block_and_leaves_no_process_or_descriptor(source, reason):
    before = len(os.listdir("/proc/self/fd")), psutil.Process().children()
    with pytest.raises(BlockFailure, match=reason):
        run_unscreened(source, limit_seconds=0.2)
    assert len(os.listdir("/proc/self/fd")) <= before[0]
    assert set(psutil.Process().children()) <= set(before[1])


def test_the_32_bit_system_call_gate_is_shut():
    # Number 231 is allowed to 64-bit callers; here it is a harmless query. Kernels without the gate raise a fault.
    with pytest.raises(BlockFailure, match=r"system call|bad access"):
        run_unscreened("mov eax, 231; int 0x80")


def test_the_running_child_is_pinned_filtered_and_limited():
    def confined():
        for process in psutil.Process().children():
            with suppress(OSError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if process.cmdline() == ["runcast-block"] and "NoNewPrivs:\t1" in status and "Seccomp:\t2" in status:
                    return process.cpu_affinity(), process.rlimit(psutil.RLIMIT_AS)
        return None

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_unscreened, SPIN, limit_seconds=0.5)
        while not (seen := confined()) and not running.done():
            time.sleep(0.005)
    assert seen == ([max(os.sched_getaffinity(0))], (2 * 2**20, 2 * 2**20))


def test_the_parent_gives_up_on_a_child_that_outlasts_the_wall_clock(monkeypatch):
    monkeypatch.setattr(confined, "_WALL_LIMIT_SECONDS", 0.05)
    with pytest.raises(BlockFailure, match="time limit"):
        run_unscreened(SPIN, limit_seconds=3600)


def test_nothing_runs_if_the_kernel_refuses_the_filter(monkeypatch):
    monkeypatch.setattr(seccomp, "filter_program", lambda: b"\xff" * 8)
    monkeypatch.setattr(program, "_confinement", program._confinement.__wrapped__)
    with pytest.raises(RuncastError, match="refused the sandbox"):
        measure_chunk({"hexes": ["31c9f7f1"], "patience_seconds": 0})  # had it run, it would be an arithmetic fault

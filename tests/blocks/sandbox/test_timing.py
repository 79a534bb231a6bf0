from functools import cache
from itertools import repeat

import numpy as np
import pytest

from runcast.blocks.sandbox import chunks
from runcast.blocks.sandbox.program import ROUNDS
from runcast.blocks.sandbox.rounds import rounds_of
from runcast.blocks.sandbox.setups import setups
from runcast.blocks.x86 import decode

ADD = "4801d8"
TICKS_PER_CYCLE, OVERHEAD, REPEATS = 0.8, 60, 10


def report(cycles, iterations, disturbed=range(0), width=6, start=2**32 - 100_000):
    """What the harness would write if a busy sibling halved its speed in some rounds. The counter wraps on the way."""
    stamps, now = [], start
    for number in range(-2, ROUNDS):
        slowdown = 1.5 + 0.2 * (number % 5) if number in disturbed else 1
        short, long = (REPEATS * (300 + copies * cycles * slowdown) for copies in (iterations / 2, 1.5 * iterations))
        for interval in (0, 0, 4500, 18_000 / width * slowdown, short, long):
            now += round(interval * TICKS_PER_CYCLE) + OVERHEAD
            stamps.append(now % 2**32)
    return REPEATS.to_bytes(8, "little") + np.array(stamps, dtype="<u4").tobytes()


def measured(*codes, patience_seconds=0):
    return chunks.measure_chunk({"hexes": codes, "patience_seconds": patience_seconds})


def test_cycles_come_from_the_quiet_rounds_alone():
    rounds = rounds_of(report(2.5, 200, disturbed=range(ROUNDS - 17)), 200)
    assert rounds.steady_rate() == pytest.approx(6, rel=1e-3)
    assert rounds.is_enough(6)
    assert rounds.median_cycles(6) == pytest.approx(2.5, rel=1e-3)


def test_short_lulls_do_not_count_as_quiet():
    assert not rounds_of(report(1, 200, disturbed=range(0, ROUNDS, 5)), 200).is_enough(6)


def test_a_probe_that_never_settles_sets_no_standard():
    assert rounds_of(report(1, 200, disturbed=range(ROUNDS)), 200).steady_rate() is None


@pytest.fixture
def scripted(monkeypatch, linux_x86):
    """Stands in for the child, whose runs of a one-cycle block go as the given options of `report` say."""

    def script(runs):
        iterations, remaining = next(setups(bytes.fromhex(ADD))).iterations, iter(runs)
        monkeypatch.setattr(chunks, "_core", cache(chunks._Core))
        monkeypatch.setattr(chunks, "run", lambda *_: report(1, iterations, **next(remaining)))

    return script


def test_quiet_moments_of_several_runs_add_up(scripted):
    scripted([{"disturbed": range(ROUNDS)}, *[{"disturbed": range(11, ROUNDS)}] * 2])
    (result,) = measured(ADD, patience_seconds=600)
    assert result == {"cycles": pytest.approx(1, rel=1e-3), "setup": "standard", "contended": False}


@pytest.mark.parametrize("run", [{"disturbed": range(ROUNDS)}, {"width": 3}])
def test_a_core_that_is_never_quiet_is_owned_up_to_however_steady(scripted, run):
    scripted(repeat(run))
    assert measured(ADD, patience_seconds=0.01)[0]["contended"]


def test_of_several_runs_the_middle_one_counts(monkeypatch, linux_x86):
    iterations, cycles = next(setups(bytes.fromhex(ADD))).iterations, iter([4, 1, 2, 9, 1, 3])
    monkeypatch.setattr(chunks, "_core", cache(chunks._Core))
    monkeypatch.setattr(chunks, "run", lambda *_: report(next(cycles), iterations))
    results = chunks.measure_chunk({"hexes": [ADD, ADD], "patience_seconds": 0, "runs": 3})
    assert [result["cycles"] for result in results] == pytest.approx([2, 3], rel=1e-3)


def test_one_freak_reading_does_not_condemn_the_rest(scripted):
    scripted([{"width": 7}, *[{}] * 20])
    assert [result["contended"] for result in measured(*[ADD] * 21)] == [True] + [False] * 20


def test_every_copy_refers_to_the_same_aligned_global():
    body = next(setups(bytes.fromhex("0f2805f3120000" + ADD))).trial.body  # movaps xmm0, [rip+0x12f3]
    (target,) = {one.memory_displacement for one in decode(body) if one.is_ip_rel_memory_operand}
    assert target % 16 == 0


@pytest.mark.parametrize(
    ("code", "setup"),
    [
        ("488b00", "standard"),  # mov rax, [rax]
        ("64488b042528000000", "standard"),  # mov rax, fs:[0x28]
        ("0f284008", "other starting values"),  # movaps xmm0, [rax+8]
        ("48f7f1", "other starting values"),  # div rcx overflows unless rdx is small
        ("48c70300000000488b07488b10", "other starting values"),  # mov qword [rbx], 0; mov rax, [rdi]; mov rdx, [rax]
        ("488b0831c0", "rebased addresses"),  # mov rcx, [rax]; xor eax, eax
    ],
)
def test_a_block_that_faults_gets_another_setup(linux_x86, code, setup):
    assert measured(code)[0]["setup"] == setup

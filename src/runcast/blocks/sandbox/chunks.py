"""A campaign's task: screen, run and time a few hundred blocks on one core."""

import random
import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NotRequired, TypedDict

import psutil

from runcast.base.errors import RuncastError
from runcast.base.timing.cores import pinned
from runcast.blocks.sandbox.confined import BlockFailure, check_platform, run
from runcast.blocks.sandbox.rounds import Rounds, rounds_of
from runcast.blocks.sandbox.setups import StartState, setups
from runcast.blocks.screening import screen
from runcast.hardware.host import describe_host

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.05
_TRIES_BEFORE_PAUSE = 24  # another tenant's work comes and goes within milliseconds
_LEAST_PATIENCE_SHARE = 1 / 16
# Other starting values cannot help with these.
_FINAL = ("unsupported instruction", "time limit", "system call", "tampered with the harness")


class ChunkTask(TypedDict):
    hexes: list[str]
    patience_seconds: float  # how long to wait for a quiet core before settling for what there is
    runs: NotRequired[int]  # timings of each block, of which the middle one counts


class BlockTiming(TypedDict, total=False):
    failure: str
    cycles: float
    setup: str
    contended: bool


@dataclass(slots=True)
class _Timed:
    setup: StartState
    rounds: Rounds


def _least_width() -> int:
    """Instructions that this core issues per cycle at least: six from Zen 3 on, and four on any other of its day."""
    amd = re.match(r"AuthenticAMD-(\d+)", describe_host().cpu.model)
    return 6 if amd and int(amd[1]) >= 25 else 4


class _Core:
    """Learns the probe's rate on this core while the sibling thread is idle."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.patience_share = 1.0
        self.idle_rate = self._least_rate = float(_least_width())
        self._steady_rates: deque[float] = deque(maxlen=200)

    def time(self, setup: StartState) -> Rounds:
        rounds = rounds_of(run(setup.trial, self.number), setup.iterations)
        if (rate := rounds.steady_rate()) and rate > 0.97 * self._least_rate:
            self._steady_rates.append(rate)
            # Nearly the highest, since one freak reading must not make every later round look disturbed.
            self.idle_rate = sorted(self._steady_rates)[int(0.9 * (len(self._steady_rates) - 1))]
        return rounds


_core = cache(_Core)  # what is learnt about a core lasts as long as the worker


def _first_timing(code: bytes, core: _Core) -> _Timed | str:
    if objection := screen(code):
        return objection
    reasons = []
    for setup in setups(code):
        try:
            return _Timed(setup, core.time(setup))
        except BlockFailure as failure:
            reasons.append(str(failure))
        if reasons[-1] == "unconfined":
            raise RuncastError("this system refused the sandbox its seccomp filter or its limits, so no block was run.")
        if reasons[-1] in _FINAL:
            return reasons[-1]
    return reasons[0]


def _retime_disturbed(timings: list[_Timed], core: _Core, patience_seconds: float) -> bool:
    """Gives whether all became quiet. Pauses grow at random, so that workers on one physical core take turns."""
    deadline, pause_seconds = time.monotonic() + patience_seconds, _SHORTEST_PAUSE_SECONDS
    tries = 0
    while disturbed := [timed for timed in timings if not timed.rounds.is_enough(core.idle_rate)]:
        for timed in disturbed:
            if time.monotonic() >= deadline:
                return False
            with suppress(BlockFailure):  # a block that reads the time or a random number may fault only now and then
                timed.rounds = timed.rounds.merged(core.time(timed.setup), core.idle_rate)
            if timed.rounds.is_enough(core.idle_rate):
                tries, pause_seconds = 0, _SHORTEST_PAUSE_SECONDS
            elif (tries := tries + 1) % _TRIES_BEFORE_PAUSE == 0:
                time.sleep(random.uniform(0, pause_seconds))
                pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
    return True


def _result(timed: _Timed | str, idle_rate: float) -> BlockTiming:
    if isinstance(timed, str):
        return {"failure": timed}
    if (cycles := timed.rounds.median_cycles(idle_rate)) <= 0:
        return {"failure": "unstable timing"}
    return {
        "cycles": float(f"{cycles:.5g}"),
        "setup": timed.setup.name,
        "contended": not timed.rounds.is_enough(idle_rate),
    }


def _middle(results: Sequence[BlockTiming]) -> BlockTiming:
    """Picks the middle timing, of the quiet ones if there are any.

    Of two it takes the faster, since disturbances slow.
    """
    timed = [each for each in results if "cycles" in each]
    best = sorted([each for each in timed if not each["contended"]] or timed, key=lambda each: each["cycles"])
    return best[(len(best) - 1) // 2] if best else results[0]


def measure_chunk(task: ChunkTask) -> list[BlockTiming]:
    check_platform()
    passes = [_one_pass(task) for _ in range(task.get("runs", 1))]
    return [_middle(results) for results in zip(*passes, strict=True)]


def _one_pass(task: ChunkTask) -> list[BlockTiming]:
    number = psutil.Process().cpu_num()
    core = _core(number)
    with pinned([number]):
        timings = [_first_timing(bytes.fromhex(text), core) for text in task["hexes"]]
        ran = [timed for timed in timings if isinstance(timed, _Timed)]
        quiet = _retime_disturbed(ran, core, task["patience_seconds"] * core.patience_share)
    # On a machine that stays busy, waiting in full for every task would only waste time.
    core.patience_share = 1.0 if quiet else max(core.patience_share / 2, _LEAST_PATIENCE_SHARE)
    return [_result(timed, core.idle_rate) for timed in timings]

"""From the harness's time stamps to cycles, keeping only the rounds in which the block had its core to itself.

A report has too few numbers for NumPy, whose calls would take as long as the block's whole run.
"""

import struct
from operator import sub
from statistics import median
from typing import NamedTuple

from runcast.blocks.sandbox import program

ENOUGH_ROUNDS = 12

_CHAIN_CYCLES = 3 * program.CHAIN_STEPS * program.CHAIN_LOOPS
_PROBE_INSTRUCTIONS = (program.PROBE_STEPS + 2) * program.PROBE_LOOPS
_PROBES_EACH_SIDE = 3
_TOLERANCE = 0.03
_STAMPS = struct.Struct(f"<{program.STAMPS_PER_ROUND * program.ROUNDS}I")


class Round(NamedTuple):
    cycles: float  # for one iteration of the block
    lowest_rate: float  # of the probes round it, in instructions per cycle
    highest_rate: float


class Rounds(NamedTuple):
    """A sibling that comes and goes can slip between two probes, so a round answers for three on either side."""

    rows: list[Round]

    def steady_rate(self) -> float | None:
        """The probe's rate where it held steady, if it ever did."""
        steady = [row for row in self.rows if row.highest_rate < row.lowest_rate * (1 + _TOLERANCE)]
        return max([(row.lowest_rate + row.highest_rate) / 2 for row in steady], default=None)

    def _disturbances(self, idle_rate: float) -> list[float]:
        return [max(idle_rate - row.lowest_rate, row.highest_rate - idle_rate) / idle_rate for row in self.rows]

    def is_enough(self, idle_rate: float) -> bool:
        return sorted(self._disturbances(idle_rate))[ENOUGH_ROUNDS - 1] < _TOLERANCE

    def merged(self, other: "Rounds", idle_rate: float) -> "Rounds":
        """The least disturbed of both, since a busy core may be quiet only for moments."""
        both = Rounds(self.rows + other.rows)
        ranked = sorted(zip(both._disturbances(idle_rate), both.rows, strict=True))
        return Rounds([row for _, row in ranked[: program.ROUNDS]])

    def median_cycles(self, idle_rate: float) -> float:
        """Gives the median over the quiet rounds, made up to enough with the least disturbed."""
        disturbances = self._disturbances(idle_rate)
        limit = max(_TOLERANCE, sorted(disturbances)[ENOUGH_ROUNDS - 1])
        return median([row.cycles for row, each in zip(self.rows, disturbances, strict=True) if each <= limit])


def rounds_of(report: bytes, iterations: int) -> Rounds:
    """Subtracting the short run from the long one cancels all that the harness does around them."""
    copies = iterations * max(int.from_bytes(report[:8], "little"), 1)
    stamps, each = _STAMPS.unpack_from(report, program.TIMING_BYTES - _STAMPS.size), program.STAMPS_PER_ROUND
    ticks = [difference % 2**32 for difference in map(sub, stamps[1:], stamps)]
    nothing, chain, probe, short, long = (ticks[part::each] for part in range(each - 1))
    limit = 2 * median(nothing)
    overhead = sum([min(taken, limit) for taken in nothing]) / len(nothing)
    per_cycle = [max(taken - overhead, 1) / _CHAIN_CYCLES for taken in chain]
    rates = [
        _PROBE_INSTRUCTIONS * unit / max(taken - overhead, 1) for unit, taken in zip(per_cycle, probe, strict=True)
    ]
    cycles = [(more - less) / (copies * unit) for more, less, unit in zip(long, short, per_cycle, strict=True)]
    around = [rates[side:] for side in range(2 * _PROBES_EACH_SIDE)]
    return Rounds(list(map(Round, cycles[_PROBES_EACH_SIDE - 1 :], map(min, *around), map(max, *around))))

"""Checking the contenders for a range at its probes, and finding the fastest at each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from runcast.base.errors import describe
from runcast.base.timing.clocks import Clock
from runcast.base.timing.samples import Samples
from runcast.base.timing.sampling import Budget, race
from runcast.placement.backends.protocol import EAGER
from runcast.placement.capture.checking import WrongOutputError, check_outputs, seeded
from runcast.placement.ranges.contenders import Contender
from runcast.placement.ranges.probing import Probe

LAYERS = "by layer"

# Every runner has just been checked at these shapes, which has warmed it up.
_HEATS = Budget(seconds=0, min_samples=2, max_samples=2, warmup_calls=0, warmup_seconds=0, min_sample_seconds=0)
_FINAL = Budget(seconds=0.25, min_samples=3, max_samples=25, warmup_calls=0, warmup_seconds=0, min_sample_seconds=0)
_MARGIN_OVER_EAGER = 0.03
# Only a runner within this factor of the best in the heats runs again.
_CLOSE = 1.25
# Rounding errs more on some inputs than on the few that are checked, so reduced precision must leave this much room.
_HEADROOM = 1.5


@dataclass
class Standings:
    """The contenders that are still in, the worst error of each one that ran, and why the others are out."""

    contenders: dict[str, Contender]
    dropped: dict[str, str]
    errors: dict[str, float] = field(default_factory=dict)

    def check(self, probe: Probe, tolerance: float) -> None:
        for name, contender in list(self.contenders.items()):
            try:
                # All run before any is compared, which catches a runtime that reuses its output buffers.
                results = [seeded(partial(contender, example.inputs)) for example in probe.examples]
                pairs = zip(results, probe.examples, strict=True)
                error = max(check_outputs(result, example.outputs, math.inf) for result, example in pairs)
            except WrongOutputError as fault:
                self.dropped[name] = f"it {fault}"
            except Exception as fault:
                self.dropped[name] = f"it raised {describe(fault)}"
            else:
                if error < math.inf:
                    self.errors[name] = max(error, self.errors.get(name, 0.0))
                if error > tolerance:
                    self.dropped[name] = f"its relative error is {error:.2g}, above the tolerance of {tolerance:.2g}"
                elif contender.precision and error * _HEADROOM > tolerance:
                    self.dropped[name] = f"its relative error is {error:.2g}, too near the tolerance for other inputs"
            if name in self.dropped:
                del self.contenders[name]


def race_at(calls: Mapping[str, Callable[[], object]], clock: Clock, *, is_example: bool) -> dict[str, Samples]:
    """The example's times are the report's headline, so there eager runs to the end, in turns with the best."""
    heats = race(calls, budget=_HEATS, clock=clock)
    best = {name: min(taken.seconds) for name, taken in heats.items()}
    # The plan made layer by layer serves one shape only, so the others are ranked without it.
    limit = _CLOSE * min(seconds for name, seconds in best.items() if name != LAYERS)
    close = {name: call for name, call in calls.items() if best[name] <= limit or (is_example and name == EAGER)}
    return heats | (race(close, budget=_FINAL, clock=clock) if len(close) > 1 else {})


def fastest(samples: Mapping[str, Samples], names: Sequence[str]) -> str | None:
    return min(names, key=lambda name: samples[name].median_seconds, default=None)


def beats_eager(samples: Mapping[str, Samples], name: str) -> bool:
    ours, theirs = samples[name], samples[EAGER]
    if len(ours.seconds) == len(theirs.seconds):
        return median(a / b for a, b in zip(ours.seconds, theirs.seconds, strict=True)) < 1 - _MARGIN_OVER_EAGER
    return ours.median_seconds < (1 - _MARGIN_OVER_EAGER) * min(theirs.seconds)

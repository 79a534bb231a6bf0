"""Telling the user when timings should not be trusted."""

import statistics
import time
from collections.abc import Iterable

import psutil

from runcast.base.timing.cores import usable_cores
from runcast.base.timing.samples import Samples

NOISY_SPREAD = 0.10
BUSY_SHARE = 0.25


def noise_warning(timings: Samples | Iterable[Samples]) -> str | None:
    """A sentence for the user if the samples of the typical timing disagree with each other."""
    spreads = [samples.spread for samples in ([timings] if isinstance(timings, Samples) else timings)]
    if not spreads or (spread := statistics.median(spreads)) <= NOISY_SPREAD:
        return None
    return f"The machine is noisy: repeats of one timing spread by {spread:.0%}. Close other programs and run again."


def busy_warning(seconds: float = 0.2) -> str | None:
    """Watches the usable CPUs before a measurement starts. A sentence for the user if others are using them."""
    psutil.cpu_percent(percpu=True)
    time.sleep(seconds)
    percents = psutil.cpu_percent(percpu=True)
    share = statistics.fmean([percents[cpu] for cpu in usable_cores() if cpu < len(percents)] or percents) / 100
    if share <= BUSY_SHARE:
        return None
    return f"The machine is busy: other programs use {share:.0%} of its CPUs, so timings may come out high."

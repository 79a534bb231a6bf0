import gc
import itertools
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.base.timing import cores, noise
from runcast.base.timing.clocks import WallClock
from runcast.base.timing.samples import Samples, median_interval
from runcast.base.timing.sampling import Budget, race, time_call


class Simulated:
    """A clock that moves only when one of its calls runs."""

    def __init__(self):
        self.now, self.order = 0.0, []

    def mark(self):
        return self.now

    def seconds(self, start, end):
        return end - start

    def call(self, durations, name=""):
        def run():
            self.now += next(durations)
            self.order.append(name)

        return run


def test_a_slow_first_call_is_left_out():
    clock = Simulated()
    samples = time_call(clock.call(itertools.chain([5.0], itertools.repeat(0.01))), clock=clock)
    assert max(samples.seconds) == pytest.approx(0.01)


def test_a_steady_call_stops_early_and_a_jittery_one_uses_its_budget():
    clock, jitter = Simulated(), random.Random(0)
    steady = time_call(clock.call(itertools.repeat(0.01)), clock=clock)
    jittery = time_call(clock.call(iter(lambda: jitter.uniform(0.005, 0.015), None)), clock=clock)
    assert len(steady.seconds) < 10
    assert sum(jittery.seconds) == pytest.approx(1.0, abs=0.02)
    assert noise.noise_warning(steady) is None
    assert "noisy" in noise.noise_warning([jittery])


def test_short_calls_are_grouped_and_reported_per_call():
    clock = Simulated()
    samples = time_call(clock.call(itertools.repeat(2**-20)), budget=Budget(min_sample_seconds=2**-10), clock=clock)
    assert (samples.calls_per_sample, samples.median_seconds) == (1024, 2**-20)


def test_the_minimum_count_outlasts_the_budget():
    clock = Simulated()
    assert len(time_call(clock.call(itertools.repeat(9.0)), budget=Budget(min_samples=3), clock=clock).seconds) == 3


def test_a_race_is_fair_on_a_machine_that_slows_down():
    clock = Simulated()
    drift = (0.01 * 1.005**n for n in itertools.count())
    results = race({name: clock.call(drift, name) for name in "abc"}, clock=clock)
    assert results["a"].median_seconds == pytest.approx(results["c"].median_seconds, rel=0.02)
    assert {before for before, after in itertools.pairwise(clock.order[10:]) if after == "c"} == {"a", "b"}


def test_the_collector_is_restored_when_a_call_raises():
    calls = iter([None])
    with pytest.raises(StopIteration):
        time_call(lambda: next(calls), budget=Budget(warmup_seconds=0))
    assert gc.isenabled()


def test_a_wall_clock_waits_for_the_device_at_each_mark():
    waits = []
    WallClock(lambda: waits.append(1)).mark()
    assert waits == [1]


@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (5, (1, 5)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_has_the_ranks_of_the_sign_test(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


@given(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=300))
def test_the_interval_holds_the_median(seconds):
    samples = Samples(tuple(seconds))
    assert samples.interval_seconds[0] <= samples.median_seconds <= samples.interval_seconds[1]


@pytest.mark.parametrize(("percent", "warned"), [(5.0, False), (80.0, True)])
def test_a_busy_machine_is_reported(monkeypatch, percent, warned):
    monkeypatch.setattr("psutil.cpu_percent", lambda percpu: [percent] * os.cpu_count())
    assert (noise.busy_warning(0) is not None) == warned


def test_pinning_is_undone():
    before = cores.usable_cores()
    with cores.pinned(before[-1:]):
        assert cores.usable_cores() == (before[-1:] if hasattr(os, "sched_setaffinity") else before)
    assert cores.usable_cores() == before


@pytest.mark.parametrize("threads", [0, 100_000])
def test_an_impossible_thread_count_is_refused(threads):
    with pytest.raises(RuncastError, match="choose from 1 to"):
        cores.check_threads(threads)

from dataclasses import fields

import numpy as np
import pytest

from runcast.fit.allocator import MemoryRun, fit_allocator
from runcast.runtimes.peak import Memory

GIB = 2**30


def run_of(activations_gib, causes=(0, 0, 0), reserved_bytes=None, out_of_memory=False):
    memory = Memory(**{each.name: 0 for each in fields(Memory)} | {"activations_bytes": int(activations_gib * GIB)})
    return MemoryRun("table", memory, np.array(causes), 81 * GIB, reserved_bytes, out_of_memory)


def test_the_allocators_numbers_are_recovered_from_runs_that_follow_them():
    causes = np.random.default_rng(0).uniform(0, 8 * GIB, (40, 3))
    runs = [run_of(10, each, 10 * GIB + each @ (0.3, 0.6, 1.5)) for each in causes]
    # With 1 GiB for the runtime, 80 are left: the first fits if the share is below 0.16, the second if below 0.14.
    runs += [run_of(80 / 1.16), run_of(80 / 1.14, out_of_memory=True)]
    allocator = fit_allocator(runs)
    assert allocator.cached == pytest.approx([0.3, 0.6, 1.5], rel=0.01)
    assert allocator.stranded_share == pytest.approx(0.15, abs=0.006)

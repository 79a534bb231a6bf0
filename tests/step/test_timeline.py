import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.step.timeline import critical_path

LAUNCH = st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans())


@given(st.lists(LAUNCH, min_size=1, max_size=30))
def test_critical_path_adds_up_to_a_simulated_queue(launches):
    host = device = 0
    for launch_time, device_time, waits in launches:
        host += launch_time
        device = max(host, device) + device_time
        host = device if waits else host

    launch, busy, waits = np.array(launches, float).T
    on_device, on_host = critical_path(launch, busy, np.union1d(np.flatnonzero(waits), [len(launches) - 1]))
    assert busy[on_device].sum() + launch[on_host].sum() == pytest.approx(device)

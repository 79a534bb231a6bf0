import time

import torch

from runcast.base.timing.clocks import WALL
from runcast.measure.operators.machine_speed import MachineSpeed
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options


def test_the_pace_is_read_during_a_long_call_and_the_clock_leaves_that_out():
    machine_speed, readings = MachineSpeed(), []
    machine_speed.read = lambda: (time.sleep(0.01), readings.append(1))
    with machine_speed.throughout() as clock:
        outer, start = time.perf_counter(), clock.mark()
        readings.clear()
        while len(readings) < 3 and time.perf_counter() < outer + 60:
            pass
        seconds = clock.seconds(start, clock.mark())
    assert len(readings) >= 3
    assert 0 < seconds <= time.perf_counter() - outer - 0.03


def test_a_reading_inside_a_traced_model_is_no_operator_of_the_model():
    machine_speed, layer = MachineSpeed(), torch.nn.Tanh()
    layer.register_forward_hook(lambda *_: machine_speed.read())
    trace = trace_workload(load_workload(layer, (torch.ones(4),), options=Options()), clock=WALL)
    assert [op.call.name for op in trace.segments[0].ops] == ["tanh"]

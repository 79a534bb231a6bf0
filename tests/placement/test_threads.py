"""One placed module, called from several threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.placement.backends.protocol import Program
from runcast.placement.placing import place


@pytest.mark.parametrize("name", ["channels-last", "onnxruntime", "openvino", "opencl"])
def test_each_thread_gets_its_own_answer(name, need_backend):
    need_backend(name)
    model, inputs = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval(), torch.randn(200, 1, 3, 24, 24)
    fast = place(model, inputs[0], backends=name, pin={"*": name})
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(fast, inputs))
    assert_close(answers, [model(x) for x in inputs], atol=1e-4, rtol=1e-4)
    assert {layer.backend for layer in fast.report.layers} == {name}
    assert not any("fell back" in note for note in fast.report.notes)


def test_two_threads_are_inside_a_reentrant_program_at_once(plugin):
    meetings = []

    class Reentrant(plugin):
        def compile(self, segment, threads):
            return Program(super().compile(segment, threads), is_reentrant=True)

    def meet(segment, outputs):
        for barrier in meetings:
            barrier.wait()
        return outputs

    x = torch.ones(1, 2)
    fast = place(nn.Linear(2, 2), x, backends=[Reentrant(spoil=meet)], pin={"*": "replay"})
    meetings.append(threading.Barrier(2, timeout=20))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fast, [x, x]))
    assert not meetings[0].broken


def test_a_plug_in_is_entered_by_one_thread_at_a_time(plugin):
    inside, crowds = [], []

    def linger(segment, outputs):
        inside.append(None)
        time.sleep(0.002)
        crowds.append(len(inside))
        inside.pop()
        return outputs

    x = torch.ones(1, 2)
    fast = place(nn.Linear(2, 2), x, backends=[plugin(spoil=linger)], pin={"*": "replay"})
    crowds.clear()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast, [x] * 20))
    assert crowds == [1] * 20

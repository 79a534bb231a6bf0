import itertools

import pytest
import torch
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

import runcast
from runcast.base.errors import RuncastError
from runcast.base.timing.sampling import Budget, time_call
from runcast.measure import measured_profile
from runcast.measure.device_clocks import clock_for, find_torch_device, torch_threads, wall_clock_for
from runcast.trace.summary import trace_of


class Simulated:
    def __init__(self):
        self.now = 0.0

    def mark(self):
        return self.now

    def seconds(self, start, end):
        return end - start

    def charge(self, module, seconds):
        module.register_forward_hook(lambda *_: setattr(self, "now", self.now + seconds))


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr(
        measured_profile, "_BUDGET", Budget(seconds=0, min_samples=3, warmup_seconds=0, min_sample_seconds=0)
    )


def test_every_operator_of_both_passes_is_timed_and_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    trace = trace_of(runcast.profile(model, (torch.randn(4, 8),), mode="train", measure=True))
    assert all(op.seconds > 0 for op in trace.segments[0].ops)
    assert {op.phase for op in trace.segments[0].ops} == {"forward", "backward", "optimizer"}
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_the_total_is_not_the_sum_of_instrumented_operators(monkeypatch):
    wall, slow, model = Simulated(), Simulated(), nn.Linear(8, 8)
    wall.charge(model, 0.25)
    slow.mark = itertools.count(step=100).__next__
    monkeypatch.setattr(measured_profile, "wall_clock_for", lambda device: wall)
    monkeypatch.setattr(measured_profile, "clock_for", lambda device: slow)
    trace = trace_of(runcast.profile(model, (torch.randn(4, 8),), measure=True))
    assert trace.measured.samples_seconds == (0.25,) * 3
    assert trace.segments[0].ops[0].seconds >= 100


@pytest.mark.parametrize("beams", [1, 2])
def test_the_first_token_includes_the_encoder(monkeypatch, beams):
    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, vocab_size=30, decoder_start_token_id=0)
    model, clock = T5ForConditionalGeneration(config), Simulated()
    clock.charge(model.encoder, 1.0)
    clock.charge(model.decoder, 0.125)
    monkeypatch.setattr(measured_profile, "wall_clock_for", lambda device: clock)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams}
    inputs = (torch.ones(1, 4, dtype=torch.long),)
    measured = trace_of(runcast.profile(model, inputs, settings, mode="generate", measure=True)).measured
    assert (measured.first_token_seconds, measured.per_token_seconds) == pytest.approx((1.125, 0.125))


def test_an_absent_device_is_refused_with_those_present():
    with pytest.raises(RuncastError, match="It has: cpu"):
        find_torch_device("cuda:99")


def test_the_thread_count_is_restored():
    before = torch.get_num_threads()
    with torch_threads(1):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("clock", [clock_for, wall_clock_for])
def test_a_gpu_clock_waits_for_the_work(clock):
    matrix = torch.randn(4096, 4096, device="cuda")
    time_call(lambda: matrix @ matrix, clock=clock("cuda"))
    assert torch.cuda.current_stream().query()

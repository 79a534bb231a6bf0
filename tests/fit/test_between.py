import pytest
import torch
from torch import nn

import runcast
from runcast.fit.calibration_fit import fit_device
from runcast.step.costs.calibrated.between import between_counts
from runcast.step.costs.calibrated.heap import fresh_bytes
from runcast.trace.summary import trace_of

MIB = 2**20


def chain(mebibytes, layers, **options):
    inputs = (torch.empty(mebibytes * MIB // 4, device="meta", requires_grad="mode" in options),)
    return runcast.profile(nn.Sequential(*(nn.Tanh() for _ in range(layers))), inputs, **options)


def segment(*arguments, **options):
    return trace_of(chain(*arguments, **options)).segments[0]


def test_each_very_large_output_is_fresh_memory():
    assert fresh_bytes(segment(40, 5)) == 5 * 40 * MIB


def test_small_outputs_that_take_turns_reuse_their_memory():
    assert fresh_bytes(segment(4, 5)) == 0


def test_activations_that_pile_up_in_training_are_partly_given_back_each_step():
    assert 10 * MIB < fresh_bytes(segment(1, 40, mode="train")) < 42 * MIB


def test_only_large_operators_evict_the_interpreter_from_the_shared_cache():
    small, large = between_counts(segment(1, 6)), between_counts(segment(100, 6))
    assert small["operator"] == large["operator"] == 6
    assert small["autograd"] == small["generate_step"] == 0
    assert large["shared_cache_refill"] > 10 * small["shared_cache_refill"]


def test_a_prediction_on_a_cpu_is_its_kernels_plus_its_page_faults(toy):
    rows = toy.sweep(fresh_byte_seconds=1e-9)
    expected = 5 * (toy.true_seconds(toy.relu(10 * MIB)) + 40 * MIB * 1e-9)
    prediction = runcast.predict(chain(40, 5), on=fit_device(rows, "toy"))
    assert prediction.seconds == pytest.approx(expected, rel=0.03)
    assert prediction.low_seconds < expected < prediction.high_seconds

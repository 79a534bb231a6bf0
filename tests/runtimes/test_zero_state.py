"""The bytes for each parameter are those that DeepSpeed 0.20.4 holds on rank 0 of two, on its CPU accelerator."""

import pytest
import torch
from torch import nn

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.step.pricing import price

WIDTH, LAYERS = 2048, 64
PARAMETERS = LAYERS * WIDTH**2
OFFLOADED = {"shard": "zero3", "offload": "optimizer", "offload_parameters": True}


@pytest.fixture(scope="module")
def profile():
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU()) for _ in range(LAYERS))
        model, inputs = nn.Sequential(*blocks).bfloat16(), torch.ones(8, WIDTH, dtype=torch.bfloat16)
    return runcast.profile(model, (inputs,), mode="train")


def step_of(profile, **options):
    (job,) = parse_jobs(profile, "a100-sxm-40gb", {"framework": "deepspeed", "dp": 2, "accumulate": 2, **options})
    return price(job)


def per_parameter(memory):
    return tuple(size / PARAMETERS for size in (memory.weights_bytes, memory.gradients_bytes, memory.optimizer_bytes))


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ({}, (2, 2, 12)),
        ({"shard": "zero1"}, (2, 2, 6)),
        ({"shard": "zero2"}, (2, 1, 6)),
        ({"shard": "zero3"}, (1, 1, 6)),
        ({"shard": "zero3", "fp32_gradients": True}, (1, 2, 6)),
    ],
)
def test_each_stage_holds_what_deepspeed_does(profile, options, held):
    assert per_parameter(step_of(profile, **options).memory) == pytest.approx(held, abs=0.07)  # two gathered layers


@pytest.mark.parametrize(
    ("options", "on_device", "on_host"),
    [
        ({"shard": "zero1", "offload": "optimizer"}, (2, 2, 0), (0, 0, 6)),
        ({"shard": "zero2", "offload": "optimizer"}, (2, 0, 0), (0, 1, 6)),
        (OFFLOADED, (0, 0, 0), (1, 1, 6)),
        (OFFLOADED | {"dp": 1}, (0, 0, 0), (2, 2, 12)),
    ],
)
def test_offloading_moves_the_shards_to_the_host(profile, options, on_device, on_host):
    step = step_of(profile, **options)
    assert per_parameter(step.memory) == pytest.approx(on_device, abs=0.07)
    assert per_parameter(step.host_memory) == pytest.approx(on_host)


def test_offloaded_weights_cross_to_the_device_in_both_passes_of_each_micro_batch(profile):
    options = OFFLOADED | {"dp": 1, "cuda_graphs": "full"}  # or the copies hide behind the host's hooks
    kept, offloaded = (step_of(profile, **options | {"offload_parameters": on}) for on in (False, True))
    least_seconds = 4 * 2 * PARAMETERS / offloaded.job.cluster.slot_bytes_per_second
    assert 0.8 * least_seconds < offloaded.seconds() - kept.seconds() < 2 * least_seconds


def test_whole_weights_stay_on_the_device_as_in_deepspeed_and_a_note_says_so(profile):
    step = step_of(profile, shard="zero2", offload_parameters=True)
    assert step.memory == step_of(profile, shard="zero2").memory
    assert any("The weights stay on the device" in note for note in step.lowered.notes)

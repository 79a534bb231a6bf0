from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast import RuncastError
from runcast.hardware.catalogue import find_device
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.prediction.predictor import predict_job
from runcast.runtimes.kernels import Matmul
from runcast.runtimes.passes.scratch import add_scratch
from runcast.runtimes.peak import total_bytes
from runcast.runtimes.runtime import OwnPass, Runtime
from runcast.step.pricing import price

LAYOUTS = [{}, {"tp": 2}, {"dp": 16, "shard": "fsdp"}, {"dp": 4, "shard": "zero1", "accumulate": 2}]
LAYOUTS += [{"pp": 3, "accumulate": 6}, {"pp": 3, "dp": 2, "cp": 2, "accumulate": 3}]
TRAINING = {"mode": "train", "batch": 2, "seq": 512}


def job_of(profile, on="h100-sxm", **options):
    (job,) = parse_jobs(profile, on, options)
    return job


@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(["pytorch", "megatron", "torchtitan"]),
    st.sampled_from(["none", "activations", "both"]),
    st.sampled_from(["eager", "compiled"]),
    st.sampled_from(["h100-sxm", "l4"]),
)
def test_phases_and_bounds_each_account_for_the_whole_step(llama, layout, framework, offload, engine, device):
    job = job_of(llama(**TRAINING), device, framework=framework, offload=offload, engine=engine, **layout)
    step = price(job).scaled(1.5)
    for parts in (step.by_phase(), step.by_limit()):
        assert sum(parts.values()) == pytest.approx(step.seconds(), rel=1e-9)
        assert min(parts.values()) >= 0


@pytest.mark.parametrize("engine", ["eager", "compiled", "serving", "tgis"])
def test_bounds_account_for_a_whole_generation(llama, engine):
    step = price(job_of(llama(mode="generate", batch=2, seq=8, new_tokens=3), engine=engine, tp=2))
    assert sum(step.by_limit().values()) == pytest.approx(step.seconds(), rel=1e-9)
    assert step.seconds("prefill") + step.seconds("decode") == pytest.approx(step.seconds())


def test_an_engines_launches_do_the_models_arithmetic_once(llama):
    step = price(job_of(llama(mode="generate", batch=5, seq=7000, new_tokens=3), engine="serving"))
    kernels = (step.lowered.kernels[number] for number in step.timeline.kernel)
    counted = zip(kernels, step.launch_counts(), strict=True)
    macs = sum(kernel.macs * count for kernel, count in counted if isinstance(kernel, Matmul))
    layer_weights = 2 * 2048 * 2048 + 2 * 2048 * 512 + 3 * 2048 * 5632
    assert macs == pytest.approx(5 * 7002 * 3 * layer_weights + 5 * 3 * 2048 * 32000, rel=0.001)


def test_a_job_is_hashable_and_changes_by_the_names_of_its_options(llama):
    job = job_of(llama(**TRAINING), prices={"l4": 1.0})
    changed = job.changed(dp=2, shard="fsdp", recompute="full", batch=4, gpus_per_node=2)
    assert (changed.layout.dp, changed.runtime.training.recompute, changed.trace.options.batch) == (2, "full", 4)
    assert len({job, job.changed(dp=1), changed}) == 2
    with pytest.raises(RuncastError, match="Set dp to 2 or more"):
        job.changed(shard="fsdp")


def test_an_offloaded_optimizer_lies_in_the_hosts_memory(llama):
    profile = llama(**TRAINING, dtype="fp32")
    assert price(job_of(profile)).host_memory is None
    step = price(job_of(profile, offload="optimizer", dp=4, shard="fsdp"))
    assert step.memory.optimizer_bytes == 0
    assert step.host_memory.optimizer_bytes == pytest.approx(2 * 4 * profile.params / 4, rel=0.001)


def test_offloaded_activations_of_every_micro_batch_in_flight_lie_in_the_hosts_memory(llama):
    steps = [price(job_of(llama(**TRAINING), offload="activations", pp=3, accumulate=n)) for n in (1, 3)]
    one, three = (step.lowered.host_lifetimes[0].live_bytes().sum(axis=0).max() for step in steps)
    assert three == pytest.approx(3 * one, rel=0.01)


def first_layer_on_host(graph, context):
    for node in graph.nodes:
        node.on_host = node.op.module.startswith("model.layers.0.")
    for buffer in graph.buffers:
        buffer.on_host = buffer.name.startswith("model.layers.0.")


def test_a_step_can_span_two_devices_with_memories_of_their_own(llama):
    runtime = Runtime(passes=(OwnPass(first_layer_on_host, after=add_scratch),))
    job, slow = job_of(llama(batch=8, seq=2048)), find_device("l4")
    split = replace(job, host=slow)
    vars(split)["runtime"] = runtime
    fast_alone, slow_alone, both = price(job), price(job.on(slow)), price(split)

    def layer_seconds(step, layer):
        by_module = zip(step.trace.modules, step.by_module(), strict=True)
        return sum(seconds for path, seconds in by_module if path.startswith(f"model.layers.{layer}."))

    assert layer_seconds(both, 0) == pytest.approx(layer_seconds(slow_alone, 0))
    assert layer_seconds(both, 1) == pytest.approx(layer_seconds(fast_alone, 1))
    moved = layer_seconds(slow_alone, 0) - layer_seconds(fast_alone, 0)
    assert both.seconds() == pytest.approx(fast_alone.seconds() + moved, rel=0.01)
    layer_bytes = 2 * (2 * 2048 * 2048 + 2 * 2048 * 512 + 3 * 2048 * 5632 + 2 * 2048)
    assert total_bytes(both.host_memory) == layer_bytes
    assert both.memory.weights_bytes == fast_alone.memory.weights_bytes - layer_bytes

    too_small = replace(job, host=replace(slow, memory_bytes=layer_bytes - 1))
    vars(too_small)["runtime"] = runtime
    assert (predict_job(split).prediction.fits, predict_job(too_small).prediction.fits) == (True, False)

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import runcast
from runcast import RuncastError
from runcast.trace.summary import trace_of
from runcast.trace.trace import Measured

GPU = "a100-sxm-80gb"
GENERATE = {"mode": "generate", "batch": 2, "seq": 64, "new_tokens": 30}


def test_parts_of_a_prediction_add_up(llama):
    p = runcast.predict(llama(**GENERATE), on="A100 SXM 80GB")
    assert p.device == GPU
    assert p.low_seconds < p.seconds < p.high_seconds
    assert p.prefill_seconds + 29 * p.decode_step_seconds == pytest.approx(p.seconds)
    assert sum(p.bound_seconds.values()) == pytest.approx(p.seconds)
    assert p.tokens_per_second == pytest.approx(2 * 30 / p.seconds)
    document = json.loads(json.dumps(p.to_dict()))
    assert sum(document["memory"].values()) == document["peak_memory_bytes"]
    assert "model.layers.*.mlp.down_proj" in document["module_seconds"]


def test_single_token_has_no_decode_step(llama):
    p = runcast.predict(llama(mode="generate", new_tokens=1), on=GPU)
    assert (p.prefill_seconds, p.decode_step_seconds) == (p.seconds, None)


def test_large_product_is_compute_bound_and_slows_with_the_clock():
    model = nn.Linear(8192, 8192, device="meta", dtype=torch.float16)
    profile = runcast.profile(model, (torch.ones(8192, 8192, device="meta", dtype=torch.float16),))
    free, locked = runcast.predict(profile, on=GPU), runcast.predict(profile, on=GPU, clock_mhz=705)
    assert free.bound == "compute"
    assert 2 * 8192**3 / 312e12 < free.seconds < 2 * 2 * 8192**3 / 312e12
    assert locked.seconds > 2 * 8192**3 / 156e12


@settings(max_examples=12)
@given(st.integers(1, 64), st.sampled_from(["eager", "compiled", "serving"]), st.sampled_from(["l4", "h100-sxm"]))
def test_twice_the_batch_never_takes_less_time_or_memory(llama, batch, engine, device):
    small, large = (
        runcast.predict(llama(batch=2, seq=256), batch=n, on=device, engine=engine) for n in (batch, 2 * batch)
    )
    assert large.seconds >= small.seconds
    assert large.peak_memory_bytes > small.peak_memory_bytes


def test_one_device_that_cannot_run_it_raises_but_in_a_list_has_an_error(llama):
    with pytest.raises(RuncastError, match="t4 has no bf16"):
        runcast.predict(llama(), on="t4")
    assert [each.seconds is None for each in runcast.predict(llama(), on="t4,l4")] == [True, False]


def test_job_is_whole_steps_on_all_the_devices(llama):
    profile = llama(mode="train", batch=2, seq=256)
    p = runcast.predict(profile, on=GPU, dp=4, tokens=2048 * 1000 - 5, prices={"A100 SXM 80GB": 1.5})
    assert p.job_hours == pytest.approx(1000 * p.seconds / 3600)
    assert p.job_cost == pytest.approx(p.job_hours * 4 * 1.5)
    assert p.cost_per_million_samples == pytest.approx(256 * p.cost_per_million_tokens)
    assert "bare training loop" in " ".join(p.notes)


def test_measured_total_carries_its_ratio_to_other_devices(llama):
    profile = llama(batch=2, seq=256)
    source, target = runcast.predict(profile, on=["rtx-3090", "h100-sxm"])
    same, scaled = runcast.predict(
        profile, on=["rtx-3090", "h100-sxm"], measured_seconds={"RTX 3090": 1.5 * source.seconds}
    )
    assert same.seconds == pytest.approx(1.5 * source.seconds)
    assert target.seconds < scaled.seconds <= 1.5001 * target.seconds
    assert scaled.basis.startswith("Scaled from")
    in_milliseconds = runcast.predict(profile, on="h100-sxm", measured_seconds={"rtx-3090": 1000 * source.seconds})
    assert "Check the unit" in " ".join(in_milliseconds.notes)


def measured_on(device, slow_factor):
    """A product and a ReLU as if timed on `device`, where the ReLU ran `slow_factor` times slower than predicted."""
    model = nn.Sequential(nn.Linear(4096, 4096, device="meta"), nn.ReLU())
    profile = runcast.profile(model, (torch.ones(8192, 4096, device="meta"),))
    expected = runcast.predict(profile, on="t4").module_seconds
    seconds = {"0": expected["0"], "1": slow_factor * expected["1"]}
    trace = trace_of(profile)
    segment = replace(
        trace.segments[0], ops=tuple(op._replace(seconds=seconds[op.module]) for op in trace.segments[0].ops)
    )
    return runcast.Profile(replace(trace, segments=(segment,), measured=Measured(device, (sum(seconds.values()),))))


def test_measured_profile_is_scaled_operator_by_operator():
    profile = measured_on("Tesla T4", 5)
    assert runcast.predict(profile, on="t4").seconds == pytest.approx(profile.measured_seconds)
    scaled, plain = runcast.predict(profile, on=GPU), runcast.predict(profile, on=GPU, measured_seconds={})
    assert scaled.module_seconds["0"] == pytest.approx(plain.module_seconds["0"], rel=0.01)
    assert scaled.module_seconds["1"] == pytest.approx(5 * plain.module_seconds["1"], rel=0.01)
    assert "operator by operator" in scaled.basis


def test_measurements_from_an_unknown_machine_are_set_aside_openly():
    profile = measured_on("Some CPU", 5)
    prediction = runcast.predict(profile, on=GPU)
    assert prediction.seconds == runcast.predict(profile, on=GPU, measured_seconds={}).seconds
    assert "runcast calibrate" in " ".join(prediction.notes)


@torch.library.custom_op("predict_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_operator_without_a_formula_is_named():
    class Model(nn.Module):
        def forward(self, x):
            return mystery(x)

    notes = runcast.predict(runcast.profile(Model(), (torch.ones(8),)), on=GPU).notes
    assert any("lack of a formula: predict_test::mystery" in note for note in notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on": "h10"}, 'unknown device "h10"'),
        ({"on": []}, "no device was named"),
        ({"on": 7}, "given by name"),
        ({"engine": "onnx"}, "Choose from eager, compiled, llama.cpp, mlx, serving"),
        ({"tp": 0}, "tp must be a whole number"),
        ({"dp": 10**9}, "over the limit"),
        ({"shard": "fsdp"}, "Set dp to 2 or more"),
        ({"accumulate": 2}, 'accumulate needs mode "train"'),
        ({"clock_mhz": float("nan")}, "clock_mhz must be a number above zero"),
        ({"interconnect": "carrier pigeon"}, "unknown interconnect"),
        ({"measured_seconds": {"l4": -1}}, "above zero"),
        ({"measured_seconds": 0.2}, "must map devices to times"),
        ({"measured_seconds": {"t4": 1}}, "cannot scale from the time measured on t4"),
        ({"tokens": 5, "samples": 5}, "Give one of them"),
        ({"prices": {"l4": "cheap"}}, "price of l4"),
        ({"engien": "eager"}, 'unknown workload option "engien"'),
    ],
)
def test_bad_arguments_name_their_cause(llama, arguments, message):
    with pytest.raises(RuncastError, match=message):
        runcast.predict(llama(), **{"on": GPU, **arguments})


def test_training_refuses_what_cannot_train(llama):
    profile = llama(mode="train", batch=2, seq=256)
    with pytest.raises(RuncastError, match="does not train"):
        runcast.predict(profile, on=GPU, engine="serving")
    with pytest.raises(RuncastError, match="lora_rank"):
        runcast.predict(profile, on=GPU, quantize="int4")

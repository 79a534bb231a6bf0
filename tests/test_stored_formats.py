"""Files as earlier releases wrote them. The figures are those of the inputs, or what that release gave."""

import json
import shutil
from pathlib import Path

import pytest

import runcast
from runcast.hardware.catalogue import find_device
from runcast.hardware.own_prices import price_of
from runcast.trace.summary import trace_of
from runcast.trace.trace import RecordedLayout

STORED = Path(__file__).with_name("stored")


def test_a_scripts_profile_keeps_its_layout_its_length_and_its_lines():
    profile = runcast.load(STORED / "runcast-profile-v2/script.json")
    assert (profile.params, profile.macs) == (2 * 256 * 512 + 512 + 256, 5 * 8 * 256 * 512)
    prediction = runcast.predict(profile, on="h100-sxm")
    assert prediction.dp == 2
    assert prediction.job_hours == pytest.approx(1000 * prediction.seconds / 3600)
    assert any(op.compiled and op.line == "ddp.py:6" for segment in trace_of(profile).segments for op in segment.ops)


def test_a_profile_of_version_3_keeps_what_its_script_showed():
    profile = runcast.load(STORED / "runcast-profile-v3/script.json")
    trace = trace_of(profile)
    assert (profile.params, profile.macs) == (2 * 256 * 512 + 512 + 256, 2 * 5 * 8 * 256 * 512)
    assert trace.loop.layout == RecordedLayout(dp=4, accumulate=2, shard="fsdp", shard_group=2)
    assert (trace.other_optimizers, trace.cuda_graphs, trace.loop.total_steps) == (("RMSprop",), True, 1000)
    assert runcast.predict(profile, on="h100-sxm").dp == 4


def test_a_quantised_generation_stays_quantised():
    profile = runcast.load(STORED / "runcast-profile-v2/quantized.json")
    assert profile.params == 2 * 512 * 128 + 4 * 128 * 128 + 3 * 128 * 256 + 3 * 128
    quantised, plain = (runcast.predict(profile, on="l4", **more) for more in ({}, {"quantize": "none"}))
    saved_bytes = plain.peak_memory_bytes - quantised.peak_memory_bytes
    assert saved_bytes == pytest.approx(1.5 * (4 * 128 * 128 + 3 * 128 * 256), rel=0.05)


def test_a_device_keeps_its_links(runcast_home):
    shutil.copytree(STORED / "runcast-device-v2", runcast_home / "devices")
    device = find_device("linked-gpu")
    assert (device.memory_bytes, device.node_devices, device.link_devices) == (64 * 2**30, 4, 4)


def test_an_updated_price_is_used_and_its_machines_of_ten_stop_no_cluster(runcast_home):
    shutil.copy(STORED / "runcast-prices-v1/prices.json", runcast_home)
    price = price_of("h100-sxm")
    assert (price.per_hour, price.provider, price.rented(16)) == (2.8, "runpod", 16)


def test_a_block_model_predicts_as_it_did(cli):
    model = STORED / "runcast-block-model-v2/graph.safetensors"
    result = cli("blocks", "predict", "4801d8", "480fafc04801d8", "488b00", "--cpu", "skl", "--model", model, "--json")
    cycles = [block["cycles_per_iteration"] for block in json.loads(result.stdout)]
    assert cycles == pytest.approx([0.997, 4.157, 3.993], rel=0.01)

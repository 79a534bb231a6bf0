import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast import RuncastError
from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.hardware.cluster import Wiring
from runcast.runtimes.kernels import Collective
from runcast.step.costs.choosing import cost_model_for

SIZE = 2**32


def seconds(device, devices, kind="all_gather", stride=1, **wiring):
    model = cost_model_for(find_device(device), Wiring(**wiring))
    return model.price([Collective(kind, SIZE, devices, stride=stride)]).seconds[0]


def gb_per_second(device, devices, **settings):
    return SIZE * (devices - 1) / devices / seconds(device, devices, **settings) / 1e9


@pytest.mark.parametrize(
    ("device", "devices", "settings", "link_gb_s"),
    [
        ("mi300x", 2, {}, 64),
        ("mi300x", 4, {}, 192),
        ("mi300x", 8, {}, 448),
        ("mi300x", 2, {"interconnect": "64GB/s"}, 64),
        ("h200-nvl", 4, {}, 450),
        ("a40", 2, {"interconnect": "nvlink"}, 56),
        ("rtx-a6000", 2, {"interconnect": "nvlink"}, 56),
        ("l4", 2, {"interconnect": "pcie5"}, 32),
        ("gb200", 72, {}, 900),
        ("h100-sxm", 8, {"stride": 8}, 50),  # one device in each node
        ("h100-sxm", 64, {"network": "100GB/s"}, 100),
        ("h100-sxm", 64, {"interconnect": "infiniband"}, 50),
        ("h100-sxm", 64, {"interconnect": "nvlink"}, 450),
        ("h100-sxm", 8, {"gpus_per_node": 4, "network": "ethernet"}, 12.5),
    ],
)
def test_a_large_collective_runs_near_the_rate_of_the_slowest_link_that_it_crosses(
    device, devices, settings, link_gb_s
):
    assert 0.5 < gb_per_second(device, devices, **settings) / link_gb_s < 1


def test_past_a_bridge_or_a_node_the_next_link_takes_over():
    assert gb_per_second("h200-nvl", 8) < 4 * 64
    assert gb_per_second("a40", 4, interconnect="nvlink") < 56
    assert seconds("a100-sxm-80gb", 64) > seconds("a100-sxm-80gb", 64, interconnect="nvlink")
    assert gb_per_second("l40s", 16) < 12.5
    (note,) = cost_model_for(find_device("h100-sxm")).price([Collective("all_reduce", SIZE, 64)]).notes
    assert "network of 400 GB/s a node" in note


@given(st.sampled_from(shipped_devices()), st.sampled_from([2, 4, 8, 64]), st.integers(1, 1000))
def test_a_faster_typed_link_is_never_slower(device, devices, rate):
    slow, fast = (seconds(device.name, devices, interconnect=f"{each}GB/s") for each in (rate, rate + 1))
    assert fast < slow


@pytest.mark.parametrize(("device", "rate"), [("l40s", "32GB/s"), ("h100-sxm", "450GB/s"), ("mi300x", "448GB/s")])
def test_typing_a_devices_own_rate_changes_nothing(device, rate):
    assert seconds(device, 8, interconnect=rate) == pytest.approx(seconds(device, 8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"interconnect": "nvlink"}, "l4 has no nvlink"),
        ({"network": "pcie4"}, "does not join nodes"),
        ({"network": "400Gbps"}, "bits"),
    ],
)
def test_a_link_that_cannot_be_there_is_refused(settings, message):
    with pytest.raises(RuncastError, match=message):
        seconds("l4", 2, **settings)

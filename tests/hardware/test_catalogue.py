import json
from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.base.files.tables import read_table
from runcast.hardware.catalogue import all_devices, device_document, find_device, load_device, shipped_devices

STORED = Path(__file__).parents[1] / "stored/runcast-device-v1/my-gpu.json"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("H100 SXM", "h100-sxm"),
        ("h100_sxm", "h100-sxm"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("Tesla V100-SXM2-16GB", "v100-dgx1"),
        ("RTX PRO 6000 Max-Q", "rtx-pro-6000-maxq"),
        ("AMD Instinct MI300X", "mi300x"),
        ("AMD Instinct MI300X OAM", "mi300x"),
        ("AMD Instinct MI250X/MI250", "mi250x"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA GB10", "gb10"),
        ("NVIDIA RTX A2000 12GB", "rtx-a2000-12gb"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "rtx-4000-sff-ada"),
        ("NVIDIA RTX PRO 4500 Blackwell", "rtx-pro-4500"),
    ],
)
def test_names_match_whatever_the_case_spacing_or_brand(typed, name):
    assert find_device(typed).name == name


def test_no_name_alias_or_title_stands_for_two_devices():
    for device in shipped_devices():
        assert {find_device(name).name for name in (device.name, device.title, *device.aliases)} == {device.name}


def test_every_shipped_device_is_complete_and_cites_a_source():
    for device in shipped_devices():
        assert device.source
        assert not device.assumptions
        lanes = device.flops_per_second["fp32"] / (2 * device.multiprocessors * device.clock_mhz * 1e6)
        assert round(lanes / 64, 1) in (1, 2), device.name


def test_memory_is_what_a_program_can_use():
    usable = {"rtx-4090": 23.5, "rtx-5090": 31.4, "b200": 178.35, "t4": 14.56}
    assert {name: find_device(name).memory_bytes / 2**30 for name in usable} == pytest.approx(usable)
    assert [device.name for device in shipped_devices() if device.memory_bytes % (2 * 2**30) == 0] == []


def test_cards_with_eight_lanes_have_half_their_generations_rate():
    rates = {"rtx-4060": 16e9, "rtx-4060-ti": 16e9, "rtx-2000-ada": 16e9, "rtx-5060": 32e9, "rtx-5060-ti": 32e9}
    assert {name: find_device(name).link_bytes_per_second for name in rates} == rates


@pytest.mark.parametrize(("name", "petaflops"), [("b200", 9), ("b300", 14), ("gb300", 15), ("rtx-5090", 1.676)])
def test_the_fp4_peak_is_not_always_twice_that_of_fp8(name, petaflops):
    assert find_device(name).flops_per_second["fp4"] == pytest.approx(petaflops * 1e15)


def test_an_unknown_name_gets_suggestions():
    with pytest.raises(RuncastError, match=r'unknown device "h10"\. Did you mean h100-sxm'):
        find_device("h10")
    with pytest.raises(RuncastError, match=r"Did you mean m4-pro"):
        find_device("m4-pr")


def test_the_catalogue_agrees_with_the_published_tables(shared_data):
    for path in shared_data.glob("gpu/*/specs.csv"):
        for row in read_table(path, ["device"]):
            device = find_device(row.text("device"))
            assert device.name == row.text("device")
            if device.name != "rtx-pro-6000-server":  # its source note says why
                assert device.memory_bytes_per_second == pytest.approx(row.number("mem_bw_gb_s") * 1e9, rel=0.03)
            for dtype in ("fp32", "bf16"):
                if row.text(f"{dtype}_tflops"):
                    assert device.flops_per_second[dtype] == pytest.approx(
                        row.number(f"{dtype}_tflops") * 1e12, rel=0.04
                    )


def test_a_version_1_file_opens_whole():
    assert json.loads(json.dumps(device_document(load_device(STORED)))) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    "damage", [{"clock_mhz": 0}, {"flops_per_second": {}}, {"architecture": "x"}, {"name": "../x"}]
)
def test_a_damaged_device_is_named_and_leaves_the_others_usable(runcast_home, damage):
    (runcast_home / "devices").mkdir()
    (runcast_home / "devices/my-gpu.json").write_text(json.dumps(json.loads(STORED.read_text()) | damage))
    for action in (all_devices, lambda: find_device("my-gpu")):
        with pytest.raises(RuncastError, match=r"my-gpu\.json is a damaged"):
            action()
    assert find_device("t4").name == "t4"

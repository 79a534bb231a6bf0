import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import (
    all_devices,
    device_document,
    find_device,
    listed_devices,
    load_device,
    parse_device,
    save_device,
)
from runcast.hardware.machines import cpu_of, usual_host, with_memory
from runcast.hardware.shipped import personal_devices
from runcast.jobs.parsing import find_devices

GIB = 2**30
STORED = Path(__file__).parents[1] / "stored/runcast-device-v3/my-mini-pc.json"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Apple M4 Max (40-core GPU)", "m4-max"),
        ("Apple M4 Max (32-core GPU)", "m4-max-32c"),
        ("Apple M2 Max (CPU)", "m2-max-cpu"),
        ("M4 Pro 48 GB", "m4-pro-48gb"),
        ("m4-pro-48gb-cpu", "m4-pro-48gb-cpu"),
        ("AMD RX 7900 XT", "rx-7900-xt"),
        ("AMD Radeon RX 7900 XTX", "rx-7900-xtx"),
        ("AMD RYZEN AI MAX+ 395 w/ Radeon 8060S", "ryzen-ai-max-395"),
        ("AMD Ryzen 9 7950X 16-Core Processor", "ryzen-9-7950x"),
        ("AMD Ryzen 7 5800H with Radeon Graphics", "ryzen-7-5800h"),
        ("AMD Ryzen Threadripper PRO 5945WX 12-Cores", "threadripper-pro-5945wx"),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", "rtx-4070-laptop"),
        ("RTX 3060 12GB", "rtx-3060"),
        ("Intel 265K", "core-ultra-7-265k"),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "core-i9-13900k"),
        ("i9-13900KF", "core-i9-13900k"),
        ("Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", "xeon-e5-2680-v4"),
        ("INTEL(R) XEON(R) PLATINUM 8480+", "xeon-platinum-8480"),
        ("Intel(R) Arc(TM) B580 Graphics", "arc-b580"),
        ("Raspberry Pi 5 Model B Rev 1.0", "raspberry-pi-5"),
        ("Pi 5 - 16GB", "raspberry-pi-5-16gb"),
        ("dgx-spark-128gb", "gb10"),
    ],
)
def test_a_machine_is_found_as_systems_and_people_print_it(typed, name):
    assert find_device(typed).name == name


def test_every_entry_is_complete_and_is_the_only_one_of_its_names():
    for device in personal_devices():
        assert (bool(device.source), device.assumptions) == (True, ()), device.name
        assert {find_device(name).name for name in (device.name, device.title, *device.aliases)} == {device.name}
        assert parse_device(json.loads(json.dumps(device_document(device))), "it").processor == device.processor


def test_every_owned_machine_of_the_public_tables_is_listed_with_their_bandwidth(shared_data):
    with (shared_data / "local/devices.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["measured_read_source"] != "sparecores"]
    found = {row["device"]: find_device(row["device"]).memory_bytes_per_second / 1e9 for row in rows}
    stated = {row["device"]: float(row["mem_bw_gb_s"]) for row in rows if row["mem_bw_gb_s"]}
    stated["AMD RX 6650 XT"] = 17.5 * 128 / 8  # the table has the 6600 XT's
    assert {name: found[name] for name in stated} == pytest.approx(stated, rel=0.03)


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("m1-16gb", 10922.67 / 1024),
        ("m1-max-32gb", 21845.33 / 1024),
        ("m3-pro-36gb", 27),
        ("m2-ultra-192gb", 144),
        ("ryzen-ai-max-395", 96),
        ("dgx-spark", 119.7),
        ("rtx-4090", 23.5),
        ("ryzen-9-7950x", 0),
    ],
)
def test_the_gpu_takes_its_systems_share_of_the_memory(name, gib):
    assert find_device(name).gpu_memory_bytes / GIB == pytest.approx(gib, rel=1e-4)


def test_a_size_that_comes_only_with_the_smaller_chip_has_its_bandwidth():
    rates = {"m4-max-36gb": 410e9, "m4-max-128gb": 546e9, "m3-max-96gb": 300e9, "m3-max-64gb": 400e9}
    assert {name: find_device(name).memory_bytes_per_second for name in rates} == rates
    assert find_device("m3-max-96gb").memory_bytes == 96 * GIB


def test_a_second_size_replaces_the_first():
    twice = with_memory(find_device("ryzen-9-7950x-128gb"), 96)
    assert (twice.name, twice.title, twice.memory_bytes) == (
        "ryzen-9-7950x-96gb",
        "AMD Ryzen 9 7950X, 96 GiB",
        96 * GIB,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("rtx-4090-48gb", "not listed with 48"), ("m4-0gb", "from 0.25 to 16,384 GiB"), ("rtx-4090-cpu", "separate GPU")],
)
def test_a_machine_that_cannot_exist_is_refused(name, message):
    with pytest.raises(RuncastError, match=message):
        find_device(name)


def test_the_cpu_of_a_unified_machine_keeps_its_memory_and_has_no_gpu():
    mac = find_device("m4-max-128gb")
    cpu = cpu_of(mac)
    assert (mac.kind, cpu.kind, cpu.memory_bytes, cpu.processor.core_count) == ("unified", "cpu", 128 * GIB, 16)
    assert cpu_of(cpu) is cpu


def test_a_cpus_peak_is_its_lanes_times_its_clock():
    # Four cores, each with two 128-bit pipes that multiply and add, at 2.4 GHz.
    assert find_device("raspberry-pi-5").flops_per_second["fp32"] == pytest.approx(4 * 2 * 4 * 2 * 2.4e9)


@pytest.mark.parametrize(
    ("gpu", "kind"), [("rtx-4090", "desktop"), ("rtx-3060", "desktop"), ("rtx-4070-laptop", "laptop"), ("l4", "server")]
)
def test_the_usual_host_is_what_its_title_says(gpu, kind):
    host = usual_host(find_device(gpu))
    assert host.title.startswith(f"a {kind} with {host.processor.core_count} cores and {host.memory_bytes // GIB} GiB")


def test_all_keeps_to_the_main_table_and_the_users_own():
    save_device(replace(find_device("raspberry-pi-5"), name="my-pi", aliases=()))
    names = [device.name for device in find_devices("all")]
    assert names == [device.name for device in all_devices()]
    assert (len(names), names[-1]) == (103 + 1, "my-pi")
    assert {"m4-pro", "my-pi", "h100-sxm"} <= {device.name for device in listed_devices()}
    assert find_device("my-pi-2gb").memory_bytes == 2 * GIB


def test_no_added_device_takes_the_name_of_a_built_in_size():
    with pytest.raises(RuncastError, match="built-in m4-pro-48gb"):
        save_device(replace(find_device("t4"), name="m4-pro-48gb"))
    save_device(replace(find_device("rtx-4090"), name="rtx-4090-48gb", aliases=(), memory_bytes=47 * GIB))
    assert find_device("rtx-4090-48gb").memory_bytes == 47 * GIB


def test_a_version_3_file_opens_whole_and_only_a_processor_needs_that_version():
    device = load_device(STORED)
    assert json.loads(json.dumps(device_document(device))) == json.loads(STORED.read_text())
    assert (device.gpu_memory_bytes, device.processor.core_count) == (48 * GIB, 8)
    assert [device_document(find_device(name))["version"] for name in ("t4", "h100-sxm", "m4")] == [1, 2, 3]


@pytest.mark.parametrize("damage", [{"cores": []}, {"instruction_set": "z80"}, {"read_bytes_per_second": -1}])
def test_a_damaged_processor_is_refused(damage):
    document = json.loads(STORED.read_text())
    with pytest.raises(RuncastError, match="damaged"):
        parse_device(document | {"processor": document["processor"] | damage}, "it")

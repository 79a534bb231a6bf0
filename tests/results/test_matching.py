import subprocess
import sys

from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.results.matching import measured_records
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records
from runcast.trace.workload_options import Options

OPTIONS = {"mode": "forward", "batch": 8, "dtype": "fp16", "image_size": 224}


def test_without_a_store_nothing_is_created_or_imported(runcast_home):
    program = """
import sys
from runcast.results.matching import Device, Options, measured_records
assert measured_records("gpt2", Options(), Device(name="d", memory_bytes=1)) == []
print(sorted({"sqlalchemy", "torch"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
    assert not list(runcast_home.iterdir())


def test_only_the_same_workload_on_the_same_gpu_matches(result):
    same = {"model": "resnet-50", "device": "NVIDIA H100 80GB HBM3", "options": OPTIONS, "details": {"params": 5}}
    own = result(**same)
    imported = result(source="mlperf", model="resnet50", device=same["device"], options={"mode": "forward", "batch": 8})
    changes = [
        {"model": "resnet-50-wide"},
        {"device": "NVIDIA L4"},
        {"device": "2 x NVIDIA H100 80GB HBM3"},
        {"options": OPTIONS | {"dtype": "fp32"}},
        {"options": OPTIONS | {"channels_last": True}},
        {"details": {"params": 6}},
        {"status": "invalid"},
        {"source": "ck", "options": {"mode": "forward", "batch": 8, "dtype": "int8"}},
    ]
    with Database() as database:
        add_records(database, [own, imported, *(result(**same | change) for change in changes)])
    found = measured_records("resnet-50", Options(**OPTIONS), find_device("h100-sxm"), params=5)
    assert [(each["id"], each["source"]) for each in found] == [(imported.id, "mlperf"), (own.id, "runcast")]


def test_a_calibrated_cpu_matches_its_hardware_id_and_threads(result):
    records = [
        result(options=OPTIONS, host={"hardware_id": machine}, choices={"device": kind, "threads": threads})
        for machine, kind, threads in [("abc", "cpu", 2), ("abc", "cpu", 1), ("xyz", "cpu", 2), ("abc", "cuda", 2)]
    ]
    with Database() as database:
        add_records(database, records)
    calibration = {"host": {"hardware_id": "abc"}, "threads": 2}
    device = Device(name="local", memory_bytes=1, architecture="cpu", calibration=calibration)
    assert [each["id"] for each in measured_records("net", Options(**OPTIONS), device)] == [records[0].id]

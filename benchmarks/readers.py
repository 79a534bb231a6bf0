"""Whether each reader's time and memory keep pace with its file, at a usual size and at ten times that.

    python benchmarks/readers.py [NAME...]

Ratios are per item in the file, large over small: 1 is linear, 10 quadratic, and less than 1 a fixed cost or a stream.
Memory is the peak of Python's and NumPy's allocations. Exits with 1 if a ratio passes 1.5.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tracemalloc
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import runcast
from runcast.base.timing.sampling import Budget, race
from runcast.blocks.block import Tally
from runcast.blocks.formats.messages import record_of
from runcast.blocks.formats.reading import read_files
from runcast.blocks.formats.textproto import as_text
from runcast.blocks.formats.tfrecord import framed
from runcast.fit.operator_tables import read_tables
from runcast.hardware.catalogue import load_device, shipped_devices
from runcast.hardware.datasheet import read_datasheet
from runcast.hardware.own_prices import read_prices
from runcast.measure.operators.sweeps import read_sweeps
from runcast.measure.recordings import read_recordings, write_recording
from runcast.results import export
from runcast.results.importers.scan import Scan
from runcast.sources.workloads.configs import read_config
from runcast.step.costs.calibrated.stored import measured_on

MAX_RATIO = 1.5
STORED = Path(__file__).parents[1] / "tests" / "stored"


class Reader(NamedTuple):
    file: str
    usual: int  # items
    write: Callable[[Path, int], object]
    read: Callable[[Path], object]


def lines(head: str, line: Callable[[int], str]) -> Callable[[Path, int], object]:
    return lambda path, count: path.write_text("\n".join([head, *map(line, range(count))]) + "\n")


def document(make: Callable[[range], object]) -> Callable[[Path, int], object]:
    return lambda path, count: path.write_text(json.dumps(make(range(count))))


def read_results(path: Path) -> None:
    scan = Scan()
    deque(scan.records([path]), maxlen=0)
    if scan.faults or scan.left_out or not scan.files_read:
        sys.exit(f"{path.name} was not read whole: {scan}")


def read_blocks(path: Path) -> None:
    if not deque(read_files([path], Tally()), maxlen=1):
        sys.exit(f"{path.name} gave no block.")


write_bhive = lines("", lambda n: f"b8{n:08x}4801d8480fafc1,{100 + n % 300}")


def write_records(encode: Callable[[Any], bytes], path: Path, count: int) -> None:
    write_bhive(table := path.with_suffix(".csv"), count)
    path.write_bytes(b"".join(encode(record_of(block)) for block in read_files([table], Tally())))


def write_library(path: Path, count: int) -> None:
    function = ".globl f{0}\n.type f{0},@function\nf{0}: add ${0},%eax\nimul %ecx,%eax\nret\n.size f{0},.-f{0}"
    lines(".text", function.format)(source := path.with_suffix(".s"), count)
    subprocess.run(["gcc", "-shared", "-nostdlib", source, "-o", path], check=True)


def write_profile(path: Path, count: int) -> None:
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(8 + n, 9 + n) for n in range(count)))
    runcast.profile(model, (torch.zeros(2, 8),), mode="train").save(path)


def write_timings(path: Path, count: int) -> None:
    first = read_recordings([STORED / "runcast-recording-v1" / "a.parquet"])[0]
    write_recording(path, [replace(first, parameters={"batch": n + 1}) for n in range(count)])


def write_calibration(path: Path, count: int) -> None:
    device = json.loads((STORED / "runcast-calibration-v1" / "device.json").read_text())
    rows = device["calibration"]["kernel_rows"]
    device["calibration"]["kernel_rows"] = [rows[n % len(rows)] for n in range(count)]
    path.write_text(json.dumps(device))


def write_datasheet(path: Path, count: int) -> None:
    aliases = json.dumps([f"gpu-{n}" for n in range(count)])
    path.write_text(f'name = "gpu"\nmem_gb = 24\nmem_bw_gb_s = 900\nfp32_tflops = 40\naliases = {aliases}\n')


def own_result(n: int) -> dict[str, object]:
    return {"source": "runcast", "model": f"m{n}", "device": "d", "status": "ok", "samples_seconds": [0.01] * 10}


def ck_point(n: int) -> dict[str, object]:
    return {"run": {"execution_time": 0.1 + n / 1e6, "run_success": "yes"}}


DEVICES = [device.name for device in shipped_devices()]
MLPERF_LOG = "MLPerf Results Summary\nScenario : Offline\nSamples per second: 12.5\nResult is : VALID"
READERS = {
    "prices": Reader(
        "prices.csv", 100, lines("device,price_per_hour", lambda n: f"{DEVICES[n % len(DEVICES)]},1.5"), read_prices
    ),
    "operator table": Reader(
        "gemm.csv",
        20_000,
        lines("device,op,dtype,batch,m,n,k,latency_ms", lambda n: f"t4,linear,fp32,1,{n + 1},64,64,0.5"),
        lambda path: read_tables([path]),
    ),
    "recording, CSV": Reader("timings.csv", 1000, write_timings, lambda path: read_recordings([path])),
    "recording, Parquet": Reader("timings.parquet", 1000, write_timings, lambda path: read_recordings([path])),
    "sweep": Reader(
        "sweep.toml",
        20,
        lines("", lambda n: f'[[sweep]]\noperator = "linear"\nbatch = "1:{n + 2}"'),
        lambda path: read_sweeps(path, {}),
    ),
    "datasheet": Reader("gpu.toml", 10, write_datasheet, read_datasheet),
    "calibrated device": Reader("device.json", 3000, write_calibration, lambda path: measured_on(load_device(path))),
    "config": Reader(
        "config.json",
        1000,
        document(lambda items: {"model_type": "vit", "id2label": {n: f"class {n}" for n in items}}),
        lambda path: read_config(str(path)),
    ),
    "profile": Reader("run.json", 300, write_profile, runcast.load),
    "results export": Reader(
        "export.json",
        1000,
        document(lambda items: export.envelope(()) | {"results": [*map(own_result, items)]}),
        read_results,
    ),
    "pytest-benchmark": Reader(
        "pytest.json",
        200,
        document(lambda items: {"benchmarks": [{"name": f"t{n}", "stats": {"median": 0.1}} for n in items]}),
        read_results,
    ),
    "Google Benchmark": Reader(
        "google.json",
        500,
        document(lambda items: {"benchmarks": [{"name": f"b{n}", "real_time": 5, "time_unit": "ms"} for n in items]}),
        read_results,
    ),
    "Collective Knowledge": Reader(
        "ckp-0123456789abcdef.0001.json",
        50,
        document(lambda items: {"choices": {}, "features": {}, "characteristics_list": [*map(ck_point, items)]}),
        read_results,
    ),
    "MLPerf table": Reader(
        "summary.csv",
        2000,
        lines("Model,Platform,Scenario,Result,Units", lambda n: f"resnet,system-{n},Offline,{n + 1},Samples/s"),
        read_results,
    ),
    "MLPerf log": Reader("mlperf_log_summary.txt", 100, lines(MLPERF_LOG, "setting_{} : 1".format), read_results),
    "BHive": Reader("blocks.csv", 30_000, write_bhive, read_blocks),
    "TFRecord": Reader(
        "blocks.tfrecord", 10_000, partial(write_records, lambda one: framed(one.SerializeToString())), read_blocks
    ),
    "text proto": Reader("blocks.pbtxt", 200, partial(write_records, lambda one: as_text(one).encode()), read_blocks),
    "ELF": Reader("library.so", 3000, write_library, read_blocks),
}


def peak_bytes(read: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def ratios(reader: Reader, folder: Path) -> tuple[float, float, float]:
    """Seconds at the usual size, then the growth of time and of memory for each item."""
    reads = {}
    for count in (reader.usual, 10 * reader.usual):
        (path := folder / str(count) / reader.file).parent.mkdir()
        reader.write(path, count)
        reads[count] = partial(reader.read, path)
    timed = race(reads, budget=Budget(seconds=0.5, min_samples=3))
    small, large = (timed[count].median_seconds for count in reads)
    least, most = map(peak_bytes, reads.values())
    return small, large / small / 10, most / least / 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(READERS)}")
    names = parser.parse_args().names or list(READERS)
    if unknown := set(names) - set(READERS):
        parser.error(f"no reader is called {', '.join(sorted(unknown))}")
    worst = 0.0
    print(f"{'':22}{'usual items':>12}{'ms':>9}{'time':>7}{'memory':>8}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            seconds, time, memory = ratios(READERS[name], Path(folder))
        print(f"{name:22}{READERS[name].usual:12,}{seconds * 1e3:9.1f}{time:7.2f}{memory:8.2f}", flush=True)
        worst = max(worst, time, memory)
    return int(worst > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())

"""How well PyTorch on a CPU is predicted from its datasheet, with no calibration.

    python benchmarks/cpu_datasheet.py here [--threads 1] [--repeats 3]
    python benchmarks/cpu_datasheet.py timm FOLDER [--every 5]

`here` times models on this machine, and takes the least of the repeats. Run it on an idle machine. `timm` scores the
CPU rows of FOLDER/e2e.csv for the models of FOLDER/scored_models.csv. Those rows set how the time falls with
threads, so their score is no held-out one. The exit status is 1 if under 70% of the times are inside their intervals.
"""

import argparse
import csv
import statistics
import sys
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from calibration_workloads import WORKLOADS

import runcast
from runcast.base.units import format_seconds
from runcast.hardware.device import Device
from runcast.hardware.recognising import cpu_in
from runcast.hardware.system import describe_system
from runcast.measure.device_clocks import torch_threads
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.stepping import running
from runcast.trace.summary import Summary
from runcast.trace.workload_options import Options
from runcast.views.terminal.console import show, table

LEAST_INSIDE = 0.7
IN_BF16 = ("ResNet-50, batch 4", "DistilBERT, 128 tokens", "GPT-2 generation, 32 + 12")
TIMM_CPUS = ("core-i7-12700h", "core-i9-10940x")


class Row(NamedTuple):
    group: str
    label: str
    measured: float
    predicted: float
    inside: bool


def scored(group: str, label: str, measured: float, model: str, options: Options, on: Device | str, engine: str) -> Row:
    trace = trace_workload(load_workload(model, options=options, weights=False), weight_free=True)
    prediction = runcast.predict(Summary(trace), on=on, engine=engine)
    inside = prediction.low_seconds <= measured <= prediction.high_seconds
    return Row(group, label, measured, prediction.seconds, inside)


def here(threads: int, repeats: int) -> Iterator[Row]:
    device = cpu_in(replace(describe_system(), usable_cores=threads))
    clock = time.thread_time if threads == 1 else time.perf_counter  # one thread's own time leaves out others' work
    cases = [(label, "fp32") for label in WORKLOADS] + [(label, "bf16") for label in IN_BF16]
    for label, dtype in cases:
        model, stated = WORKLOADS[label]
        options = Options(**stated, dtype=dtype)
        with torch_threads(threads), running(load_workload(model, options=options, weights=True)) as step:
            step()
            measured = min(timeit.repeat(step, timer=clock, number=1, repeat=repeats))
        yield scored(f"{device.title}, {dtype}", label, measured, model, options, device, "eager")


def timm(folder: Path, every: int) -> Iterator[Row]:
    """Each model's latest row on each CPU. They are all compiled, in fp32, at batch 1."""
    with (folder / "scored_models.csv").open(newline="") as file:
        models = [row["model"] for row in csv.DictReader(file)][::every]
    with (folder / "e2e.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["device"] in TIMM_CPUS and row["model"] in models]
    latest = {(row["model"], row["device"]): row for row in sorted(rows, key=lambda row: row["torch"])}
    for (model, device), row in sorted(latest.items()):
        options = Options(image_size=int(row["image_size"]))
        yield scored(device, model, float(row["measured_ms"]) / 1e3, f"timm:{model}", options, device, "compiled")


def summary(group: str, rows: list[Row]) -> list[str]:
    errors = [abs(row.predicted / row.measured - 1) for row in rows]
    ratios = [row.predicted / row.measured for row in rows]
    return [
        group,
        str(len(rows)),
        f"{statistics.median(errors):.0%}",
        f"{statistics.mean(errors):.0%}",
        f"{min(ratios):.2f}, {statistics.median(ratios):.2f}, {max(ratios):.2f}",
        f"{sum(row.inside for row in rows)}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("where", choices=("here", "timm"))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--every", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.where == "timm" and arguments.folder is None:
        parser.error("timm needs the folder of its tables")
    if arguments.where == "here":
        rows = list(here(arguments.threads, arguments.repeats))
    else:
        rows = list(timm(arguments.folder, arguments.every))
    times = table("on", "workload", ">measured", ">predicted")
    for row in rows:
        times.add_row(row.group, row.label, format_seconds(row.measured), format_seconds(row.predicted))
    scores = table("on", ">rows", ">median error", ">mean error", ">least, median and most ratio", ">inside")
    for group in dict.fromkeys(row.group for row in rows):
        scores.add_row(*summary(group, [row for row in rows if row.group == group]))
    show(times)
    show(scores)
    return 0 if sum(row.inside for row in rows) >= LEAST_INSIDE * len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())

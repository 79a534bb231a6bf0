"""How well a calibrated CPU is predicted: from `calibrate` alone, and after recording the models at other sizes.

    python benchmarks/calibration.py FOLDER [--threads 1] [--plot docs/img/calibration.png]

Run it on an idle machine with Linux and 16 GiB of memory. It takes about 15 minutes, resumes if interrupted, and only
reports if FOLDER holds a finished run. The exit status is 1 if a mean error is over its target.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibration_runs import Turn, resident
from calibration_workloads import WORKLOADS, recorded_as, workload

import runcast
from runcast.base.progress import shown
from runcast.base.units import format_seconds
from runcast.fit.calibration_fit import fit_device
from runcast.hardware.device import Device
from runcast.jobs.record import DEFAULT_SECONDS
from runcast.measure.calibration.survey import survey
from runcast.measure.campaign.journal import read_outcomes
from runcast.measure.collecting import choose_where, rows_from, run_tasks
from runcast.measure.operators.in_place import running_tasks
from runcast.measure.recordings import IN_MODEL, Measurement, read_recordings, write_recording
from runcast.runtimes.lower import lower
from runcast.runtimes.target import Target
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.step.costs.calibrated.stored import kernel_table, measured_on
from runcast.step.costs.choosing import cost_model_for
from runcast.trace.summary import Summary
from runcast.trace.trace import Trace
from runcast.views.terminal.console import show, table

TARGETS = {"calibrated": 0.08, "recorded": 0.06}
WAYS = ("alone", *TARGETS)  # the first is `calibrate` less the operators that it timed inside networks


def trace_for(label: str) -> Trace:
    return trace_workload(workload(label, weights=False), weight_free=True)


def mixed_tasks(labels: list[str], threads: int) -> list[dict[str, Any]]:
    """The tasks of `calibrate` and of `record --model`, each in its own order, spread evenly among each other."""
    calibrating = list(survey(cpu=True, threads=threads, dtypes=("fp32", "bf16"), seed=0))
    models = {json.dumps(recorded_as(label)): running_tasks(*recorded_as(label)) for label in labels}
    visits = zip(*models.values(), strict=True)
    recording = [{**task, "seconds": DEFAULT_SECONDS} for visit in visits for task in visit]
    streams = (calibrating, recording)
    placed = [(index / len(stream), task) for stream in streams for index, task in enumerate(stream)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


def measure(tasks: list[dict[str, Any]], turns: Iterator[Turn], count: int, threads: int, folder: Path) -> None:
    """Operator timings and `count` turns of real runs alternate, so that all of them meet the same machine."""
    where, journal = choose_where("cpu", threads, workers=1), folder / "operators.partial"
    with (folder / "real.jsonl").open("a") as real:
        taken = len((folder / "real.jsonl").read_text().splitlines())

        def alternating() -> Iterator[dict[str, Any]]:
            nonlocal taken
            for index, task in enumerate(tasks):  # the runner asks for a task only while its worker is idle
                while taken < count * index / len(tasks):
                    print(json.dumps(next(turns)), file=real, flush=True)
                    taken += 1
                yield task

        run_tasks(alternating(), journal, where, label="Measuring", identity="benchmark", total=len(tasks))
    parts: dict[str, list[Measurement]] = {"calibrate": [], "record": []}
    for outcome in read_outcomes(journal):
        parts["record" if json.loads(outcome.key)["operator"] == "model" else "calibrate"] += rows_from(outcome, where)
    for name, rows in parts.items():
        write_recording(folder / f"{name}.parquet", rows)


def without_own_kernels(device: Device, trace: Trace) -> Device:
    """A calibration meets a few of any model's kernels by chance. They must not help it here."""
    own = set(lower(trace, cost_model_for(device).targeting(Target())).kernels)
    others = {kernel: seconds for kernel, seconds in measured_on(device).items() if kernel not in own}
    return replace(device, calibration={**(device.calibration or {}), **kernel_table(others)})


def mean_seconds(turns: list[Turn]) -> float:
    return statistics.fmean(statistics.fmean(turn["samples_seconds"]) for turn in turns)


def compare(labels: list[str], folder: Path) -> list[dict[str, Any]]:
    swept = read_recordings([folder / "calibrate.parquet"])
    calibrated = fit_device(swept, "local")
    isolated = fit_device([row for row in swept if not row.parameters.get(IN_MODEL)], "local")
    recorded = fit_device(read_recordings([folder / "record.parquet"]), "local", calibrated)
    real = [json.loads(line) for line in (folder / "real.jsonl").read_text().splitlines()]
    rows = []
    for label in labels:
        trace, turns = trace_for(label), [turn for turn in real if turn["label"] == label]
        alone = runcast.predict(Summary(trace), on=without_own_kernels(calibrated, trace))
        row = {"label": label, "real": mean_seconds(turns), "calibrated": alone.seconds}
        row["recorded"] = runcast.predict(Summary(trace), on=recorded).seconds
        row["alone"] = runcast.predict(Summary(trace), on=without_own_kernels(isolated, trace)).seconds
        row["covered"] = alone.low_seconds <= row["real"] <= alone.high_seconds
        row["halves"] = abs(mean_seconds(turns[::2]) / mean_seconds(turns[1::2]) - 1)
        rows.append(row)
    return rows


def mean_error(rows: list[dict[str, Any]], way: str) -> float:
    return statistics.fmean(abs(row[way] / row["real"] - 1) for row in rows)


def report(rows: list[dict[str, Any]]) -> None:
    results = table("Workload", ">Real", ">Timed alone", ">Calibrated", ">Recorded")
    for row in rows:
        errors = (f"{row[way] / row['real'] - 1:+.1%}" for way in WAYS)
        results.add_row(row["label"], format_seconds(row["real"]), *errors)
    results.add_section()
    results.add_row("Mean error", "", *(f"{mean_error(rows, way):.1%}" for way in WAYS))
    show(results, f"The 80% interval from `calibrate` held {sum(row['covered'] for row in rows)} of {len(rows)}.")
    halves = statistics.fmean(row["halves"] for row in rows)
    show(f"The odd and the even turns of a workload's real runs differ by {halves:.1%} on average.")


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    titles = {"calibrated": "From calibrate alone", "recorded": "After recording at other sizes"}
    ends = [min(row["real"] for row in rows) * 600, max(row["real"] for row in rows) * 1600]
    for axes, (way, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        axes.fill_between(
            ends, [end * 0.9 for end in ends], [end * 1.1 for end in ends], color="0.88", label="within 10%"
        )
        axes.scatter(*([row[key] * 1e3 for row in rows] for key in ("real", way)), s=22)
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured (ms)")
        axes.set_title(f"{title}: {mean_error(rows, way):.1%}", fontsize=10)
    figure.axes[0].set_ylabel("predicted (ms)")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=18, help="of real runs, per workload on average")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    labels = list(WORKLOADS)
    if not (given.folder / "record.parquet").exists():
        given.folder.mkdir(parents=True, exist_ok=True)
        shown.set(True)
        tasks = mixed_tasks(labels, given.threads)
        with resident(labels, given.threads) as turns:
            measure(tasks, turns, given.turns * len(labels), given.threads, given.folder)
    report(rows := compare(labels, given.folder))
    if given.plot:
        plot(rows, given.plot)
    return int(any(mean_error(rows, way) > target for way, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())

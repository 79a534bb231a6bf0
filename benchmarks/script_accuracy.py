"""How well `runcast run` predicts published runs of public training scripts.

    python benchmarks/script_accuracy.py DATA_DIR REPOSITORIES

REPOSITORIES has a git clone of each project in DATA_DIR/scripts/cases.csv, in a folder named like `karpathy+nanochat`.
Each script runs unchanged, on made-up data. docs/accuracy.md has the method, and the libraries that the scripts need.
"""

import argparse
import csv
import re
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from script_suite.projects import Row
from script_suite.recording import profile_path, record

import runcast
from runcast.base.files.home import home
from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.views.terminal.console import note, show, table

GIB = 2**30
# Of a node, where the table's notes give it.
_NETWORKS = {"fms-fsdp/7b-a100-sxm-80gb": "50GB/s", "fms-fsdp/7b-h100-sxm": "100GB/s"}
# Rows whose figure is not that of their command on their device. docs/accuracy.md says why.
_DOUBTFUL = re.compile(r"torchao/titan-(h100|b200)|litgpt/(llama-3.2-.B|phi-3)-full")


class Score(NamedTuple):
    """Each ratio is predicted over measured, or None where the row has no such figure."""

    row: Row
    time: float | None
    inside: bool | None
    allocated: float | None
    reserved: float | None
    fits_right: bool


def device_of(row: Row) -> Device:
    """The rows that name none ran on the H100s that torchtitan's page describes: 96 GB at 2.4 TB/s, held to 500 W."""
    if row["device"]:
        return find_device(row["device"])
    memory = {"memory_bytes": 95 * GIB, "memory_bytes_per_second": 2.4e12}
    return replace(find_device("h100-sxm"), **memory, power_watts=500)


def score(row: Row, profile: Path) -> Score:
    options = {"network": _NETWORKS[row["id"]]} if row["id"] in _NETWORKS else {}
    predicted = runcast.predict(profile, on=device_of(row), **options)
    if predicted.error:
        raise runcast.RuncastError(predicted.error)
    seconds = float(row["step_ms"] or 0) / 1e3
    measured = {row["memory_kind"]: row["peak_memory_gib"]}
    allocated, reserved = measured.get("allocated"), measured.get("reserved")
    return Score(
        row,
        time=predicted.seconds / seconds if seconds else None,
        inside=predicted.low_seconds <= seconds <= predicted.high_seconds if seconds else None,
        allocated=predicted.peak_memory_bytes / GIB / float(allocated) if allocated else None,
        reserved=predicted.reserved_memory_bytes / GIB / float(reserved) if reserved else None,
        fits_right=(predicted.fits is False) == (row["oom"] == "1"),
    )


def _mean(values) -> float | None:
    known = [each for each in values if each is not None]
    return mean(known) if known else None


def summary(scores: list[Score]) -> list[float | None]:
    def error(ratios) -> float | None:
        return _mean(abs(ratio - 1) for ratio in ratios if ratio)

    _, time, inside, allocated, reserved, fits_right = zip(*scores, strict=True)
    return [error(time), _mean(inside), error(allocated), error(reserved), _mean(fits_right)]


def show_scores(scores: list[Score], title: str) -> None:
    shown = table("Project", ">Runs", ">Time", ">Inside", ">Allocated", ">Reserved", ">Fits right", title=title)

    def add(name: str, count: int, shares: list[float | None]) -> None:
        shown.add_row(name, str(count), *("-" if each is None else f"{each:.1%}" for each in shares))

    summaries = []
    for project in dict.fromkeys(each.row["repo"] for each in scores):
        own = [each for each in scores if each.row["repo"] == project]
        summaries.append(summary(own))
        add(project.partition("/")[2], len(own), summaries[-1])
    add("Mean of the projects", len(scores), [_mean(column) for column in zip(*summaries, strict=True)])
    show(shown)


def show_row(found: Score) -> None:
    ratios = {"time": found.time, "allocated": found.allocated, "reserved": found.reserved}
    words = [f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio]
    words += ["outside the interval"] if found.inside is False else []
    words += [] if found.fits_right else ["WRONG ABOUT FITTING"]
    note(f"{found.row['id']}: {', '.join(words)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("repositories", type=Path, metavar="REPOSITORIES")
    parser.add_argument("--cache", type=Path, help="where profiles and logs are kept")
    parser.add_argument("--again", action="store_true", help="record anew, as a change to the tracer needs")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose id matches")
    parser.add_argument("--python", type=Path, help="the environment that has the scripts' libraries")
    arguments = parser.parse_args()
    cache = (arguments.cache or home() / "script-profiles").resolve()
    cache.mkdir(parents=True, exist_ok=True)
    with (arguments.data / "scripts/cases.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if re.search(arguments.only, row["id"])]
    scores = []
    for row in rows:
        profile = profile_path(row, cache)
        if arguments.again:
            profile.unlink(missing_ok=True)
        if not profile.exists() and (error := record(row, arguments.repositories, cache, arguments.python)):
            note(f"NOT SCORED: {row['id']}: {error}")
            continue
        scores.append(score(row, profile))
        show_row(scores[-1])
    if scores:
        show_scores(scores, "All runs")
    if 0 < len(sound := [each for each in scores if not _DOUBTFUL.match(each.row["id"])]) < len(scores):
        show_scores(sound, "Without doubtful runs")
    return 0 if len(scores) == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())

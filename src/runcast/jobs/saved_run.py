"""An earlier answer of `run`, to compare a new one with."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.base.options import amount
from runcast.jobs.prediction.predictor import predict_job
from runcast.results.increase import Growth
from runcast.sources.kinds.saved_profile import SavedProfile
from runcast.step.job import Job
from runcast.trace.trace_file import trace_from

Row = Mapping[str, Any]  # a prediction, as JSON has it

_NEEDED = ("seconds", "peak_memory_bytes")
_RATES = {"tokens_per_second": "seconds_per_token", "samples_per_second": "seconds_per_sample"}
_DIGITS = 9  # the same step, priced after a round trip through a file, may differ in its last ones


class SavedRun:
    """The profile that `-o` saved, which is priced as the new run is, or the predictions that `--json` printed."""

    def __init__(self, path: str | os.PathLike[str], devices: list[str]) -> None:
        """Raises RuncastError if the file is neither, or lacks one of the devices."""
        document = read_json(path)
        self._row: Callable[[Job], Row]
        if isinstance(document, dict) and "format" in document:
            source = SavedProfile(trace_from(document, path))
            self._row = lambda job: _priced(job, source)
        else:
            rows = _rows(document, path, devices)
            self._row = lambda job: rows[job.device.name]

    def compared_with(self, job: Job, new: Row) -> tuple[list[Growth], list[str]]:
        """The figures that both have, and why any other could not be compared."""
        old = self._row(job)
        if old.get("error"):
            return [], [f"the saved run has no figures for it ({str(old['error']).removesuffix('.')})"]
        rate = next((name for name in _RATES if old.get(name) and new.get(name)), None)
        before, after = _figures(old, rate), _figures(new, rate)
        totals = [Growth(name, "", before[name], after[name]) for name in after if name in before]
        is_length_lost = "job_seconds" in before and "job_seconds" not in after
        return totals, ["the saved run has a job time, and this one's length is unknown"] if is_length_lost else []


def _priced(job: Job, source: SavedProfile) -> Row:
    fresh = Job(source=source, workload=source.workload({}), device=job.device, wiring=job.wiring, terms=job.terms)
    return predict_job(fresh.as_recorded()).prediction.to_dict()


def _rows(document: Any, path: object, devices: list[str]) -> dict[str, Row]:
    listed = document if isinstance(document, list) else [document]
    if not listed or not all(isinstance(row, dict) and {"device", *_NEEDED} <= row.keys() for row in listed):
        raise RuncastError(f"{path} is no saved run. Make one with `runcast run -o FILE`, or save what --json prints.")
    rows = {str(row["device"]): row for row in listed}
    if missing := [device for device in devices if device not in rows]:
        raise RuncastError(
            f"{path} has no figures for {missing[0]}, only for {', '.join(rows)}. A run saved with -o suits any device."
        )
    for row in (rows[device] for device in devices if not rows[device].get("error")):
        for name in (*_NEEDED, *(each for each in (*_RATES, "job_hours") if row.get(each) is not None)):
            amount(f"{name} of {row['device']} in {path}", row[name])
    return rows


def _figures(row: Row, rate: str | None) -> dict[str, float]:
    times = {"seconds": row["seconds"]}
    if rate:
        times[_RATES[rate]] = 1 / row[rate]
    if row.get("job_hours"):
        times["job_seconds"] = row["job_hours"] * 3600
    rounded = {name: float(f"{seconds:.{_DIGITS}g}") for name, seconds in times.items()}
    return rounded | {"memory_bytes": row["peak_memory_bytes"]}

"""Teach runcast this machine."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.home import home
from runcast.base.files.writing import StrPath, check_output
from runcast.base.options import choose
from runcast.base.timing.noise import busy_warning
from runcast.base.units import format_seconds
from runcast.hardware.catalogue import check_new_name, save_device, user_device_path, write_device
from runcast.hardware.datasheet import device_name
from runcast.hardware.host import describe_host
from runcast.measure.campaign.journal import discard

DEFAULT_SECONDS = 240.0
LEAST_SECONDS = 10.0

_LEAST_TASKS = 20  # however slowly the worker starts


@dataclass(frozen=True, slots=True)
class Calibrated:
    """The errors are means, as shares, over measurements left out of the fit; None where there were too few."""

    name: str
    path: Path
    shared_name: str  # what the device is called in the `output` file
    operator_error: float | None
    network_error: float | None
    notes: tuple[str, ...]


def calibrate(
    *,
    threads: int | None = None,
    device: str | None = None,
    dtype: str | Sequence[str] | None = None,
    max_seconds: float = DEFAULT_SECONDS,
    name: str = "local",
    output: StrPath | None = None,
    data: StrPath | None = None,
    overwrite: bool = False,
) -> Calibrated:
    """Time a sweep of operators on this machine, and save the fit as a device.

    `device` is torch's name for what to time: by default the accelerator, if there is one. `output` gets a copy for
    `runcast devices add` elsewhere, and `data` the raw measurements. An interrupted calibration resumes.
    """
    start = time.monotonic()
    name = device_name(name)
    if not max_seconds >= LEAST_SECONDS:
        raise RuncastError(f"a calibration needs at least {format_seconds(LEAST_SECONDS)}. Allow it more time.")

    from runcast.fit.calibration_fit import fit_device
    from runcast.measure.calibration.survey import ROUNDS, survey
    from runcast.measure.collecting import choose_where, measurement_notes, read_measurements, run_tasks
    from runcast.measure.recordings import is_csv, write_recording
    from runcast.step.costs.calibrated.stored import calibration_of, portable_name

    check_new_name(name, overwrite=overwrite or name == "local")
    for path in filter(None, (output, data)):
        check_output(path, overwrite=overwrite)
    if data is not None:
        is_csv(data)
    where = choose_where(device, threads, workers=1, timeout_seconds=45.0)
    asked = (
        [dtype] if isinstance(dtype, str) else dtype or (("fp32", "bf16") if where.cpu else ("fp32", "fp16", "bf16"))
    )
    dtypes = list(dict.fromkeys(choose("dtype", each, ("fp32", "fp16", "bf16")) for each in asked))
    busy = busy_warning()

    finished: list[bool] = []

    def tasks() -> Iterator[dict[str, Any]]:
        for count, task in enumerate(survey(cpu=where.cpu, threads=where.threads, dtypes=dtypes, seed=0)):
            if count >= _LEAST_TASKS and time.monotonic() - start > max_seconds:
                return
            yield task
        finished.append(True)

    journal = (
        home()
        / "calibrations"
        / f"{name}-{where.torch_device.replace(':', '')}-{where.threads}-{'-'.join(dtypes)}.partial"
    )
    identity = describe_host().to_dict()
    run_tasks(
        tasks(),
        journal,
        where,
        label="Calibrating",
        identity=identity,
        total=ROUNDS,
        weight=lambda task: "network" in task,
    )
    measurements = read_measurements(journal, where)
    if not any(each.samples_seconds for each in measurements):
        discard(journal)
        raise RuncastError(f"no operator could be timed. The first failure: {measurements[0].detail}")
    fitted = fit_device(measurements, name)
    notes = [*filter(None, [busy]), *measurement_notes(measurements)]
    if not finished:
        rounds = sum(bool(each.between) for each in measurements)
        notes.append(f"The time allowed ran out after {rounds} of {ROUNDS} rounds. A longer run fits better.")
    notes += _keep_previous(name)
    path = save_device(fitted, overwrite=True)
    shared_name = portable_name(fitted.title, describe_host().hardware_id) if name == "local" else name
    if output is not None:
        write_device(replace(fitted, name=shared_name), output)
    if data is not None:
        write_recording(data, measurements)
    discard(journal)
    calibration = calibration_of(fitted)
    errors = [held_out.mean_error if held_out else None for held_out in (calibration.operators, calibration.networks)]
    return Calibrated(name, path, shared_name, errors[0], errors[1], tuple(notes))


def _keep_previous(name: str) -> list[str]:
    if not (saved := user_device_path(name)).exists():
        return []
    kept = shutil.copyfile(saved, home() / "calibrations" / f"{name}.previous.json")
    return [f"The device that this replaces is kept in {kept}."]

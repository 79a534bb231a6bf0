"""Record operator timings: sweeps, or the distinct operators of a model."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath, check_output
from runcast.base.timing.noise import busy_warning
from runcast.measure.campaign.journal import discard, journal_for, read_outcomes
from runcast.measure.recordings import IN_MODEL, Measurement, is_csv, read_recordings, write_recording
from runcast.trace.trace_file import call_from

if TYPE_CHECKING:
    from runcast.measure.collecting import Where

DEFAULT_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Recorded:
    output: Path
    measurements: Sequence[Measurement]
    resumed: int = 0
    notes: tuple[str, ...] = ()


def check_recording(output: StrPath, *, overwrite: bool) -> Path:
    is_csv(output)
    return check_output(output, overwrite=overwrite)


def record_sweeps(
    subject: str, entries: Mapping[str, Any], output: Path, where: "Where", *, seconds: float = DEFAULT_SECONDS
) -> Recorded:
    """`subject` is an operator or a sweep file, and `entries` are parameters and settings, which override a file's."""
    from runcast.measure.operators.sweeps import make_sweep, read_sweeps
    from runcast.sources.workloads.naming import is_factory

    sweeps = read_sweeps(subject, entries) if subject.lower().endswith(".toml") else [make_sweep(subject, entries)]
    tasks = {str(task): task for sweep in sweeps for task in sweep.configurations()}
    files = [Path(sweep.operator.rpartition(":")[0]) for sweep in sweeps if is_factory(sweep.operator)]
    return _record(
        list(tasks.values()), output, where, seconds, [hashlib.sha256(f.read_bytes()).hexdigest() for f in files]
    )


def record_model(
    model: str, options: Mapping[str, Any], output: Path, where: "Where", *, seconds: float = DEFAULT_SECONDS
) -> Recorded:
    """Operators are timed inside the running model where it can run, and all that this leaves out by themselves."""
    from runcast.jobs.parsing import parse_source
    from runcast.measure.operators.distinct import model_tasks
    from runcast.measure.operators.in_place import running_tasks, why_not_run

    source, workload = parse_source(model, options)
    trace = source.trace(workload)
    if not (alone := model_tasks([trace], cpu=where.cpu)):
        raise RuncastError("the model runs no operator that does any work, so there is nothing to record.")
    if not where.cpu or where.scheduler:
        return _record(alone, output, where, seconds, [])
    if reason := "a saved profile cannot be run" if source.is_fixed else why_not_run(trace, where.threads):
        recorded = _record(alone, output, where, seconds, [])
        return replace(recorded, notes=(f"Each operator was timed by itself, since {reason}.", *recorded.notes))

    def left_out(rows: Sequence[Measurement]) -> list[dict[str, Any]]:
        timed = {row.operator for row in rows if row.parameters.get(IN_MODEL)}
        return [task for task in alone if call_from(task["call"]).name not in timed]

    return _record(running_tasks(model, options), output, where, seconds, alone, then=left_out)


def merge_recordings(paths: Iterable[StrPath], output: Path) -> Recorded:
    measurements = read_recordings(paths)
    write_recording(output, measurements)
    return Recorded(output, measurements)


def _record(
    tasks: Sequence[Mapping[str, Any]],
    output: Path,
    where: "Where",
    seconds: float,
    sources: Sequence[object],
    then: Callable[[Sequence[Measurement]], Sequence[Mapping[str, Any]]] = lambda rows: (),
) -> Recorded:
    """`sources` is whatever else shapes the results. `then` gives further tasks, from the rows of the first."""
    from runcast.measure.collecting import measurement_notes, read_measurements, rows_from, run_tasks

    if not 0 < seconds < where.timeout_seconds:
        raise RuncastError("the time for each configuration must be more than zero and less than the timeout.")
    busy, journal = None if where.scheduler else busy_warning(), journal_for(output)

    def run(wanted: Sequence[Mapping[str, Any]]) -> int:
        timed = ({**task, "seconds": seconds} for task in wanted)
        return run_tasks(timed, journal, where, label="Recording", identity=[tasks, sources], total=len(wanted))

    earlier, measurements = run(tasks), read_measurements(journal, where)
    resumed = sum(len(rows_from(outcome, where)) for outcome in islice(read_outcomes(journal), earlier))
    if further := then(measurements):
        run([*tasks, *further])
        measurements = read_measurements(journal, where)
    write_recording(output, measurements)
    discard(journal)
    return Recorded(output, measurements, resumed, (*filter(None, [busy]), *measurement_notes(measurements)))

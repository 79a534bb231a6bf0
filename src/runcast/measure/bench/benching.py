"""Benchmarks that really run: `bench` and `replay`."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import positive
from runcast.base.progress import progress
from runcast.base.timing.cores import check_threads, usable_cores
from runcast.measure.bench.processes import Case, Effort, run_case
from runcast.measure.bench.subject import find_subject, subject_of
from runcast.results.benchmark_record import Record
from runcast.results.selection import check_label
from runcast.results.store import queries, writes
from runcast.results.store.database import Database
from runcast.trace.workload_options import Options

Location = str | os.PathLike[str]


def bench(
    model: Location,
    *,
    batch: int | Sequence[int] | None = None,
    dtype: str | Sequence[str] | None = None,
    threads: int | Sequence[int] | None = None,
    device: str | None = None,
    processes: int | None = None,
    seconds: float = 1.0,
    timeout_seconds: float = 600.0,
    label: str | None = None,
    store: Location | None = None,
    **options: Any,
) -> list[Record]:
    """Time each combination of batch, dtype and threads in fresh processes, and store a record of each.

    By default each gets five processes, and up to ten while the fastest ones disagree.
    A combination that fails gives a record with the status "failed". `options` are the other workload options.
    """
    effort = Effort(processes=processes, seconds=seconds, timeout_seconds=timeout_seconds)
    check_label(label)
    subject = find_subject(model)
    cases = [
        Case(subject, Options.from_dict({**options, "batch": size, "dtype": kind}), _threads(count), device)
        for size, kind, count in product(_each("batch", batch), _each("dtype", dtype), _each("threads", threads))
    ]
    with Database(store) as database:
        return _run(database, cases, effort, label)


def replay(
    id: str,
    *,
    model: Location | None = None,
    threads: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    processes: int | None = None,
    seconds: float = 1.0,
    timeout_seconds: float = 600.0,
    label: str | None = None,
    store: Location | None = None,
) -> Record:
    """Run a stored record's workload on this machine, and store and return the new record.

    Another system's record runs as the preset of its model's name, or as `model`.
    """
    effort = Effort(processes=processes, seconds=seconds, timeout_seconds=timeout_seconds)
    check_label(label)
    with Database(store) as database, TemporaryDirectory() as scratch:
        entry = queries.find(database, id)
        original = entry.record
        if original.mode is None:
            raise RuncastError(
                f'"{original.model}" from {original.source} is no model\'s run, so it cannot be replayed.'
            )
        if original.dtype in ("int8", "int4", "fp8", "fp4"):
            raise RuncastError(f"the record ran in {original.dtype}, and runcast does not run quantized models.")
        subject = subject_of(entry, Path(scratch)) if model is None else find_subject(model)
        options = Options.from_dict({**original.options, "trust_remote_code": trust_remote_code})
        stated = original.choices.get("threads")
        if threads is None and type(stated) is int and 1 <= stated <= len(usable_cores()):
            threads = stated
        case = Case(subject, options, _threads(threads), device or ("cpu" if _ran_on_cpu(original) else None))
        return _run(database, [case], effort, label, replay_of=original.id)[0]


def _each(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        return [values]
    if not values:
        raise RuncastError(f"{name} is an empty list. Give at least one value.")
    return list(dict.fromkeys(values))


def _threads(count: int | None) -> int:
    return check_threads(None if count is None else positive("threads", count))


def _ran_on_cpu(record: Record) -> bool:
    cpu = record.host.get("cpu")
    return record.choices.get("device") == "cpu" or (isinstance(cpu, dict) and cpu.get("name") == record.device)


def _run(
    database: Database, cases: Sequence[Case], effort: Effort, label: str | None, replay_of: str | None = None
) -> list[Record]:
    records = []
    label_of_bar = "Benchmark processes" if effort.processes else "Benchmark processes, at most"
    with progress(label_of_bar, len(cases) * effort.most_processes) as advance:
        for case in cases:  # each is stored as it ends, so an interruption loses only the one that was running
            records.append(run_case(case, effort, advance, replay_of=replay_of))
            writes.add_records(database, records[-1:], label=label, local=case.subject.local)
    return records

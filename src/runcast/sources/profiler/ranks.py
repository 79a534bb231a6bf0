"""Reads a folder with a trace for each rank, and finds the rank that the others wait for."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from runcast.base.errors import RuncastError
from runcast.sources.profiler.kineto_file import HOW_TO_RECORD, NoTraceError
from runcast.sources.profiler.recorded import ProfilerTrace, RankTimes

MAX_FILES = 4096

# tensorboard_trace_handler writes WORKER.TIME.pt.trace.json for each cycle of the schedule.
_CYCLE = re.compile(r"(.+)\.(\d{10,})\.pt\.trace\.json(\.gz)?")
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d+)", re.IGNORECASE)
_LEAST_WAIT = 0.005  # as a share of the step


def read_ranks(folder: Path, read_file: Callable[[Path], ProfilerTrace]) -> ProfilerTrace:
    """Keeps only one rank's trace, so a folder needs no more memory than two of its files."""
    files = _files(folder)
    latest = _last_cycles(files)
    notes = ["Each worker has several traces, and only its last is read."] if len(latest) < len(files) else []
    others: list[str] = []
    times: dict[int | None, RankTimes] = {}
    kept: ProfilerTrace | None = None
    for path in latest:
        try:
            trace = _with_rank(read_file(path), path)
        except NoTraceError:
            others.append(path.name)
            continue
        if kept is not None:
            _check_same_job(trace, kept, times)
        times[trace.rank] = RankTimes(
            trace.rank or 0, trace.path, trace.breakdown, trace.kernel_seconds, trace.collective_seconds
        )
        if kept is None or (trace.collective_seconds, trace.rank) < (kept.collective_seconds, kept.rank):
            kept = trace
        del trace
    if kept is None:
        raise RuncastError(f"{folder} holds no torch.profiler trace. {HOW_TO_RECORD}")
    if others:
        notes.append(f"Not traces, and left out: {', '.join(others[:3])}{', and more' if len(others) > 3 else ''}.")
    if len(times) == 1:
        return replace(kept, notes=(*kept.notes, *notes))
    if kept.world_size and len(times) < kept.world_size:
        notes.append(f"The folder has {len(times)} of the job's {kept.world_size} ranks. Another may be slower still.")
    ranks = tuple(sorted(times.values(), key=lambda each: each.rank))
    is_awaited = wait_seconds(ranks) > _LEAST_WAIT * kept.step_seconds
    return replace(kept, ranks=ranks, awaited_rank=kept.rank if is_awaited else None, notes=(*kept.notes, *notes))


def wait_seconds(ranks: tuple[RankTimes, ...]) -> float:
    """How much longer a step's collectives last on the middle one of the other ranks than on the awaited one.

    A collective ends for all ranks together, so it is shortest on the one that came last. That holds whether or not
    the ranks' clocks agree.
    """
    shortest, *others = sorted(each.collective_seconds for each in ranks)
    return median(others) - shortest


def _files(folder: Path) -> list[Path]:
    """The traces in the folder, or else those in its own folders, as when each rank has one."""
    for pattern in ("*", "*/*"):
        files = [
            path
            for path in folder.glob(pattern)
            if path.name.lower().endswith((".json", ".gz")) and not path.name.startswith(".") and path.is_file()
        ]
        if len(files) > MAX_FILES:
            raise RuncastError(f"{folder} has more than the limit of {MAX_FILES:,} traces. Copy some to a new folder.")
        if files:
            return sorted(files)
    return []


def _last_cycles(files: list[Path]) -> list[Path]:
    """Of a file and its gzipped copy, one is kept too."""
    latest = {}
    for path in files:
        cycle = _CYCLE.fullmatch(path.name)
        latest[path.parent, cycle[1] if cycle else path.name.removesuffix(".gz")] = path
    return list(latest.values())


def _with_rank(trace: ProfilerTrace, path: Path) -> ProfilerTrace:
    named = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
    return replace(trace, rank=int(named[1])) if trace.rank is None and named else trace


def _check_same_job(trace: ProfilerTrace, kept: ProfilerTrace, times: dict[int | None, RankTimes]) -> None:
    if trace.rank in times and trace.rank is not None:
        other, reason = times[trace.rank].path, f"both are of rank {trace.rank}"
    elif trace.rank is None or kept.rank is None:
        other, reason = kept.path, "they do not both say which rank they are of"
    elif trace.world_size != kept.world_size:
        other, reason = kept.path, "their jobs differ in size"
    else:
        return
    raise RuncastError(
        f"{other} and {trace.path} are not two ranks of one run: {reason}. "
        "Name one file, or a folder with one trace for each rank."
    )

"""One set of parameters for each way of leaving rows out."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import runcast
from runcast.base.progress import progress
from runcast.fit.datasheet import fit
from runcast.fit.kernel_tables import fit_kernel_tables
from runcast.fit.observations import Observations
from runcast.fit.runs import Run, observe_runs
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.runtimes.choosing import runtime_for
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.target import Target
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.trace.summary import trace_of

from .cases import FOLDS, Case
from .profiles import profile_of


class Prepared(NamedTuple):
    lowered: Lowered
    operators: np.ndarray  # MACs and bytes moved of each kind, for the roofline


@dataclass(frozen=True)
class Fits:
    operators_only: Parameters
    without_fold: dict[int, Parameters]
    without_architecture: dict[str, Parameters]


@dataclass(frozen=True)
class WholeModels:
    """Observations, with the case behind each of their rows."""

    parts: list[tuple[Observations, list[Any]]]

    def only(self, keep: Callable[[Any], bool]) -> list[Observations]:
        return [replace(seen, weights=seen.weights * np.array([*map(keep, cases)])) for seen, cases in self.parts]


def architecture_of(case: Case) -> str:
    return find_device(case.device).architecture


def kept_file(cache: Path, name: str) -> Path:
    """Where something that was worked out from lowered traces is kept, until the code behind it changes."""
    package = Path(runcast.__file__).parent
    sources = sorted(
        path
        for part in ("trace", "runtimes")
        for path in (package / part).rglob("*.[pt][yo]*")
        if path.suffix != ".pyc"
    )
    return cache / f"{name}-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:16]}.pickle"


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any], jobs: int, label: str) -> list[Any]:
    """Forked workers inherit the function and its data, so only the results are copied."""
    global _job
    _job, results = lambda number: function(items[number]), []
    with progress(label, len(items)) as advance, ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        for result in (pool.map if jobs > 1 else map)(_run, range(len(items))):
            results.append(result)
            advance(1)
    return results


def _run(number: int) -> Any:
    return _job(number)


def prepare(cases: Sequence[Case], cache: Path, jobs: int) -> dict[Case, Prepared]:
    def key(case: Case) -> tuple[str, int, str, int]:
        return repr(case.workload), case.batch, case.engine, case.tp

    def lowered(alike: list[Case]) -> dict[Any, Prepared]:
        found = {}
        for case in {key(case): case for case in alike}.values():
            profile = profile_of(cache, case.workload, case.batch)
            result = lower(trace_of(profile), Target(runtime_for(case.engine), Layout(tp=case.tp)))
            work = np.array([(row.macs, row.bytes_moved) for row in profile.operators.values()], float)
            found[key(case)] = Prepared(replace(result, lifetimes=()), work)
        return found

    path = kept_file(cache, "lowered")
    known = pickle.loads(path.read_bytes()) if path.exists() else {}
    if missing := sorted((case for case in cases if key(case) not in known), key=key):
        by_workload = [list(alike) for _, alike in groupby(missing, lambda case: case.workload)]
        for found in in_parallel(lowered, by_workload, jobs, "lowering"):
            known |= found
        path.write_bytes(pickle.dumps(known))
    return {case: known[key(case)] for case in cases}


def observe(prepared: dict[Case, Prepared], *, to_fit: bool) -> WholeModels:
    """For a fit, phases are apart, and each table's machine has factors of its own, which no prediction gets."""
    groups: dict[tuple[str, float | None, tuple[str, ...]], list[tuple[Run, Case]]] = {}
    for case, (lowered, _) in prepared.items():
        timed = ((None, case.seconds - case.copy_seconds),)
        traits: tuple[str, ...] = ()
        if to_fit:
            timed = case.phase_seconds or timed
            traits = (f"machine={case.table.split()[0]} {case.device} whole models",)
        for phase, seconds in timed:
            run = Run(lowered, seconds, case.weight, phase)
            groups.setdefault((case.device, case.clock_mhz, traits), []).append((run, case))
    parts = []
    for (name, clock, traits), rows in groups.items():
        seen = observe_runs(cluster_of(find_device(name)), [run for run, _ in rows], clock_mhz=clock)
        parts.append((replace(seen, traits=traits), [case for _, case in rows]))
    return WholeModels(parts)


def fit_all(operators: list[Observations], models: WholeModels, kernels: list[Observations], jobs: int) -> Fits:
    """No search starts from parameters that have seen the rows which it leaves out."""
    operators_only = fit(operators)
    scored = {
        architecture_of(case) for _, cases in models.parts for case in cases if case.table.startswith(("timm", "pipe"))
    }

    def without(left_out: int | str) -> Parameters:
        if isinstance(left_out, int):
            base = fit(operators + models.only(lambda case: case.fold != left_out), start=operators_only)
        else:
            base = fit([seen for seen in operators + models.only(bool) if seen.device.architecture != left_out])
        return fit_kernel_tables([seen for seen in kernels if seen.device.architecture != left_out], base)

    found = in_parallel(without, [*range(FOLDS), *sorted(scored)], jobs, "fitting")
    return Fits(operators_only, dict(enumerate(found[:FOLDS])), dict(zip(sorted(scored), found[FOLDS:], strict=True)))

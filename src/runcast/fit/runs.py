"""Timed runs of whole models, as observations to fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from runcast.fit.observations import Linear, Observations
from runcast.hardware.cluster import Cluster
from runcast.runtimes.lower import Lowered
from runcast.step.costs.cost_model import Array, HostCosts
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.evidence import TRAINING_RUNS, WHOLE_MODELS
from runcast.step.costs.datasheet.gpu import Gpu
from runcast.step.timeline import Path, Timeline


class Run(NamedTuple):
    lowered: Lowered
    seconds: float
    weight: float
    phase: str | None = None  # set if only this phase was timed


class _Steps:
    """Many runs on one timeline. Its critical path says how often each run pays each cost."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.timeline = line = Timeline([_timed(run) for run in runs])
        self.num_runs, self.num_kernels = len(runs), len(line.kernels)
        self.run_of_launch = line.step_of[line.schedule_of]
        # Which runs launch which kernels never changes, so the pattern of the sparse matrices is worked out once.
        cells, self.cell_of_launch = np.unique(self.run_of_launch * self.num_kernels + line.kernel, return_inverse=True)
        self.columns = cells % self.num_kernels
        self.row_starts = np.searchsorted(cells // self.num_kernels, np.arange(self.num_runs + 1))

    def linearise(self, seconds: Array, host_seconds: Array, gpu: Gpu) -> Linear:
        line = self.timeline
        path = line.follow(seconds, host_seconds, gpu.host_costs())
        repeats = self._launch_repeats(path)
        device = self._by_kernel(np.where(path.on_device, repeats, 0)) + self._awaited_collectives(path)
        host = self._by_kernel(np.where(path.on_host, repeats * line.dispatched, 0))
        host_work = self._host_work(path, repeats)
        return Linear(device, host, lambda gpu: host_work @ np.array(gpu.host_costs()))

    def _launch_repeats(self, path: Path) -> Array:
        """How often each launch counts. One that runs beside an awaited collective shortens the wait by its time."""
        line = self.timeline
        repeats = path.repeats[line.schedule_of]
        if not len(line.runs):
            return repeats
        wait_repeats = path.repeats[line.behind_schedule[line.runs]]
        first, end = path.waits.meanwhile
        changes = np.zeros(len(repeats) + 1)
        np.subtract.at(changes, first, wait_repeats)
        np.add.at(changes, end, wait_repeats)
        return repeats + np.cumsum(changes)[:-1]

    def _by_kernel(self, of_launches: Array) -> sparse.csr_array:
        """[run, kernel]: the sum over the run's launches of the kernel."""
        sums = np.bincount(self.cell_of_launch, of_launches)
        return sparse.csr_array((sums, self.columns, self.row_starts), (self.num_runs, self.num_kernels))

    def _awaited_collectives(self, path: Path) -> sparse.csr_array:
        """[run, kernel]: how often the run waits for a collective that goes on behind its launches."""
        line = self.timeline
        repeats = np.where(path.waits.awaited, path.repeats[line.behind_schedule], 0)
        cells = line.step_of[line.behind_schedule], line.behind_kernel
        return sparse.csr_array((repeats, cells), (self.num_runs, self.num_kernels))

    def _host_work(self, path: Path, launch_repeats: Array) -> Array:
        """[run, field of HostCosts]: how much of each the run pays."""
        line = self.timeline
        work = np.zeros((self.num_runs, len(HostCosts._fields)))
        np.add.at(work, line.step_of, line.idle_work * path.repeats[:, None])
        for name, hidden in (("overlap_share", path.waits.hidden), ("overlap_byte", path.waits.hidden_bytes)):
            work[:, HostCosts._fields.index(name)] = np.bincount(line.step_of, hidden * path.repeats, self.num_runs)
        waited = np.flatnonzero(path.on_host)
        for column, counts in enumerate(line.host_work):
            amounts = counts[waited] * launch_repeats[waited]
            work[:, column] += np.bincount(self.run_of_launch[waited], amounts, self.num_runs)
        return work


def _timed(run: Run) -> Lowered:
    return replace(
        run.lowered, schedules=tuple(each for each in run.lowered.schedules if run.phase in (None, each.phase))
    )


def observe_runs(
    cluster: Cluster, runs: Sequence[Run], *, clock_mhz: float | None = None, traits: tuple[str, ...] = ()
) -> Observations:
    steps = _Steps(runs)
    table = KernelTable(steps.timeline.kernels)
    seconds, weights = np.array([run.seconds for run in runs]), np.array([run.weight for run in runs])
    topics = (TRAINING_RUNS if traits else WHOLE_MODELS, *table.topics)
    return Observations(cluster, table, steps, seconds, weights, topics, traits, clock_mhz)

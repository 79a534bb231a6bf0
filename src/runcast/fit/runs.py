"""Timed runs of whole models, as observations to fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from runcast.fit.observations import Linear, Observations
from runcast.hardware.cluster import Cluster
from runcast.runtimes.lower import Lowered
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.evidence import TRAINING_RUNS, WHOLE_MODELS
from runcast.step.costs.datasheet.gpu import Gpu
from runcast.step.timeline import Timeline


class Run(NamedTuple):
    lowered: Lowered
    seconds: float
    weight: float
    phase: str | None = None  # set if only this phase was timed


class _Steps:
    """Many runs on one timeline. Its critical path says how often each run pays each cost."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.timeline = line = Timeline([_timed(run) for run in runs])
        self.shape = len(runs), len(line.kernels)
        pairs, self.pair = np.unique(line.step_of[line.schedule_of] * self.shape[1] + line.kernel, return_inverse=True)
        self.pattern = (pairs % self.shape[1], np.searchsorted(pairs // self.shape[1], np.arange(len(runs) + 1)))

    def linearise(self, seconds: Array, host_seconds: Array, gpu: Gpu) -> Linear:
        line = self.timeline
        path = line.follow(seconds, host_seconds, gpu.host_costs())
        repeats = path.repeats[line.schedule_of]
        if len(line.runs):
            changes, weights = np.zeros(len(repeats) + 1), path.repeats[line.behind_schedule[line.runs]]
            for positions, sign in zip(path.waits.meanwhile, (-1, 1), strict=True):
                np.add.at(changes, positions, sign * weights)
            repeats += np.cumsum(changes)[:-1]
        counts = (np.bincount(self.pair, repeats * on) for on in (path.on_device, path.on_host * line.dispatched))
        device, host = (sparse.csr_array((each, *self.pattern), self.shape) for each in counts)
        awaited = path.repeats[line.behind_schedule] * path.waits.awaited
        device += sparse.csr_array((awaited, (line.step_of[line.behind_schedule], line.behind_kernel)), self.shape)
        others = np.zeros((self.shape[0], line.idle_work.shape[1]))
        np.add.at(others, line.step_of, line.idle_work * path.repeats[:, None])
        others[:, -1] = np.bincount(line.step_of, path.waits.hidden * path.repeats, len(others))
        waited = np.flatnonzero(path.on_host)
        for column, work in enumerate(line.host_work):
            rows = line.step_of[line.schedule_of[waited]]
            others[:, column] += np.bincount(rows, work[waited] * repeats[waited], len(others))
        return Linear(device, host, lambda gpu: others @ np.array(gpu.host_costs()))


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

"""A priced step: what is launched, how long each launch takes, and the critical path through them."""

from dataclasses import dataclass, replace

import numpy as np

from runcast.runtimes.kernels import Collective, Kernel
from runcast.runtimes.lower import Lowered
from runcast.runtimes.schedule import PARTS
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import BOUNDS, LINK, Array, CostModel, Costs
from runcast.step.job import Job
from runcast.step.timeline import Path, Timeline
from runcast.trace.trace import Trace


@dataclass(frozen=True, eq=False)
class Step:
    """`price` makes one. Every time that its methods give includes `scale`."""

    job: Job
    model: CostModel
    lowered: Lowered
    costs: Costs
    timeline: Timeline
    path: Path
    between: Array  # of each schedule: what the cost model adds besides the launches
    scale: float = 1.0  # measured over predicted, where the user has a measurement

    @property
    def trace(self) -> Trace:
        return self.job.trace

    def scaled(self, ratio: float) -> "Step":
        return replace(self, scale=self.scale * ratio)

    def seconds(self, phase: str | None = None) -> float:
        wanted = [phase in (None, schedule.phase) for schedule in self.lowered.schedules]
        return self.scale * float(((self.path.seconds + self.between) * self.path.repeats)[wanted].sum())

    def launch_seconds(self) -> Array:
        """Device time of each launch, over all its repeats."""
        return self.scale * self.path.device * self.path.repeats[self.timeline.schedule_of]

    def by_limit(self) -> dict[str, float]:
        """The critical path, split by what bounds each part."""
        path, bound = self.path, self.costs.bound[self.timeline.kernel]
        on_device = np.bincount(bound, self.launch_seconds() * path.on_device, len(BOUNDS)).astype(float)
        on_device[LINK] += self.scale * self._lost_to_collectives() @ path.repeats
        return dict(zip(BOUNDS, on_device.tolist(), strict=True)) | {
            "host": max(0.0, self.seconds() - on_device.sum().item())
        }

    def by_phase(self, repeats: Array | None = None) -> dict[str, float]:
        """The time of the slowest stage, split by what it does. `repeats` counts other schedules instead."""
        path, line = self.path, self.timeline
        own = path.repeats - path.bubble if repeats is None else repeats
        parts = np.concatenate([schedule.part for schedule in line.schedules])
        busy = path.device * path.on_device * own[line.schedule_of]
        # A copy to the host, or an update there, belongs to the phase that needs it.
        between_devices = np.array([_joins_devices(kernel) for kernel in line.kernels], bool)
        linked = between_devices[line.kernel]
        seconds = np.bincount(parts, busy * ~linked + path.launch * path.on_host * own[line.schedule_of], len(PARTS))
        phases = dict(zip(PARTS, map(float, seconds), strict=True))
        lost = self._lost_to_collectives()
        communicates = np.bincount(line.behind_schedule, between_devices[line.behind_kernel], len(lost)) > 0
        exchanges = np.logical_or.reduceat(between_devices[line.behind_kernel], line.runs)
        schedule_of_run, on_copies = line.behind_schedule[line.runs], np.where(exchanges, 0, path.waits.seconds)
        lost_to_copies = np.where(communicates, np.bincount(schedule_of_run, on_copies, len(lost)), lost)
        phases["communication"] = float(busy[linked].sum() + (lost - lost_to_copies) @ own)
        phases["backward"] += float(lost_to_copies @ own) / 2  # activations go out, and as many come back
        steps = np.array([schedule.updates and "training_step" in schedule.idle for schedule in line.schedules])
        phases["optimizer"] += self.model.host_costs().training_step * float(steps @ own)
        phases["forward"] += float((path.seconds + self.between) @ own) - sum(phases.values())
        phases["bubble"] = float(path.seconds @ path.bubble) if repeats is None else 0.0
        return {name: self.scale * seconds for name, seconds in phases.items()}

    def _lost_to_collectives(self) -> Array:
        """By schedule, to those that run behind the launches."""
        waits, line = self.path.waits, self.timeline
        waited = np.bincount(line.behind_schedule[line.runs], waits.seconds, len(line.schedules))
        return waited + self.model.host_costs().overlap_share * waits.hidden

    def by_module(self) -> Array:
        """Device time in the order of the trace's modules, children not included."""
        modules = np.concatenate([schedule.module for schedule in self.lowered.schedules])
        return np.bincount(modules, self.launch_seconds(), len(self.trace.modules)).astype(float)

    def interval(self) -> tuple[float, float]:
        """Factors on its time that hold about 80% of the measurements of its kind."""
        ran = self.job.as_run
        target = self.model.targeting(Target(ran.runtime, ran.layout))
        host_share = self.by_limit()["host"] / (self.seconds() or 1)
        return self.model.interval(situation_of(target, self.trace.options.mode, host_share))


def _joins_devices(kernel: Kernel) -> bool:
    return isinstance(kernel, Collective) and kernel.kind not in ("offload", "host_update")


def situation_of(target: Target, mode: str, host_share: float) -> str:
    """The kind of prediction, as far as its error goes."""
    runtime = target.runtime
    if mode == "train" and (target.layout.devices > 1 or runtime.framework != "pytorch"):
        return training_situation(target)
    if host_share > 0.5:
        return "host-bound"
    if mode == "train":
        return "train"
    if runtime.server:
        return "serving"
    return "compiled" if runtime.compiled else "eager"


def training_situation(target: Target) -> str:
    """Runs inside one node say little about the error on many."""
    if target.layout.devices > target.node_devices:
        return f"{target.runtime.framework} multi-node training"
    return f"{target.runtime.framework} training"

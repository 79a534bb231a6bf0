"""A priced step: what is launched, how long each launch takes, and the critical path through them."""

from dataclasses import dataclass, replace

import numpy as np

from runcast.runtimes.kernels import Collective, ExpertExchange, Kernel
from runcast.runtimes.lower import Lowered
from runcast.runtimes.peak import Memory, peak_of
from runcast.runtimes.schedule import PARTS
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import BOUNDS, LINK, Array, CostModel, Costs, HostCosts
from runcast.step.costs.datasheet.evidence import (
    HOST_BOUND_TRAINING,
    MULTI_NODE_TRAINING,
    ONE_NODE_TRAINING,
    UNFAMILIAR,
)
from runcast.step.engine_costs import EngineHost
from runcast.step.job import Job
from runcast.step.serving import engine_intervals
from runcast.step.timeline import Flags, Path, Timeline
from runcast.trace.spelled_out import spelled_out_layers
from runcast.trace.trace import Trace

_HOST_BOUND_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Step:
    """`price` makes one. Every time that its methods give includes `scale`."""

    job: Job
    model: CostModel
    lowered: Lowered
    costs: Costs
    timeline: Timeline
    path: Path
    between: Array  # of each schedule: the host's time besides the launches, such as an engine's scheduling
    serving: Serving | None = None  # where a serving engine's steps were lowered from their shapes
    engine_host: EngineHost | None = None  # for any generation under a serving engine
    scale: float = 1.0  # measured over predicted, where the user has a measurement

    @property
    def trace(self) -> Trace:
        return self.job.trace

    @property
    def memory(self) -> Memory:
        """What one device holds at its peak."""
        return self.lowered.memory

    @property
    def host_memory(self) -> Memory | None:
        """The most that one device keeps in its host's memory, if it keeps anything there."""
        return peak_of(self.lowered.host_lifetimes) if self.lowered.host_lifetimes else None

    def scaled(self, ratio: float) -> "Step":
        return replace(self, scale=self.scale * ratio)

    def seconds(self, phase: str | None = None) -> float:
        wanted = [phase in (None, schedule.phase) for schedule in self.lowered.schedules]
        return self.scale * float(((self.path.seconds + self.between) * self.path.repeats)[wanted].sum())

    def launch_counts(self) -> Array:
        """How often each launch runs."""
        return np.asarray(self.path.repeats[self.timeline.schedule_of] * self.timeline.launch_runs)

    def launch_seconds(self) -> Array:
        """Device time of each launch, over all its repeats."""
        return self.scale * self.path.device * self.path.repeats[self.timeline.schedule_of]

    def by_limit(self) -> dict[str, float]:
        """The critical path, split by what bounds each part."""
        path, line = self.path, self.timeline
        repeats = path.repeats[line.schedule_of]
        on_device = np.where(path.on_device, path.device, 0) * repeats
        seconds = np.bincount(self.costs.bound[line.kernel], on_device, len(BOUNDS)).astype(float)
        seconds[LINK] += self._lost_to_background() @ path.repeats
        idle = line.idle_work @ np.array(self.model.host_costs()) + self.between
        host = np.where(path.on_host, path.launch, 0) @ repeats + idle @ path.repeats
        limits = dict(zip(BOUNDS, seconds.tolist(), strict=True)) | {"host": float(host)}
        return {name: self.scale * seconds for name, seconds in limits.items()}

    def by_phase(self, repeats: Array | None = None) -> dict[str, float]:
        """The time of the slowest stage, split by what it does. `repeats` counts other schedules instead."""
        path, line = self.path, self.timeline
        counted = path.repeats - path.bubble if repeats is None else repeats
        of_launch = counted[line.schedule_of]
        on_device = np.where(path.on_device, path.device, 0) * of_launch
        on_host = np.where(path.on_host, path.launch, 0) * of_launch
        # A copy to the host, or an update there, belongs to the phase that needs it.
        joins_devices = np.array([_joins_devices(kernel) for kernel in line.kernels], bool)
        is_exchange = joins_devices[line.kernel]
        part = np.concatenate([schedule.part for schedule in line.schedules])
        seconds = np.bincount(part, np.where(is_exchange, 0, on_device) + on_host, len(PARTS))
        phases = dict(zip(PARTS, map(float, seconds), strict=True))

        lost = self._lost_to_background()
        lost_to_copies = float(self._lost_to_copies(lost, joins_devices) @ counted)
        lost_to_exchanges = float(lost @ counted) - lost_to_copies
        phases["communication"] = float(on_device[is_exchange].sum()) + lost_to_exchanges
        # Activations go out to the host, and as many come back.
        phases["forward"] += lost_to_copies / 2
        phases["backward"] += lost_to_copies / 2

        # The host prepares a micro-batch before its forward pass, and an update before the optimizer's kernels.
        idle = counted @ line.idle_work * np.array(self.model.host_costs())
        for name, idle_seconds in zip(HostCosts._fields, idle.tolist(), strict=True):
            phases["optimizer" if name == "training_step" else "forward"] += idle_seconds
        phases["forward"] += float(self.between @ counted)
        phases["bubble"] = float((path.seconds + self.between) @ path.bubble) if repeats is None else 0.0
        return {name: self.scale * seconds for name, seconds in phases.items()}

    def _lost_to_background(self) -> Array:
        """By schedule: the wait for the collectives behind the launches, and how much they slow those beside them."""
        waits, line = self.path.waits, self.timeline
        waited = np.bincount(line.behind_schedule[line.runs], waits.seconds, len(line.schedules))
        return waited + waits.slowing_seconds(self.model.host_costs())

    def _lost_to_copies(self, lost: Array, joins_devices: Flags) -> Array:
        """The part of that which copies to the host cause."""
        line = self.timeline
        is_exchange = joins_devices[line.behind_kernel]
        has_exchanges = np.bincount(line.behind_schedule, is_exchange, len(lost)) > 0
        waited = np.where(np.logical_or.reduceat(is_exchange, line.runs), 0, self.path.waits.seconds)
        return np.where(has_exchanges, np.bincount(line.behind_schedule[line.runs], waited, len(lost)), lost)

    def by_module(self) -> Array:
        """Device time in the order of the trace's modules, children not included."""
        modules = np.concatenate([schedule.module for schedule in self.lowered.schedules])
        return np.bincount(modules, self.launch_seconds(), len(self.trace.modules)).astype(float)

    def interval(self) -> tuple[float, float]:
        """Factors on its time that hold about 80% of the measurements of its kind."""
        ran = self.job.as_run
        target = self.model.targeting(Target(ran.runtime, ran.layout))
        host_share = self.by_limit()["host"] / (self.seconds() or 1)
        low, high = self.model.interval(situation_of(target, self.trace.options.mode, host_share))
        if self.serving:  # the engine's own runs show how far its steps can be off, too
            engine_low, engine_high = engine_intervals(self.job, self.serving.model)["tpot"]
            return min(low, engine_low), max(high, engine_high)
        if spelled_out_layers(self.trace) and not target.cpu:  # a GPU may have kernels of their own for them
            return low**2, high**2
        return low, high


def _joins_devices(kernel: Kernel) -> bool:
    if isinstance(kernel, ExpertExchange):
        return True
    return isinstance(kernel, Collective) and kernel.kind not in ("offload", "host_update")


def situation_of(target: Target, mode: str, host_share: float) -> str:
    """The kind of prediction, as far as its error goes."""
    runtime = target.runtime
    if mode == "train" and (target.layout.devices > 1 or runtime.framework != "pytorch"):
        return training_situation(target, host_share)
    if host_share > _HOST_BOUND_SHARE:
        return "host-bound"
    if mode == "train":
        return "train"
    if runtime.server:
        return "serving"
    return "compiled" if runtime.compiled else "eager"


def training_situation(target: Target, host_share: float = 0) -> str:
    """One of `TRAINING_SITUATIONS`, with `UNFAMILIAR` before it where runcast does not know the framework's ways."""
    situation = ONE_NODE_TRAINING
    if host_share > _HOST_BOUND_SHARE:
        situation = HOST_BOUND_TRAINING
    elif target.layout.devices > target.node_devices:
        situation = MULTI_NODE_TRAINING
    return UNFAMILIAR + situation if target.runtime.framework in ("pytorch", "other") else situation

"""Price a lowered trace on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from runcast.runtimes.kernels import Collective, Kernel
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.schedule import PARTS
from runcast.runtimes.setup import Setup
from runcast.step.costs.cost_model import BOUNDS, Array, CostModel, Costs
from runcast.step.timeline import Path, Timeline
from runcast.trace.trace import Trace

_LINK = BOUNDS.index("link")


@dataclass(frozen=True, eq=False)
class Estimate:
    trace: Trace
    model: CostModel
    lowered: Lowered
    costs: Costs
    timeline: Timeline
    path: Path
    between: Array  # of each schedule: what the cost model adds besides the launches

    def seconds(self, phase: str | None = None) -> float:
        wanted = [phase in (None, schedule.phase) for schedule in self.lowered.schedules]
        return float(((self.path.seconds + self.between) * self.path.repeats)[wanted].sum())

    def launch_seconds(self) -> Array:
        """Device time of each launch, over all its repeats."""
        return self.path.device * self.path.repeats[self.timeline.schedule_of]

    def by_limit(self) -> dict[str, float]:
        """The critical path, split by what bounds each part."""
        path, bound = self.path, self.costs.bound[self.timeline.kernel]
        on_device = np.bincount(bound, self.launch_seconds() * path.on_device, len(BOUNDS)).astype(float)
        on_device[_LINK] += self._lost_to_collectives() @ path.repeats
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
        return phases | {"bubble": float(path.seconds @ path.bubble) * (repeats is None)}

    def _lost_to_collectives(self) -> Array:
        """By schedule, to those that run behind the launches."""
        waits, line = self.path.waits, self.timeline
        waited = np.bincount(line.behind_schedule[line.runs], waits.seconds, len(line.schedules))
        return waited + self.model.host_costs().overlap_share * waits.hidden

    def by_module(self) -> Array:
        """Device time in the order of the trace's modules, children not included."""
        modules = np.concatenate([schedule.module for schedule in self.lowered.schedules])
        return np.bincount(modules, self.launch_seconds(), len(self.trace.modules)).astype(float)

    def situation(self, setup: Setup) -> str:
        host_share = self.by_limit()["host"] / (self.seconds() or 1)
        return situation_of(self.model.targeting(setup), self.trace.options.mode, host_share)


def _joins_devices(kernel: Kernel) -> bool:
    return isinstance(kernel, Collective) and kernel.kind not in ("offload", "host_update")


def situation_of(setup: Setup, mode: str, host_share: float) -> str:
    """The kind of prediction, as far as its error goes."""
    if mode == "train" and (setup.layout.devices > 1 or setup.recipe.framework != "pytorch"):
        return training_situation(setup)
    return "host-bound" if host_share > 0.5 else "train" if mode == "train" else setup.engine


def training_situation(setup: Setup) -> str:
    """Runs inside one node say little about the error on many."""
    return f"{setup.recipe.family}{' multi-node' * (setup.layout.devices > setup.node_devices)} training"


@lru_cache(maxsize=8)
def _timeline(lowered: Lowered) -> Timeline:
    return Timeline([lowered])


def estimate(trace: Trace, setup: Setup, model: CostModel, factors: Sequence[Array] | None = None) -> Estimate:
    """`factors` multiply the time of each op, segment by segment."""
    lowered = lower(trace, model.targeting(setup))
    timeline, costs, by_launch = _timeline(lowered), model.price(lowered.kernels), None
    if factors:
        by_launch = np.concatenate([factors[each.segment][each.op] for each in lowered.schedules])
        by_launch[costs.bound[timeline.kernel] == _LINK] = 1
    by_segment = [model.between_seconds(segment) if setup.engine == "eager" else 0.0 for segment in trace.segments]
    between = np.array([by_segment[schedule.segment] for schedule in lowered.schedules])
    path = timeline.follow(costs.seconds, costs.host_seconds, model.host_costs(), by_launch)
    return Estimate(trace, model, lowered, costs, timeline, path, between)

"""A first estimate of thousands of training layouts, which decides the few that are predicted in full.

Lowering even a folded model takes milliseconds, which is too long for each of them. So a micro-batch is lowered once
for each way to divide a layer, and timed by the timeline. Replicas and stages are then added to it by the rules that
the passes and the timeline use: those of `parallel.sharding`, `in_flight`, `training_sends` and `pipeline_repeats`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.planning.folded_step import FoldedStep
from runcast.jobs.planning.folding import Folded
from runcast.jobs.planning.layout_space import LayoutSpace
from runcast.jobs.planning.layout_traffic import LayoutTraffic
from runcast.runtimes.choosing import runtime_for
from runcast.runtimes.kernels import Transfer
from runcast.runtimes.layout import SHARDS, Layout
from runcast.runtimes.parallel.sharding import Sharding, sharding_of
from runcast.runtimes.schedule import PARTS
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import Array, CostModel
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel
from runcast.step.matrix_share import matrix_load, multiplies
from runcast.step.timeline import Timeline, pipeline_repeats

# How many sizes of micro-batch are tried, from the smallest up. Samples without tokens are far smaller.
_MICRO_BATCHES_WITH_TOKENS, _MICRO_BATCHES_WITHOUT = 5, 11
MEMORY_SLACK = 1.03  # a layout whose estimate is so little over a limit may still turn out to fit
_SURELY_FITS = 0.7  # of a device's memory, by an estimate
_BACKWARD_SHARE = 2 / 3  # of a micro-batch's time
_UPDATE_WEIGHT = 0.25  # a folded step has two micro-batches for its update, and a usual one has more


class Proposal(NamedTuple):
    layout: Layout
    recompute: str
    micro_batch: int
    step: FoldedStep
    sharding: Sharding
    peak_bytes: float
    needed_bytes: float  # with the headroom


class MemoryRange(NamedTuple):
    """The memory of the devices that are planned for."""

    least_bytes: float
    most_bytes: float


def propose(
    space: LayoutSpace, micro_batches: Sequence[int], folded_at: Callable[[int], Folded], memory: MemoryRange
) -> list[Proposal]:
    """The layouts that may fit, and some that come closest. `folded_at` gives the model at a micro-batch."""
    proposals: list[Proposal] = []
    refusal = None
    for layer in space.layer_layouts():
        try:
            proposals += _proposals_for(layer, space, micro_batches, folded_at, memory)
        except RuncastError as error:
            refusal = refusal or error
    if not proposals:
        raise refusal or RuncastError(f"no layout divides a batch of {space.global_batch}.")
    return proposals


def _proposals_for(
    layer: Layout,
    space: LayoutSpace,
    micro_batches: Sequence[int],
    folded_at: Callable[[int], Folded],
    memory: MemoryRange,
) -> Iterator[Proposal]:
    """Those that divide a layer in one way. The micro-batch grows until nothing fits."""
    left = _MICRO_BATCHES_WITH_TOKENS if space.job.trace.options.lengths else _MICRO_BATCHES_WITHOUT
    most_bytes = memory.most_bytes * MEMORY_SLACK
    recomputes = list(space.recomputes())
    for micro_batch in micro_batches:
        if not left or not recomputes:
            return
        layouts = list(space.layouts(layer, micro_batch))
        if layouts:
            left -= 1
        for recompute in list(recomputes):
            if not layouts:
                break
            found = _with_memory(layer, layouts, space, recompute, micro_batch, folded_at(micro_batch))
            least_bytes = min(each.needed_bytes for each in found)
            yield from (each for each in found if each.needed_bytes <= max(most_bytes, least_bytes))
            if least_bytes > most_bytes:
                recomputes.remove(recompute)
            # Recomputing only slows down a layout that fits every device without it.
            layouts = [each.layout for each in found if each.needed_bytes > _SURELY_FITS * memory.least_bytes]


def _with_memory(
    layer: Layout, layouts: Sequence[Layout], space: LayoutSpace, recompute: str, micro_batch: int, folded: Folded
) -> list[Proposal]:
    recipe = replace(space.job.recipe, recompute=recompute)
    # Some frameworks keep other state once they shard it.
    runtimes = {shard: runtime_for(space.job.choice.engine, recipe, shard) for shard in SHARDS}
    steps: dict[str, FoldedStep] = {}
    for shard in {layout.shard for layout in layouts}:
        same = next((steps[other] for other in steps if runtimes[other] == runtimes[shard]), None)
        target = Target(runtimes[shard], layer, space.node_devices)
        steps[shard] = same or FoldedStep(folded, target, space.layers, space.experts.parameter_share)
    proposals = []
    for layout in layouts:
        step = steps[layout.shard]
        sharding = sharding_of(layout, step.framework)
        proposals.append(Proposal(layout, recompute, micro_batch, step, sharding, *step.memory(layout, sharding)))
    return proposals


class _Times(NamedTuple):
    """Seconds for each proposal, without the traffic between replicas and stages."""

    slowest_stage: (
        Array  # one micro-batch on it. It is the last, with the head and the loss, unless that has fewer blocks
    )
    other_stage: Array
    update: Array


class Screen:
    """It times all the proposals on a device at once. Every array has an entry for each proposal."""

    def __init__(self, proposals: Sequence[Proposal]) -> None:
        self.proposals = proposals
        self.devices = self._column(lambda each: each.layout.devices).astype(int)
        self.peak_bytes = self._column(lambda each: each.peak_bytes)
        self.needed_bytes = self._column(lambda each: each.needed_bytes)

        numbers = {step: number for number, step in enumerate(dict.fromkeys(each.step for each in proposals))}
        self._timeline = Timeline([lowered for step in numbers for lowered in (step.once, step.twice)])
        schedules = self._timeline.schedules
        self._in_update = np.concatenate([each.part for each in schedules]) == PARTS.index("optimizer")
        line = self._timeline
        self._step_of_launch = line.step_of[line.schedule_of]
        computes = np.array([not isinstance(each, Transfer) for each in line.kernels])[line.kernel]
        # Under FSDP, the update stands in for the copies of the weights, which a folded step lacks.
        update_weights = np.array([1 if step.framework.always_fsdp else _UPDATE_WEIGHT for step in numbers])
        self._counts = computes * np.where(self._in_update, update_weights[self._step_of_launch // 2], 1)
        self._multiplies = np.array([*map(multiplies, line.kernels)])[line.kernel]
        self._load = np.array([*map(matrix_load, line.kernels)])[line.kernel]
        # The first schedule of each lowering ends in the update, and its second is a micro-batch alone.
        first_schedules = np.searchsorted(self._timeline.step_of, np.arange(2 * len(numbers)))
        step_numbers = np.array([numbers[each.step] for each in proposals])
        self._once, self._twice = first_schedules[2 * step_numbers], first_schedules[2 * step_numbers + 1]

        self._kinds = self._column(lambda each: each.step.kinds)
        self._repeated_kinds = self._column(lambda each: each.step.repeated_kinds)
        self._stage_blocks = self._column(lambda each: each.step.layers / each.layout.pp)
        self._last_blocks = self._column(lambda each: each.step.stage_blocks(each.layout)[-1])
        self._most_blocks = self._column(lambda each: max(each.step.stage_blocks(each.layout)))
        self._shard_share = self._column(lambda each: each.step.shard_share(each.layout))
        self._micro_batches = self._column(lambda each: each.layout.accumulate)
        bubble = cache(self._bubble)
        self._bubble_micro_batches = self._column(lambda each: bubble(each.layout.pp, each.layout.virtual_stages))
        self._traffic = LayoutTraffic([(each.step, each.layout, each.sharding) for each in proposals])
        self._kernels = (*self._timeline.kernels, *self._traffic.kernels)

    def seconds(self, model: CostModel) -> Array:
        """The time of an optimizer step. Raises RuncastError if the device cannot run the model."""
        costs, host = model.price(self._kernels), model.host_costs()
        times = self._times(costs.seconds, costs.host_seconds, model)
        traffic_seconds = costs.seconds[len(self._timeline.kernels) :]
        traffic = self._traffic.seconds(traffic_seconds)
        slowing = self._traffic.seconds(
            host.overlap_share * traffic_seconds + host.overlap_byte * self._traffic.sent_bytes
        )
        backward = times.slowest_stage * _BACKWARD_SHARE
        forward = times.slowest_stage - backward
        # No gradient is ready until a block is done.
        backward = backward * (1 - 1 / self._stage_blocks.clip(2)) + traffic.each_kernels
        each_stage = traffic.each_kernels + traffic.each_blocking + traffic.sends

        def exposed(computing: Array, *moments: str) -> Array:
            """The device waits for the traffic of those moments, or else is slowed by it."""
            behind, slowed = (sum(getattr(each, moment) for moment in moments) for each in (traffic, slowing))
            return np.asarray(np.maximum(behind - computing, slowed))

        each_forward = exposed(forward, "each_forward")
        each_backward = exposed(backward, "each_backward") + exposed(backward, "each_reduce")
        first_forward = exposed(forward, "each_forward", "first_forward")
        last_backward = exposed(backward, "each_backward", "last_backward")
        last_backward += exposed(backward, "each_reduce", "last_reduce")
        return np.asarray(
            self._micro_batches * (times.slowest_stage + each_stage)
            + (self._micro_batches - 1) * (each_forward + each_backward)
            + first_forward
            + last_backward
            + self._bubble_micro_batches * (times.other_stage + each_stage)
            + times.update
            + traffic.once_blocking
        )

    def _times(self, seconds: Array, host_seconds: Array, model: CostModel) -> _Times:
        line, host = self._timeline, model.host_costs()
        path = line.follow(seconds, host_seconds, host, self._heat_factors(seconds, model))
        updates = np.bincount(line.schedule_of[self._in_update], path.device[self._in_update], len(line.schedules))
        last_stage, block = self._unfolded(path.seconds[self._once + 1], path.seconds[self._twice + 1])
        update, _ = self._unfolded(updates[self._once], updates[self._twice])
        slowest_stage = np.maximum(last_stage, block * self._most_blocks)
        return _Times(slowest_stage, block * self._stage_blocks, update * self._shard_share + host.training_step)

    def _heat_factors(self, seconds: Array, model: CostModel) -> Array | None:
        """For each launch: its time at its own step's share of products, against that at the usual share."""
        if not isinstance(model, DatasheetModel):
            return None
        line = self._timeline
        totals = np.bincount(self._step_of_launch, seconds[line.kernel] * self._counts, len(line.steps))
        products = np.bincount(self._step_of_launch, seconds[line.kernel] * self._load, len(line.steps))
        shares = (products / totals)[1::2]  # of the larger of each pair of folded models
        costs = np.array([model.at_matrix_share(share).gpu.sustained_cost() for share in shares])
        return np.where(self._multiplies, costs[self._step_of_launch // 2] / model.gpu.sustained_cost(), 1)

    def _unfolded(self, once: Array, twice: Array) -> tuple[Array, Array]:
        """From a time on the two folded models, that of the last stage and that of a block."""
        further_block = (twice - once).clip(0) / self._repeated_kinds.clip(1)
        block = np.where(self._repeated_kinds > 0, further_block, once / self._kinds)
        return once + (self._last_blocks - self._kinds) * block, block

    def _bubble(self, pp: int, virtual_stages: int) -> float:
        """For how many micro-batches of another stage the last stage of a pipeline waits."""
        if pp == 1:
            return 0.0
        pair = self._timeline.schedules[:2]
        schedules = [replace(each, ranks=ranks) for ranks in (tuple(range(pp - 1)), (pp - 1,)) for each in pair]
        last_is_slowest = np.array([1.0, 1.0, 2.0, 2.0])
        _, bubble = pipeline_repeats(Layout(pp=pp, virtual_stages=virtual_stages), schedules, last_is_slowest)
        return float(bubble.sum())

    def _column(self, value: Callable[[Proposal], float]) -> Array:
        return np.array([value(each) for each in self.proposals], float)

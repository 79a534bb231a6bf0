"""What each of many layouts sends and adds up in a step, as a table that a device can price at once."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from runcast.jobs.planning.folded_step import FoldedStep
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.layout import Layout
from runcast.runtimes.parallel.accumulation import gradient_addition
from runcast.runtimes.parallel.pipeline_parallel import hides_sends, training_sends
from runcast.runtimes.parallel.sharding import Holders, Sharding, cast_share, gathered_share, holders_of, sent_share
from runcast.runtimes.parallel.weight_gathering import undivided_casts
from runcast.step.costs.cost_model import Array
from runcast.step.timeline import sent_bytes


class TrafficSeconds(NamedTuple):
    """Each layout's time, by the pass that it runs behind. The device waits for what is blocking."""

    each_forward: Array
    each_backward: Array
    each_blocking: Array  # in each micro-batch
    each_kernels: Array  # sums and casts at the end of each backward pass, which traffic still runs behind
    first_forward: Array
    last_backward: Array
    once_blocking: Array
    each_reduce: Array  # the sums among groups of shards, which have a stream of their own in the backward pass
    last_reduce: Array
    sends: Array  # of one micro-batch on each stage of a pipeline


class _Transfer(NamedTuple):
    moment: str  # a field of `TrafficSeconds`
    kernels: tuple[Kernel, ...]
    times: float


class LayoutTraffic:
    def __init__(self, layouts: Sequence[tuple[FoldedStep, Layout, Sharding]]) -> None:
        self._layouts = len(layouts)
        numbers: dict[Kernel, int] = {}
        cells, kernels, times = [], [], []
        for row, (step, layout, sharding) in enumerate(layouts):
            for transfer in _transfers(step, layout, sharding):
                for kernel in transfer.kernels:
                    cells.append(TrafficSeconds._fields.index(transfer.moment) * self._layouts + row)
                    kernels.append(numbers.setdefault(kernel, len(numbers)))
                    times.append(transfer.times)
        self.kernels = tuple(numbers)
        self.sent_bytes = np.array([*map(sent_bytes, self.kernels)])
        self._cell, self._kernel, self._times = np.array(cells, int), np.array(kernels, int), np.array(times, float)

    def seconds(self, kernel_seconds: Array) -> TrafficSeconds:
        """`kernel_seconds` are those of `kernels`."""
        moments = len(TrafficSeconds._fields)
        table = np.bincount(self._cell, kernel_seconds[self._kernel] * self._times, moments * self._layouts)
        return TrafficSeconds(*table.astype(float).reshape(moments, self._layouts))


def _transfers(step: FoldedStep, layout: Layout, sharding: Sharding) -> Iterator[_Transfer]:
    """Those of one stage."""
    stage = step.stage(layout.pp)
    if layout.pp > 1:
        sends = training_sends(layout, step.framework, step.bytes_between_stages)
        for moment in ("each_forward", "each_backward") if hides_sends(layout, step.framework) else ("sends", "sends"):
            yield _Transfer(moment, sends, 1)
    if layout.accumulate > 1 and not step.sums_in_place(layout):
        held_bytes = stage.gradients * step.shard_share(layout) if sharding.divides_gradients else stage.gradients
        yield _Transfer("each_kernels", (gradient_addition(ceil(held_bytes)),), 1 - 1 / layout.accumulate)
    for spread, share in step.state_shares.items():
        holders = holders_of(layout, spread)
        yield from _gradient_sums(step, layout, sharding, holders, stage.gradients, share)
        weight_bytes = stage.weights * share
        if sharding.gathers_after_update:
            trained_bytes = min(weight_bytes, stage.gradients * share)
            is_hidden = step.framework.overlaps_weight_gathers and step.framework.overlap_gradients
            gather = holders.among_shards("all_gather", trained_bytes)
            yield _Transfer("first_forward" if is_hidden else "once_blocking", gather, 1)
        elif sharding.divides_weights and holders.shards > 1:
            yield from _weight_gathers(step, layout, sharding, holders, weight_bytes)
        elif step.framework.always_fsdp and not sharding.keeps_weights_gathered:
            casts = undivided_casts(weight_bytes * cast_share(step.options))
            yield _Transfer("each_blocking", casts.forward, 1)
            yield _Transfer("each_kernels", casts.backward, 1)


def _gradient_sums(
    step: FoldedStep, layout: Layout, sharding: Sharding, holders: Holders, gradient_bytes: float, share: float
) -> Iterator[_Transfer]:
    """Those of a share of the stage's gradients, bucket by bucket. Nothing is left to hide the last bucket."""
    buckets = 1.0
    if step.framework.overlap_gradients:
        buckets = max(1, step.layers / layout.pp * step.buckets_per_block * share)
    bucket_bytes = gradient_bytes * share * sent_share(step.options, step.framework) / buckets
    if scatter := holders.among_shards(sharding.summing, bucket_bytes):
        each_time = sharding.scatters_each_micro_batch
        yield _Transfer("each_backward" if each_time else "last_backward", scatter, buckets - 1)
        yield _Transfer("each_blocking" if each_time else "once_blocking", scatter, 1)
    if reduce := holders.among_copies(bucket_bytes):
        each_time = sharding.reduces_each_micro_batch
        yield _Transfer("each_reduce" if each_time else "last_reduce", reduce, buckets - 1)
        yield _Transfer("each_blocking" if each_time else "once_blocking", reduce, 1)


def _weight_gathers(
    step: FoldedStep, layout: Layout, sharding: Sharding, holders: Holders, weight_bytes: float
) -> Iterator[_Transfer]:
    """Block by block. The device waits for the first."""
    blocks = step.layers / layout.pp
    gather = holders.among_shards("all_gather", weight_bytes * gathered_share(step.options, step.framework) / blocks)
    yield _Transfer("each_blocking", gather, 1)
    if sharding.keeps_weights_gathered:
        yield _Transfer("first_forward", gather, blocks - 1)
    else:
        yield _Transfer("each_forward", gather, blocks - 1)
        yield _Transfer("each_backward", gather, blocks - 1)

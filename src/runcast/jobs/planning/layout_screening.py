"""A first estimate of thousands of training layouts, which decides the few that are predicted in full.

Each way of dividing a layer is lowered for a model of one block and of two, and the difference is what a block costs.
Stages and replicas are then added by the timeline's own rules, with collectives from the cost model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.jobs.planning.thinning import experts_of
from runcast.runtimes.caching_allocator import ALLOCATOR, RUNTIME_BYTES
from runcast.runtimes.choosing import runtime_for
from runcast.runtimes.kernels import Collective
from runcast.runtimes.layout import SHARDS, Layout
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import Array, CostModel
from runcast.step.job import Job
from runcast.step.timeline import Timeline
from runcast.trace.trace import Trace

_SIMPLER = 0.02  # what sharded weights or a pipeline must gain, to be tried before a simpler layout
_MOST_STAGES, _MOST_CHUNKS, _MOST_BATCHES = 64, 4, 5
_USUAL_MOST_TP = 8  # a larger node allows more
_LEAST_CP_TOKENS = 4096  # on each device; with fewer, passing the keys takes longer than attention


class Sketch(NamedTuple):
    """A layout, before anything has checked or lowered it."""

    division: int  # into `Screening.divisions`
    dp: int
    pp: int
    chunks: int
    accumulate: int
    level: int  # of sharding, as in SHARDS
    shards: int
    devices: int


class Division(NamedTuple):
    """All that shapes a single layer."""

    job: Job
    batch: int
    lowered: tuple[Lowered, Lowered]


class Screening:
    def __init__(
        self, thin: Callable[[int, int], Trace], layers: int, base: Job, node_devices: int, batches: Sequence[int],
        global_batch: int, counts: Sequence[int], most_bytes: float,
    ) -> None:  # fmt: skip
        """`thin` gives the trace with so many blocks at a batch."""
        self.layers, self.trainer, self.global_batch = max(layers, 1), trainer_of(base.recipe), global_batch
        self._node_devices, self._recipe = node_devices, base.recipe
        self.divisions: list[Division] = []
        self.refusals: list[str] = []
        sketches: list[Sketch] = []
        sizes: list[Array] = []
        for setup in self._setups(thin(1, batches[0]), base, max(counts)):
            tried = 0
            for batch in batches:
                if not (found := list(self._sketches(setup.layout, batch, counts))) or tried >= _MOST_BATCHES + 6 * (
                    not thin(1, batch).options.lengths
                ):
                    continue
                try:
                    target = Target(setup.runtime, setup.layout, node_devices)
                    pair = lower(thin(1, batch), target), lower(thin(2, batch), target)
                except RuncastError as error:
                    self.refusals.append(str(error))
                    break
                memory = self._memory(pair, found)
                fitting = memory[0] <= max(most_bytes, memory[0].min())
                self.divisions.append(Division(setup, batch, pair))
                sketches += [each for each, fits in zip(found, fitting, strict=True) if fits]
                sizes.append(memory[:, fitting])
                tried += 1
                if memory[0].min() > most_bytes:
                    break
        if not sketches:
            raise RuncastError(self.refusals[0] if self.refusals else f"no layout divides a batch of {global_batch}.")
        self.sketches, self._columns = sketches, Sketch(*np.array(sketches).T)
        self.needed_bytes, weights, gradients = np.concatenate(sizes, axis=1)
        self.devices = np.asarray(self._columns.devices)
        self._timeline = Timeline([each for division in self.divisions for each in division.lowered])
        numbers: dict[Collective, int] = {}
        self._exchanges = np.array(
            [
                [numbers.setdefault(each, len(numbers)) for each in self._collectives(*row)]
                for row in zip(sketches, weights, gradients, strict=True)
            ]
        ).T
        self._kernels = (*self._timeline.kernels, *numbers)
        self._exchanges += len(self._timeline.kernels)

    def _setups(self, trace: Trace, base: Job, most: int) -> Iterator[Job]:
        def sizes(axis: str, limit: float) -> list[int]:
            return [2**power for power in range(9) if not power or (axis in self.trainer.axes and 2**power <= limit)]

        tokens = max(trace.options.lengths, default=0)
        recomputes: Sequence[str] = ("none", "full")
        if trace.options.checkpointing or base.recipe.recompute != "none":
            recomputes = (base.recipe.recompute,)
        elif base.runtime.training.offloads("activations"):
            recomputes = self.trainer.recompute_with_offload
        has_tp = tokens and (self.trainer.splits_adapters or not trace.options.lora_rank)
        spreads = [each for each in sizes("ep", experts_of(trace)) if each in (1, 4, 8, 32, 64, 256)]
        for tp, cp, ep, recompute in product(
            sizes("tp", max(_USUAL_MOST_TP, self._node_devices) if has_tp else 1),
            sizes("cp", tokens / _LEAST_CP_TOKENS if tokens > 2 * _LEAST_CP_TOKENS else 1),
            spreads,
            recomputes,
        ):
            if max(tp * cp, ep) <= most:
                with suppress(RuncastError):
                    layout = Layout(tp=tp, cp=cp, ep=ep, dp=max(1, ep // (tp * cp)), accumulate=2)
                    yield replace(base, layout=layout, recipe=replace(base.recipe, recompute=recompute))

    def _sketches(self, inner: Layout, batch: int, counts: Sequence[int]) -> Iterator[Sketch]:
        most = _MOST_STAGES if "pp" in self.trainer.axes else 1
        for devices, pp in product(counts, (each for each in range(1, most + 1) if self.layers % each == 0)):
            dp, rest = divmod(devices, inner.tp * inner.cp * pp)
            if rest or dp % inner.dp or self.global_batch % (dp * batch):
                continue
            accumulate, replicas = self.global_batch // (dp * batch), dp * inner.cp
            if self.trainer.fills_pipeline and accumulate < pp:
                continue
            chunks = [1]
            if self.trainer.interleaves and pp >= self.trainer.least_interleaved_pp and accumulate % pp == 0:
                chunks += [each for each in range(2, _MOST_CHUNKS + 1) if self.layers // pp % each == 0][-1:]
            kinds = {
                (3, min(replicas, self._node_devices // inner.tp)) if name == "hybrid" else (SHARDS[name], replicas)
                for name in self.trainer.shards
            }
            kinds = {(level, shards) if level and shards > 1 else (0, 1) for level, shards in kinds}
            for (level, shards), chunk in product(sorted(kinds), chunks):
                if self._can_shard(inner, replicas, shards):
                    yield Sketch(len(self.divisions), dp, pp, chunk, accumulate, level, shards, devices)

    def _can_shard(self, inner: Layout, replicas: int, shards: int) -> bool:
        """Whether the framework can divide the state of so many replicas into so many shards."""
        if self.trainer.shards_hold_cp_and_ep and (shards % inner.cp or shards * inner.tp % inner.ep):
            return False
        if (
            self.trainer.offload_needs_shards
            and runtime_for(recipe=self._recipe).training.offloads("optimizer")
            and shards == 1 < replicas
        ):
            return False
        return replicas % shards == 0

    def _memory(self, pair: tuple[Lowered, Lowered], sketches: Sequence[Sketch]) -> Array:
        """Rows: what the first stage needs, and its whole weights and gradients."""
        one, two = map(_memory_parts, pair)
        of, inner = Sketch(*np.array(sketches).T), pair[0].target.layout
        block, rest = two - one, (2 * one - two).clip(0)
        blocks = self.layers / of.pp
        # A stage has the embedding or the head, and only the last has the loss.
        weights, gradients, optimizer = block[:3, None] * blocks + rest[:3, None] * np.where(of.pp > 1, 0.5, 1)
        if inner.replicas > 1 and pair[0].target.runtime.training.gradient_buckets:
            gradients = gradients / 2
        shards = np.maximum(of.shards / inner.dp, 1)
        state = sum(
            size / np.where(of.level > at, shards, 1) for at, size in enumerate((optimizer, gradients, weights))
        )
        gathered = np.where(of.pp > 1, weights + gradients, 2 * block[0] + rest[0])
        state += np.where(of.level == 3, gathered, (of.level == 0) * (of.dp > 1) * weights)
        if not (framework := runtime_for(recipe=self._recipe, shard="fsdp").training).sync_each_batch:
            narrowed = 0.5 if framework.master_weights else 1
            state += np.where((of.level == 3) & (of.accumulate > 1), gradients * narrowed, 0)
        waiting = np.minimum(np.where(of.chunks > 1, of.pp + (of.pp - 1) / of.chunks, of.pp), of.accumulate)
        activations = np.maximum(block[3] * blocks * waiting + block[4], block[3] * blocks + one[4] - block[3])
        scratch = (block[5] * blocks + rest[5]) / np.where(of.level > 0, shards, 1)
        total = state + np.maximum(activations, scratch) * (1 + ALLOCATOR.stranded_share)
        return np.array([total + RUNTIME_BYTES, weights, gradients])

    def _collectives(self, sketch: Sketch, weights: float, gradients: float) -> tuple[Collective, ...]:
        """A gather of the weights, a scatter of the gradients, and a sum among the groups that repeat them."""
        inner = self.divisions[sketch.division].job.layout
        shards, stride = max(1, sketch.shards // inner.dp), inner.tp * inner.dp
        copies = max(1, sketch.dp * inner.cp // (shards * inner.dp))
        return (
            Collective("all_gather", round(weights), shards, stride=stride),
            Collective("all_gather", round(gradients), shards, stride=stride),
            Collective("all_reduce", round(gradients / shards), copies, stride=stride * shards),
        )

    def seconds(self, model: CostModel) -> Array:
        """Of each sketch's step."""
        costs, line, of = model.price(self._kernels), self._timeline, self._columns
        host = model.host_costs()
        # By division, then by the number of blocks: a pass with the update, and one without.
        times = line.follow(costs.seconds, costs.host_seconds, host).seconds.reshape(-1, 2, 2)[of.division]
        blocks, (one, two) = self.layers / of.pp, times[:, :, 1].T
        updates = times[:, :, 0] - times[:, :, 1]
        update = (updates[:, 0] + (updates[:, 1] - updates[:, 0]) * (blocks - 1)).clip(0) / of.shards
        middle = (two - one).clip(0) * blocks
        last = one + (two - one).clip(0) * (blocks - 1)
        gather, scatter, reduce = costs.seconds[self._exchanges]
        level = np.where(of.pp > 1, np.minimum(of.level, 1), of.level)
        each_pass = (level == 3) * 2 * gather + (level >= 2) * scatter
        last = np.maximum(last, each_pass) + host.overlap_share * np.minimum(last, each_pass)
        overlaps = self.divisions[0].job.runtime.training.overlaps_gradients
        once = (reduce + (level == 1) * scatter - overlaps * last * 2 / 3).clip(0)
        once += np.isin(level, (1, 2)) * gather
        step = of.accumulate * last + (of.pp - 1) * middle / of.chunks + update + once
        return np.asarray(step * (1 + _SIMPLER * ((of.level == 3) + 1.0 * (of.pp > 1))))

    def job(self, number: int) -> tuple[Job, int]:
        """Of a sketch, with its batch."""
        sketch = self.sketches[number]
        base, batch, _ = self.divisions[sketch.division]
        shard = next(name for name in ("none", *self.trainer.shards) if SHARDS.get(name) == sketch.level)
        layout = replace(
            base.layout,
            dp=sketch.dp,
            pp=sketch.pp,
            virtual_stages=sketch.chunks,
            accumulate=sketch.accumulate,
            shard=shard,
            shard_group=sketch.shards if 1 < sketch.shards < sketch.dp * base.layout.cp else None,
        )
        return replace(base, layout=layout), batch


def _memory_parts(lowered: Lowered) -> Array:
    """Weights, gradients and optimizer state; then activations after the forward pass, at most, and in the update."""
    stage = lowered.lifetimes[0]
    live, phases = stage.live_bytes(), np.array(stage.phases)
    forward, update = live[3, phases == "forward"], live[3, phases == "optimizer"]
    return np.array([*live[:3].max(axis=1), forward[-1], live[3, phases != "optimizer"].max(), update.max(initial=0)])

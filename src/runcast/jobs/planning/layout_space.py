"""Every layout in which a framework can train a model at a global batch."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from runcast.jobs.planning.folding import experts_of
from runcast.jobs.planning.framework_settings import trainer_of
from runcast.runtimes.layout import Layout
from runcast.runtimes.target import USUAL_NODE_DEVICES
from runcast.step.job import Job
from runcast.trace.blocks import blocks_of

_MAX_PP = 64
_MAX_VIRTUAL_STAGES = 4
_MOST_EMPTY_PLACES = 3
_USUAL_MAX_TP = 8  # a larger node allows more
_EP_SIZES = (4, 8, 32, 64, 256)
_POWERS_OF_TWO = tuple(2**power for power in range(1, 9))
_LEAST_CP_TOKENS = 4096  # on each device; with fewer, passing the keys takes longer than attention


class _Shards(NamedTuple):
    shard: str
    size: int  # of the group of replicas that divides the state


class LayoutSpace:
    def __init__(self, job: Job, global_batch: int, max_devices: int) -> None:
        self.job, self.global_batch = job, global_batch
        self.trainer = trainer_of(job.recipe)
        self.layers = max(len(blocks_of(job.trace)), 1)
        self.experts = experts_of(job.trace)
        self.node_devices = node = job.wiring.gpus_per_node or USUAL_NODE_DEVICES
        powers_of_two = {2**power for power in range(max_devices.bit_length())}
        whole_nodes = {count for count in range(node, max_devices + 1, node) if global_batch % count == 0}
        self.device_counts = sorted({*powers_of_two, *whole_nodes, max_devices // node * node or max_devices})

    def recomputes(self) -> Sequence[str]:
        """The kinds of recomputation to try, the fastest first."""
        if self.job.trace.options.checkpointing or self.job.recipe.recompute != "none":
            return (self.job.recipe.recompute,)
        if self.job.runtime.training.offloads("activations"):
            return self.trainer.recompute_with_offload
        return ("none", "full")

    def layer_layouts(self) -> Iterator[Layout]:
        """The ways to divide a single layer, each on the fewest devices that it takes."""
        options = self.job.trace.options
        tokens = max(options.lengths, default=0)
        max_tp = max_cp = 1
        if tokens and (self.trainer.splits_adapters or not options.lora_rank):
            max_tp = max(_USUAL_MAX_TP, self.node_devices)
        if tokens > 2 * _LEAST_CP_TOKENS:
            max_cp = tokens // _LEAST_CP_TOKENS
        for tp, cp, ep in product(
            self._sizes("tp", _POWERS_OF_TWO, max_tp),
            self._sizes("cp", _POWERS_OF_TWO, max_cp),
            self._sizes("ep", _EP_SIZES, self.experts.most_in_a_layer),
        ):
            if max(tp * cp, ep) <= self.device_counts[-1]:
                yield Layout(tp=tp, cp=cp, ep=ep, dp=max(1, ep // (tp * cp)))

    def layouts(self, layer: Layout, micro_batch: int) -> Iterator[Layout]:
        """Those that add replicas, sharding and a pipeline to one of `layer_layouts`."""
        pp_sizes = [pp for pp in self._sizes("pp", range(2, _MAX_PP + 1), self.layers) if self._divides(pp, pp)]
        for devices, pp in product(self.device_counts, pp_sizes):
            dp, left_over = divmod(devices, layer.tp * layer.cp * pp)
            if left_over or dp % layer.dp or self.global_batch % (dp * micro_batch):
                continue
            accumulate, replicas = self.global_batch // (dp * micro_batch), dp * layer.cp
            if self.trainer.fills_pipeline and accumulate < pp:
                continue
            for shards, virtual_stages in product(self._shards(layer, replicas), self._virtual_stages(pp, accumulate)):
                yield Layout(
                    tp=layer.tp,
                    cp=layer.cp,
                    ep=layer.ep,
                    dp=dp,
                    pp=pp,
                    virtual_stages=virtual_stages,
                    accumulate=accumulate,
                    shard=shards.shard,
                    shard_group=shards.size if 1 < shards.size < replicas else None,
                )

    def _divides(self, pp: int, chunks: int) -> bool:
        """Whether the layers go into so many runs, where the embedding, the loss and one more may each fill a place."""
        if self.layers % chunks == 0:
            return True
        is_usual = self.trainer.sets_uneven_stages and pp in _POWERS_OF_TWO
        return is_usual and chunks < self.layers and -self.layers % chunks <= _MOST_EMPTY_PLACES

    def _sizes(self, axis: str, sizes: Sequence[int], most: int) -> list[int]:
        if axis not in self.trainer.axes:
            return [1]
        return [1, *(size for size in sizes if size <= most)]

    def _virtual_stages(self, pp: int, accumulate: int) -> list[int]:
        """None, and the most that divide a stage's layers."""
        if not self.trainer.interleaves or pp < self.trainer.least_interleaved_pp or accumulate % pp:
            return [1]
        dividing = [size for size in range(2, _MAX_VIRTUAL_STAGES + 1) if self._divides(pp, pp * size)]
        return [1, *dividing[-1:]]

    def _shards(self, layer: Layout, replicas: int) -> list[_Shards]:
        found = set()
        for shard in self.trainer.shards:
            size = min(replicas, self.node_devices // layer.tp) if shard == "hybrid" else replicas
            if shard == "none" or size <= 1:
                found.add(_Shards("none", 1))
            else:
                found.add(_Shards("fsdp" if shard == "hybrid" else shard, size))
        runnable = (each for each in found if self._can_shard(layer, replicas, each.size))
        return sorted(runnable, key=lambda each: (each.size, each.shard))

    def _can_shard(self, layer: Layout, replicas: int, shards: int) -> bool:
        """Whether the framework can divide the state of so many replicas into so many shards."""
        if self.trainer.shards_hold_cp_and_ep and (shards % layer.cp or shards * layer.tp % layer.ep):
            return False
        needs_shards = self.trainer.offload_needs_shards and self.job.runtime.training.offloads("optimizer")
        if needs_shards and replicas > 1 and shards == 1:
            return False
        return replicas % shards == 0

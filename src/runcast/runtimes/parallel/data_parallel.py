"""Data-parallel training: DDP's buckets, the ZeRO stages, FSDP and hybrid sharding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import ceil, gcd
from typing import NamedTuple

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Buffer, Graph, scaled_traffic
from runcast.runtimes.kernels import Collective, Exchange, MemoryBoundKernel
from runcast.runtimes.layout import SHARDS, Layout
from runcast.runtimes.repeated_blocks import block_of, handed_on_bytes, spans_of
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.trace import ITEM_BYTES

_BUCKET_BYTES = 25 * 2**20  # DistributedDataParallel's default

Timed = list[tuple[int, Collective]]


class _Holders(NamedTuple):
    """The devices that have the same parameter: `copies` groups, each of which divides it into `shards`."""

    shards: int
    copies: int
    stride: int

    def within(self, kind: Exchange, size_bytes: float) -> tuple[Collective, ...]:
        return (Collective(kind, ceil(size_bytes), self.shards, stride=self.stride),) * (self.shards > 1)

    def across(self, size_bytes: float) -> tuple[Collective, ...]:
        size, stride = ceil(size_bytes / self.shards), self.stride * self.shards
        return (Collective("all_reduce", size, self.copies, stride=stride),) * (self.copies > 1)


def _holders(layout: Layout, spread: int) -> _Holders:
    """`spread` replicas have divided an expert's layer among them already."""
    replicas = max(1, layout.replicas // spread)
    shards = gcd(replicas, layout.shard_group or replicas) if SHARDS[layout.shard] else 1
    return _Holders(shards, replicas // shards, layout.tp * spread)


def replicate(graph: Graph, context: Context) -> None:
    layout, framework, options = context.layout, context.training, context.trace.options
    if options.mode != "train" or (layout.replicas == 1 and not framework.always_fsdp):
        return
    stage, end, gradients = SHARDS[layout.shard], graph.backward_end(), graph.gradients()
    by_spread = {spread: _holders(layout, spread) for spread in {1, *graph.spread.values()}}
    holders = defaultdict(lambda: by_spread[1], {name: by_spread[spread] for name, spread in graph.spread.items()})
    # Mixed precision gathers the weights in the compute type, and keeps no casts.
    cast = ITEM_BYTES[options.compute_dtype] / 4 if options.autocast else 1

    def sent_share(gradient: Buffer) -> float:
        """The bytes that are exchanged, for each that is held."""
        if not framework.fp32_gradients:
            return gradient.narrowed * (cast if framework.fp32_gradients is False else 1)
        if framework.always_fsdp and not framework.master_weights:
            return 4 / ITEM_BYTES[options.storage_dtype]
        return 1

    summing: Exchange = "reduce_scatter" if framework.scatters_gradients or stage > 1 else "all_reduce"
    scattered: Timed = []
    reduced: Timed = []
    regathered: Timed = []
    for group in by_spread.values():
        own = [each for each in gradients if holders[each.name] is group]
        sizes = ((each.born, each.held_bytes * sent_share(each)) for each in own)
        for at, size in _buckets(sizes, end, overlapped=framework.overlaps_gradients):
            scattered += [(at, each) for each in group.within(summing, size)]
            reduced += [(at, each) for each in group.across(size)]
        if stage in (1, 2) and own:
            names = {each.name for each in own}
            trained = sum(each.held_bytes for each in graph.buffers if each.role == "weight" and each.name in names)
            graph.nodes[-1].collectives += group.within("all_gather", trained)
    if stage == 3 and framework.holds_frozen_inputs and options.lora_rank:
        _hold_inputs(graph)
    if stage == 3 or framework.always_fsdp:
        regathered = _gather_weights(graph, holders, cast, context)
    if stage == 3 and layout.pp > 1:  # a pipeline's micro-batches share one gather and one scatter
        stage = 1
    if stage == 3 and defers_reduction(layout, framework):
        # Whole gradients are summed over the passes, and each is freed when the last pass has scattered it.
        graph.buffers += [
            Buffer(each.held_bytes * each.narrowed * cast, "activation", -1, each.born) for each in gradients
        ]
        scattered, reduced = regathered, reduced + scattered
    else:
        scattered += regathered
    # Replicas that hold whole gradients exchange them only after the last pass.
    graph.background.append(Background(sorted(scattered, key=lambda each: each[0]), end, every_pass=stage >= 2))
    always_reduces = framework.always_fsdp and framework.sync_each_batch and layout.pp == 1
    graph.background.append(Background(sorted(reduced, key=lambda each: each[0]), end, every_pass=always_reduces))

    if framework.gradient_buckets and (not stage or graph.bucket_bytes):
        size = graph.bucket_bytes or ceil(sum(each.held_bytes for each in gradients))
        graph.buffers.append(Buffer(size, "gradient", -1, len(graph.nodes)))
    if stage:
        _divide_state(graph, holders, stage)


def defers_reduction(layout: Layout, framework: TrainingFacts) -> bool:
    """FSDP under `no_sync`."""
    return layout.shard == "fsdp" and layout.accumulate > 1 and layout.pp == 1 and not framework.sync_each_batch


def _buckets(gradients: Iterable[tuple[int, float]], end: int, *, overlapped: bool) -> Iterator[tuple[int, float]]:
    """(the position at which it is full, its bytes) for each bucket."""
    total, born = 0.0, 0
    for born, size in gradients:
        total += size
        if overlapped and total >= _BUCKET_BYTES:
            yield max(born, 0), total
            total = 0
    if total:
        yield max(born, 0) if overlapped else end, total


def _divide_state(graph: Graph, holders: dict[str, _Holders], stage: int) -> None:
    end, gradients = graph.backward_end(), graph.gradients()
    whole = sum(each.held_bytes for each in gradients) or 1
    share = sum(each.held_bytes / holders[each.name].shards for each in gradients) / whole
    for node in graph.nodes[end + 1 :]:
        node.kernels = scaled_traffic(node.kernels, share)
    for buffer in list(graph.buffers):
        if buffer.role == "gradient" and stage >= 2:
            at = max(buffer.born, 0)
            graph.buffers.append(Buffer(buffer.size_bytes * buffer.narrowed, "activation", at, at, share=buffer.share))
        if buffer.role == "optimizer" or (buffer.role == "gradient" and stage >= 2):
            buffer.share /= holders[buffer.name].shards
        elif buffer.born > end and buffer.role == "activation":
            buffer.share *= share


def _hold_inputs(graph: Graph) -> None:
    end = graph.backward_end()
    for span in spans_of(graph).values():
        if span.backward:
            graph.buffers.append(Buffer(2 * handed_on_bytes(graph, span), "activation", span.backward[1], end, 1, 1))


def _gather_weights(graph: Graph, holders: dict[str, _Holders], cast: float, context: Context) -> Timed:
    """Divide the weights, and gather one unit at a time, a unit ahead. Returns the backward pass's gathers.

    Each block is a unit. The weights outside them are the root's, which stays gathered. So does a pipeline's stage.
    """
    kept, framework = context.layout.pp > 1, context.training

    def unit_of(name: str) -> str:
        return block_of(name) or (name if framework.wraps_head_alone else "")

    sizes: dict[str, dict[_Holders, float]] = defaultdict(lambda: defaultdict(float))
    for index, source in graph.weights.items():
        buffer = graph.buffers[index]
        if index != source:
            buffer.size_bytes = 0
        elif (group := holders[buffer.name]).shards > 1 or (framework.always_fsdp and buffer.narrowed * cast < 1):
            sizes[unit_of(buffer.name)][group] += buffer.held_bytes * buffer.narrowed * cast
            buffer.share /= group.shards

    starts: dict[str, dict[str, int]] = {"forward": {}, "backward": {}}
    for at, node in enumerate(graph.nodes):
        for index in node.reads:
            if index in graph.weights and node.op.phase in starts:
                starts[node.op.phase].setdefault(unit_of(graph.buffers[graph.weights[index]].name), at)
    for unit in [unit for unit in starts["backward"] if not block_of(unit)]:
        del starts["backward"][unit]  # still gathered from the forward pass

    def gathers(phase: str) -> Timed:
        ahead = [min(starts[phase].values(), default=0), *starts[phase].values()]
        return [
            (at, each)
            for at, unit in zip(ahead, starts[phase], strict=False)
            for group, size in sizes[unit].items()
            for each in group.within("all_gather", size)
        ]

    if forward := gathers("forward"):
        graph.nodes[0].collectives += (forward[0][1],)
        graph.background.append(Background(forward[1:], graph.forward_end(), every_pass=not kept))
    gathered_bytes = {unit: sum(size.values()) for unit, size in sizes.items()}
    if kept:
        graph.buffers.append(Buffer(sum(gathered_bytes.values()), "weight", 0, graph.backward_end()))
        return []
    graph.buffers += _gathered(graph, gathered_bytes, starts)
    _cast_undivided(graph, sum(size for unit in sizes.values() for group, size in unit.items() if group.shards == 1))
    return gathers("backward")


def _cast_undivided(graph: Graph, narrow_bytes: float) -> None:
    """With no collective to do it, kernels narrow the weights twice a pass, and widen and average the gradients."""
    if not (size := ceil(narrow_bytes)):
        return
    narrowing = MemoryBoundKernel("elementwise", 2 * size, size, size // 2, name="_to_copy")
    widening = MemoryBoundKernel("elementwise", size, 2 * size, size // 2, name="_to_copy")
    averaging = MemoryBoundKernel("elementwise", 2 * size, 2 * size, size // 2, flops=size // 2, name="div")
    graph.nodes[0].before += (narrowing,)
    graph.nodes[graph.backward_end()].before += (narrowing, widening, averaging)


def _gathered(graph: Graph, unit_bytes: dict[str, float], starts: dict[str, dict[str, int]]) -> Iterator[Buffer]:
    """The whole weights that are held at a time. `starts` has where each unit is first read, in each direction."""
    end = graph.backward_end()
    two_blocks = sum(sorted(size for unit, size in unit_bytes.items() if block_of(unit))[-2:])
    if "" in unit_bytes:
        yield Buffer(unit_bytes[""] + two_blocks, "weight", 0, end)
        return
    blocks_start = min((at for unit, at in starts["forward"].items() if block_of(unit)), default=end)
    outer = {unit: at for unit, at in starts["forward"].items() if not block_of(unit)}
    blocks_end = min((at for at in outer.values() if at > blocks_start), default=graph.forward_end())
    blocks_again = min(starts["backward"].values(), default=end)
    yield Buffer(two_blocks, "weight", 0, blocks_end)
    blocks_done = max((span.backward[1] for span in spans_of(graph).values() if span.backward), default=end)
    yield Buffer(two_blocks, "weight", blocks_again, blocks_done)
    if blocks_done < end:  # the first block's gradients are still on their way
        yield Buffer(two_blocks / 2, "weight", blocks_done + 1, end)
    last_read = {
        graph.buffers[graph.weights[index]].name: at
        for at, node in enumerate(graph.nodes[: end + 1])
        for index in node.reads
        if index in graph.weights
    }
    for unit, at in outer.items():
        size, is_embedding = unit_bytes.get(unit, 0), at < blocks_start
        if is_embedding and last_read[unit] > blocks_start:  # tied to the head
            yield Buffer(size, "weight", at, end)
            continue
        yield Buffer(size, "weight", at, last_read[unit])
        if is_embedding and blocks_done < end:  # gathered for its backward pass, which does not read it
            yield Buffer(size, "weight", blocks_done + 1, end)

"""Data-parallel training: DDP's buckets, the ZeRO stages, FSDP and hybrid sharding."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

from runcast.runtimes.block_spans import handed_on_bytes, spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Buffer, Graph, scaled_traffic
from runcast.runtimes.parallel.sharding import (
    Holders,
    Sharding,
    buckets,
    cast_share,
    copies_into_buckets,
    gathered_share,
    holders_of,
    sent_share,
    sharding_of,
)
from runcast.runtimes.parallel.weight_gathering import Positioned, gather_weights


class _GradientSums(NamedTuple):
    among_shards: Positioned
    among_copies: Positioned


def replicate(graph: Graph, context: Context) -> None:
    layout, framework, options = context.layout, context.training, context.trace.options
    if framework.offload_parameters and not sharding_of(layout, framework).divides_weights:
        graph.notes.append('The weights stay on the device: offload_parameters needs shard "zero3" or "fsdp".')
    if options.mode != "train" or (layout.replicas == 1 and layout.shard == "none" and not framework.always_fsdp):
        return
    sharding, gradients = sharding_of(layout, framework), graph.gradients()
    by_spread = {spread: holders_of(layout, spread) for spread in {1, *graph.spread.values()}}
    holders = defaultdict(lambda: by_spread[1], {name: by_spread[spread] for name, spread in graph.spread.items()})

    sums = _GradientSums([], [])
    for group in by_spread.values():
        own = [each for each in gradients if holders[each.name] is group]
        _add_bucket_sums(sums, own, group, graph, context)
        if sharding.gathers_after_update and own:
            _gather_updated_weights(graph, {each.name for each in own}, group, context)

    if sharding.divides_weights and framework.holds_frozen_inputs and options.lora_rank:
        _hold_block_inputs(graph)
    backward_gathers: Positioned = []
    if sharding.divides_weights or framework.always_fsdp:
        backward_gathers = gather_weights(graph, holders, context)
    if sharding.defers_reduction:
        _hold_whole_gradients(graph, gradients, cast_share(options))
    _run_behind_backward_pass(graph, sums, backward_gathers, sharding)

    if copies_into_buckets(sharding, framework, widens_gradients=bool(graph.bucket_bytes)):
        size_bytes = graph.bucket_bytes or ceil(sum(each.held_bytes for each in gradients))
        graph.buffers.append(Buffer(size_bytes, "gradient", born=-1, freed=len(graph.nodes)))
    if sharding.divides_optimizer:
        _divide_state(graph, holders, sharding)


def _add_bucket_sums(
    sums: _GradientSums, gradients: list[Buffer], group: Holders, graph: Graph, context: Context
) -> None:
    options, framework = context.trace.options, context.training
    summing = sharding_of(context.layout, framework).summing
    sent = ((each.born, each.held_bytes * sent_share(options, framework, each.narrowed)) for each in gradients)
    for position, size_bytes in buckets(sent, graph.backward_end(), framework):
        sums.among_shards.extend((position, each) for each in group.among_shards(summing, size_bytes))
        sums.among_copies.extend((position, each) for each in group.among_copies(size_bytes))


def _gather_updated_weights(graph: Graph, names: set[str], group: Holders, context: Context) -> None:
    options, framework = context.trace.options, context.training
    size_bytes = sum(each.held_bytes for each in graph.buffers if each.role == "weight" and each.name in names)
    size_bytes *= gathered_share(options, framework) / cast_share(options)
    if not (framework.overlaps_weight_gathers and framework.overlap_gradients):
        graph.nodes[-1].collectives += group.among_shards("all_gather", size_bytes)
        return
    # They run behind a step's first micro-batch. The last one stands for it, since it too runs once in a step.
    count = ceil(size_bytes / framework.bucket_bytes)
    gathers = [(0, each) for each in group.among_shards("all_gather", size_bytes / count)] * count
    graph.background.append(Background(gathers, graph.forward_end(), every_micro_batch=False))


def _hold_block_inputs(graph: Graph) -> None:
    """Each block's input and its gradient stay until the backward pass ends."""
    end = graph.backward_end()
    for span in spans_of(graph).values():
        if span.backward:
            size_bytes = 2 * handed_on_bytes(graph, span)
            held = Buffer(size_bytes, "activation", born=span.backward.last, freed=end, batch_power=1, token_power=1)
            graph.buffers.append(held)


def _hold_whole_gradients(graph: Graph, gradients: list[Buffer], cast: float) -> None:
    """They are summed over the micro-batches, and each is freed when the last micro-batch has scattered it."""
    for gradient in gradients:
        size_bytes = gradient.held_bytes * gradient.narrowed * cast
        graph.buffers.append(Buffer(size_bytes, "activation", born=-1, freed=gradient.born))


def _run_behind_backward_pass(graph: Graph, sums: _GradientSums, gathers: Positioned, sharding: Sharding) -> None:
    """On two streams. Whole gradients are exchanged only in the last micro-batch."""
    if sharding.defers_reduction:
        first_stream, second_stream = gathers, sums.among_copies + sums.among_shards
    else:
        first_stream, second_stream = sums.among_shards + gathers, sums.among_copies
    for collectives, every_micro_batch in (
        (first_stream, sharding.divides_gradients),
        (second_stream, sharding.reduces_each_micro_batch),
    ):
        in_order = sorted(collectives, key=lambda each: each[0])
        graph.background.append(Background(in_order, graph.backward_end(), every_micro_batch=every_micro_batch))


def _divide_state(graph: Graph, holders: Mapping[str, Holders], sharding: Sharding) -> None:
    """Divides the optimizer's state and its update, and the gradients where the ZeRO stage does."""
    end, gradients = graph.backward_end(), graph.gradients()
    whole_bytes = sum(each.held_bytes for each in gradients) or 1
    updated_share = sum(each.held_bytes / holders[each.name].shards for each in gradients) / whole_bytes
    for node in graph.nodes[end + 1 :]:
        node.kernels = scaled_traffic(node.kernels, updated_share)
    for buffer in list(graph.buffers):
        if buffer.role == "optimizer":
            buffer.share /= holders[buffer.name].shards
        elif buffer.role == "gradient" and sharding.divides_gradients:
            born = max(buffer.born, 0)  # it is whole for that moment
            graph.buffers.append(
                Buffer(buffer.size_bytes * buffer.narrowed, "activation", born, born, share=buffer.share)
            )
            buffer.share /= holders[buffer.name].shards
            buffer.on_host = sharding.offloads_gradients
        elif buffer.role == "activation" and buffer.born > end:
            buffer.share *= updated_share

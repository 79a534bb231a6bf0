"""The steps of a model that no engine's decode step stands for, from its own traces at a few lengths and batches."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, log
from typing import NamedTuple

import numpy as np

from runcast.jobs.serving.step_table import Chunk, along
from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.runtimes.layout import Layout
from runcast.runtimes.step_shape import place
from runcast.sources.rescaling import RescalingSource
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.step.step import Step
from runcast.trace.trace import Trace

_LENGTH_RATIO = 2.5  # between two traced lengths, at which a straight line is within about 3% of attention's curve
_MOST_LENGTHS = 6
_SHORTEST_TRACED = 16


def has_encoder(trace: Trace) -> bool:
    return any(op.phase == "encode" for op in trace.segments[0].ops)


def has_traced_steps(trace: Trace) -> bool:
    return trace.options.mode != "generate" or has_encoder(trace)


def takes_text(trace: Trace) -> bool:
    """Whether a request's input is tokens, and not an image or a sound."""
    inputs = (op for op in trace.segments[0].ops if op.phase == "encode" or not has_encoder(trace))
    first = next((op.call.name for op in inputs if op.call.name in ("embedding", "convolution")), None)
    return bool(trace.options.lengths) and first != "convolution"


def encoded_positions(trace: Trace) -> int:
    """The length of what an encoder hands to its decoder."""
    ops = (op for op in reversed(trace.segments[0].ops) if op.phase == "encode")
    shapes = (output.shape for op in ops for output in op.call.outputs[:1] if len(output.shape) == 3)
    return next((shape[1] for shape in shapes), 1)


def lengths_between(shortest: int, longest: int) -> list[int]:
    shortest = min(max(shortest, _SHORTEST_TRACED), longest)
    count = min(ceil(log(longest / shortest, _LENGTH_RATIO)) + 1, _MOST_LENGTHS)
    return sorted({round(each) for each in np.geomspace(shortest, longest, count).tolist()} | {longest})


class Batches(NamedTuple):
    """Of requests of one length. A model that does not decode has all its time under `prefill`."""

    sizes: list[int]
    prefill: list[float]
    decode: list[float]  # of one step
    largest: Step  # that fits
    is_cut: bool  # by the device's memory


def priced_batches(job: Job, most: int) -> Batches:
    """From 1 to `most`, or to the largest that fits. A batch of 1 is there even if it does not."""
    one_replica = replace(job, source=RescalingSource(job.source, job.workload), layout=Layout(tp=job.layout.tp))
    sizes, steps, is_cut = [], [], False
    for size in sorted({*(2**power for power in range(most.bit_length())), most}):
        step = price(one_replica.changed(batch=size).without_model())
        is_cut = not fits(step)
        if not is_cut or size == 1:
            sizes.append(size)
            steps.append(step)
        if is_cut:
            break
    if job.workload.mode != "generate":
        return Batches(sizes, [step.seconds() for step in steps], [0.0] * len(sizes), steps[-1], is_cut)
    decode_steps = max((job.trace.options.new_tokens or 1) - 1, 1)
    prefill, decode = ([step.seconds(phase) for step in steps] for phase in ("prefill", "decode"))
    return Batches(sizes, prefill, [seconds / decode_steps for seconds in decode], steps[-1], is_cut)


def fits(step: Step) -> bool:
    share = step.job.server.gpu_memory_utilization or 1
    return ALLOCATOR.needed_bytes(step.memory) <= share * step.job.device.memory_bytes


class TracedSteps:
    """Straight lines between the entries, in the batch and in the length."""

    def __init__(self, lengths: Sequence[int], batches: Sequence[Batches], answer_tokens: int, *, pads: bool) -> None:
        self._lengths, self._batches = lengths, batches
        self._answer_tokens, self._pads = answer_tokens, pads

    def seconds(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        seconds = 0.0
        if decoding:
            seconds += self._between("decode", decoding, context - self._answer_tokens / 2)
        if chunks and self._pads:
            seconds += self._between("prefill", len(chunks), max(chunks)[0])
        elif chunks:  # the equal requests that have as many tokens, and as many pairs of them for attention
            tokens = sum(length for length, _ in chunks)
            length = sum(length * length for length, _ in chunks) / tokens
            seconds += self._between("prefill", tokens / length, length)
        return seconds

    def _between(self, phase: str, batch: float, length: float) -> float:
        def at_batch(batches: Batches) -> float:
            seconds: list[float] = getattr(batches, phase)
            return along(batches.sizes, seconds, batch) if len(seconds) > 1 else seconds[0] * batch

        if len(self._lengths) == 1:
            return at_batch(self._batches[0])
        at, part = place(self._lengths, min(max(length, self._lengths[0]), self._lengths[-1]))
        return (1 - part) * at_batch(self._batches[at]) + part * at_batch(self._batches[at + 1])

"""Lower a serving engine's steps of any shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from runcast.runtimes.graph import scaled_traffic
from runcast.runtimes.kernels import DTYPE_BYTES, Collective, Convolution, Kernel, Matmul, MemoryBoundKernel, Recurrent
from runcast.runtimes.lower import Lowered
from runcast.runtimes.routed_experts import ExpertLayer, mixture_of, routed_kernels
from runcast.runtimes.schedule import EngineStep, HostWork, KernelIndex, Schedule
from runcast.runtimes.served_attention import attention_launches
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.serving_facts import ExpertsLibraries
from runcast.runtimes.step_shape import (
    DENSE_PARTS,
    MODEL_PARTS,
    Decodes,
    StepShape,
    dense_work,
    sizes_around,
)

_LONG_CONTEXT = 2**16  # at which sparse attention chooses its keys


class _Launch(NamedTuple):
    kernel: int
    runs: float  # in each of its modules
    modules: Sequence[str]


@lru_cache(maxsize=32)
def lower_steps(serving: Serving, shapes: tuple[StepShape, ...], before: Lowered | None = None) -> Lowered:
    """A schedule for each shape, after those of `before`. Their memory is set aside when the engine starts."""
    model = serving.model
    index = KernelIndex(model.modules)
    schedules: list[Schedule] = []
    if before:
        index.numbers(before.kernels)
        schedules += before.schedules
    schedules += map(_StepLowering(serving, index).schedule, shapes)
    return Lowered(model.target, tuple(index.kernels), tuple(schedules), (), model.notes)


def eager_launches(serving: Serving) -> list[tuple[Kernel, int]]:
    """What the host launches, and how often, in a step that no graph replays."""
    launches = [each for part in DENSE_PARTS for each in _dense_kernels(serving, part, 1)]
    one_request = StepShape(decodes=(Decodes(1, _LONG_CONTEXT),))
    launches += [(each.kernel, each.modules) for each in attention_launches(serving, one_request)]
    return [(kernel, len(modules)) for kernel, modules in launches]


def _dense_kernels(serving: Serving, part: str, rows: int) -> Iterator[tuple[Kernel, Sequence[str]]]:
    """The kernels of one of `DENSE_PARTS` for that many rows, each with the modules that run it."""
    model, layout, mixture = serving.model, serving.layout, mixture_of(serving.model)
    for launch, modules in mixture.other_launches.items():
        if launch.part == part:
            yield _with_rows(launch.kernel, rows / model.rows), modules
    if part == "experts":
        for layer, modules in mixture.layers.items():
            for kernel in routed_kernels(_in_library(layer, serving.experts_libraries), rows, layout):
                yield kernel, modules
    if part == "tokens" and layout.pp > 1:
        yield Collective("send", round(model.hidden_bytes * rows), 2, stride=layout.tp), [""] * (layout.pp - 1)


def _in_library(layer: ExpertLayer, libraries: ExpertsLibraries) -> ExpertLayer:
    kernel = layer.kernel
    if kernel.dtype == "fp8" and kernel.scaling == "block":
        return layer._replace(kernel=replace(kernel, library=libraries.fp8_block))
    if kernel.dtype not in ("bf16", "fp16"):
        return layer
    if kernel.weight_dtype is None:
        kernel = replace(kernel, library=libraries.half_precision)
    elif kernel.weight_dtype == "mxfp4" and libraries.mxfp4 == "marlin":  # which takes it as any 4-bit weights
        kernel = replace(kernel, weight_dtype="fp4", weight_size=DTYPE_BYTES["mxfp4"] / DTYPE_BYTES["fp4"])
    return layer._replace(kernel=kernel)


class _StepLowering:
    """What the steps of one lowering share."""

    def __init__(self, serving: Serving, index: KernelIndex) -> None:
        self.serving, self.model, self.index = serving, serving.model, index
        self._dense = cache(self._dense_part)

    def schedule(self, shape: StepShape) -> Schedule:
        launches = list(self._step(shape))
        runs = np.array([each.runs for each in launches], float)
        sizes = np.array([len(each.modules) for each in launches], np.int64)
        if shape.parts == MODEL_PARTS:  # a whole step says which module takes its time
            which = np.repeat(np.arange(len(launches)), sizes)
            modules = [self.index.modules[module] for each in launches for module in each.modules]
        else:
            which, runs = np.arange(len(launches)), runs * sizes
            modules = [self.index.modules[""]] * len(launches)
        size = len(which)
        decode_tokens = sum(each.requests * each.context for each in shape.decodes)
        engine_step = EngineStep(
            runs=runs[which],
            tokens=shape.num_decodes * (1 + self.serving.drafts) + shape.prefill_tokens,
            requests=shape.num_decodes + shape.num_prompts,
            context=decode_tokens / (shape.num_decodes or 1),
            has_prompts=bool(shape.prefills),
        )
        return Schedule(
            phase="prefill" if shape.prefills else "decode",
            repeats=shape.repeats,
            segment=0,
            kernel=np.array([each.kernel for each in launches], np.int32)[which],
            op=np.zeros(size, np.int32),
            module=np.array(modules, np.int32),
            part=np.zeros(size, np.int32),
            host_work=np.zeros((len(HostWork._fields), size), np.int32),
            waits=np.arange(size)[-1:],
            engine_step=engine_step,
        )

    def _step(self, shape: StepShape) -> Iterator[_Launch]:
        work = dense_work(
            shape.num_decodes, shape.num_prompts, shape.prefill_tokens, self.serving.drafting, shape.balance
        )
        for part, rows, count in work:
            if part in shape.parts:
                for size, share in sizes_around(rows):
                    yield from (each._replace(runs=each.runs * count * share) for each in self._dense(part, size))
        if "attention" in shape.parts:
            for kernel, runs, modules in attention_launches(self.serving, shape):
                yield _Launch(self.index.number(kernel), runs, modules)
            if self.serving.copies_cache and shape.decodes:
                yield _Launch(self.index.number(self._cache_copy(shape)), 1, [""])

    def _dense_part(self, part: str, rows: int) -> list[_Launch]:
        return [
            _Launch(self.index.number(kernel), 1, modules)
            for kernel, modules in _dense_kernels(self.serving, part, rows)
        ]

    def _cache_copy(self, shape: StepShape) -> MemoryBoundKernel:
        token_bytes = sum(block.cached_bytes(self.serving.cache_share) for block in self.model.blocks)
        size_bytes = round(token_bytes * sum(each.requests * each.context for each in shape.decodes))
        return MemoryBoundKernel("concat", size_bytes, size_bytes, size_bytes // 2, "fp16", name="cat")


def _with_rows(kernel: Kernel, scale: float) -> Kernel:
    """The kernel for `scale` times as many rows."""
    if isinstance(kernel, MemoryBoundKernel):
        return scaled_traffic((kernel,), scale)[0]
    if isinstance(kernel, Collective):
        return replace(kernel, size_bytes=ceil(kernel.size_bytes * scale))
    # A product of two activations has a batch entry for each request, where a linear layer has a row.
    if isinstance(kernel, Matmul):
        grows_by_rows = kernel.batch == 1 or kernel.m > 1 or scale >= 1
        if grows_by_rows and kernel.m * scale >= 1 - 1e-9:
            return replace(kernel, m=round(kernel.m * scale))
    assert isinstance(kernel, Matmul | Convolution | Recurrent)
    return replace(kernel, batch=ceil(kernel.batch * scale))

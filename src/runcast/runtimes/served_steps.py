"""Lower a serving engine's steps of any shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from runcast.runtimes.graph import scaled_traffic
from runcast.runtimes.kernels import Collective, Convolution, Kernel, Matmul, MemoryBoundKernel, Recurrent
from runcast.runtimes.lower import Lowered
from runcast.runtimes.routed_experts import routed_product
from runcast.runtimes.schedule import EngineStep, HostWork, KernelIndex, Schedule
from runcast.runtimes.served_attention import attention_launches
from runcast.runtimes.served_model import ServedKernel
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.step_shape import KV_TRANSFER, MODEL_PARTS, StepShape, dense_work, sizes_around

# An engine's own kernels differ from PyTorch's by a fitted factor for each of these kinds.
DENSE_KINDS = (
    *("linear", "fp8_linear", "fp4_linear", "experts", "fp8_experts", "fp4_experts"),
    *("unpacking", "stream", "link"),
)
KINDS = (*DENSE_KINDS, "attention.decode", "attention.padded", "attention.prefill", "attention.sinks", KV_TRANSFER)


class _Launch(NamedTuple):
    kernel: int
    one_row_kernel: int
    kind: int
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
    launches = [(launch.kernel, len(modules)) for launch, modules in _dense_launches(serving)]
    return launches + [(layer.decode, len(modules)) for layer, modules in serving.model.attention.items()]


def _dense_launches(serving: Serving) -> Iterator[tuple[ServedKernel, Sequence[str]]]:
    """The model's own, those between the stages of a pipeline, and those round the experts that replicas share."""
    model, layout = serving.model, serving.layout
    yield from model.launches.items()
    hidden_bytes, replicas = round(model.hidden_bytes * model.rows), layout.dp_attention_size
    if layout.pp > 1:
        yield ServedKernel(Collective("send", hidden_bytes, 2, stride=layout.tp), "tokens"), [""] * (layout.pp - 1)
    if replicas > 1:
        gather = Collective("all_gather", hidden_bytes * replicas, replicas, stride=layout.tp * layout.pp)
        expert_layers = sum(1 for block in model.blocks if block.experts_bytes)
        yield ServedKernel(gather, "tokens"), [""] * (2 * expert_layers)


class _StepLowering:
    """What the steps of one lowering share."""

    def __init__(self, serving: Serving, index: KernelIndex) -> None:
        self.serving, self.model, self.index = serving, serving.model, index
        self._launches = list(_dense_launches(serving))
        self._dense = cache(self._dense_part)
        self._one_row = cache(lambda kernel: index.number(with_rows(kernel, 1 / self.model.rows)))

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
            kind=np.array([each.kind for each in launches], np.int32)[which],
            one_row_kernel=np.array([each.one_row_kernel for each in launches], np.int32)[which],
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
        drafting = self.serving.drafting
        for part, rows, count in dense_work(shape.num_decodes, shape.num_prompts, shape.prefill_tokens, drafting):
            if part in shape.parts:
                for size, share in sizes_around(rows):
                    yield from (each._replace(runs=each.runs * count * share) for each in self._dense(part, size))
        if "attention" in shape.parts:
            for kernel, kind, count, modules in attention_launches(self.serving, shape):
                number = self.index.number(kernel)
                yield _Launch(number, number, KINDS.index(kind), count, modules)
        if KV_TRANSFER in shape.parts:
            number = self.index.number(self._kv_transfer(shape.prefill_tokens))
            yield _Launch(number, number, KINDS.index(KV_TRANSFER), 1, [""])

    def _dense_part(self, part: str, rows: int) -> list[_Launch]:
        launches = []
        for launch, modules in self._launches:
            if launch.part != part:
                continue
            kind = KINDS.index(dense_kind(launch.kernel, routed=bool(launch.routed)))
            if launch.routed:
                assert isinstance(launch.kernel, Matmul)
                chosen = launch.routed.m / self.model.rows
                product, runs = routed_product(launch.kernel, launch.routed, chosen, rows, self.serving.layout)
                one_row = self.index.number(replace(product, m=1))
                launches.append(_Launch(self.index.number(product), one_row, kind, runs, modules))
            else:
                number = self.index.number(with_rows(launch.kernel, rows / self.model.rows))
                launches.append(_Launch(number, self._one_row(launch.kernel), kind, 1, modules))
        return launches

    def _kv_transfer(self, tokens: float) -> Collective:
        layout = self.serving.layout
        token_bytes = sum(block.token_bytes for block in self.model.blocks) * self.serving.cache_share
        size_bytes = round((tokens * token_bytes + self.model.state_bytes) / layout.pp)
        return Collective("send", size_bytes, 2, stride=layout.tp * layout.pp)


def dense_kind(kernel: Kernel, *, routed: bool) -> str:
    """One of `DENSE_KINDS`."""
    if not isinstance(kernel, Matmul):
        return "link" if isinstance(kernel, Collective) else "stream"
    is_narrow = kernel.dtype in ("fp8", "fp4")
    if kernel.weight_dtype and not is_narrow:
        return "unpacking"
    if routed and kernel.weight_dtype == "mxfp4":
        return "fp4_experts"
    layer = "experts" if routed else "linear"
    return f"{kernel.dtype}_{layer}" if is_narrow else layer


def with_rows(kernel: Kernel, scale: float) -> Kernel:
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

"""The kernels that llama.cpp or MLX launches in a step of any shape, on the GPU and on its host."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from runcast.runtimes.kernels import Attention, Collective, Kernel, MemoryBoundKernel, Scan, StoredMatmul
from runcast.runtimes.local.formats import stored_bytes
from runcast.runtimes.local.layer_graph import OFFLOAD_TOKENS
from runcast.runtimes.local.model import Layer, LayerAttention, LocalModel, is_routed
from runcast.runtimes.local.placement import Placement, placement
from runcast.runtimes.local.setup import LocalSetup
from runcast.runtimes.lower import Lowered
from runcast.runtimes.schedule import EngineStep, HostWork, KernelIndex, Schedule
from runcast.runtimes.step_shape import StepShape
from runcast.runtimes.target import Target
from runcast.trace.stored_weights import StoredTensor

PARTS = ("dense", "experts", "attention", "scans", "head", "transfers")  # what a step's time is told by

_ACTIVATION_BYTES = 4
# The operators of a layer besides its products, norms and biases, as llama.cpp's graphs have them.
_RESIDUAL_OPERATORS = 3  # two sums and the activation
_ATTENTION_OPERATORS = 4  # rotating queries and keys, and storing keys and values
_UNFUSED_OPERATORS = 3
_ROUTING_OPERATORS = 8  # choosing experts, and weighting and adding up their results
_SCAN_OPERATORS = 14  # fetching and storing both states, the convolution, and the gates


class _Launch(NamedTuple):
    kernel: Kernel
    part: str
    on_host: bool = False


class _PlacedLayer(NamedTuple):
    """All that a layer's kernels depend on, so that equal layers are lowered once."""

    layer: Layer
    on_host: bool
    experts_on_host: bool


def lower_local(model: LocalModel, setup: LocalSetup, shapes: Sequence[StepShape], target: Target) -> Lowered:
    """A schedule for each shape. Their memory is set aside when the engine starts, and `buffers_of` gives it."""
    index, placed = KernelIndex(PARTS), placement(model, setup)
    layers = Counter(map(_PlacedLayer, _unnumbered(model), map(_is_host, placed.layers), map(_is_host, placed.experts)))
    schedules = tuple(_schedule(_Step(model, setup, shape).launches(layers, placed), shape, index) for shape in shapes)
    return Lowered(target, tuple(index.kernels), schedules, (), model.notes, tuple(index.on_host.values()))


def _is_host(gpu: int | None) -> bool:
    return gpu is None


@lru_cache(maxsize=64)
def _unnumbered(model: LocalModel) -> list[Layer]:
    """The layers without the numbers in their tensors' names."""
    return [
        Layer(
            tuple(tensor._replace(name=tensor.name.split(".", 2)[-1]) for tensor in layer.tensors),
            layer.attention,
            layer.scan,
        )
        for layer in model.layers
    ]


def _schedule(launches: Counter[_Launch], shape: StepShape, index: KernelIndex) -> Schedule:
    size = len(launches)
    return Schedule(
        phase="prefill" if shape.prefills else "decode",
        repeats=shape.repeats,
        segment=0,
        kernel=np.array([index.number(each.kernel, on_host=each.on_host) for each in launches], np.int32),
        op=np.zeros(size, np.int32),
        module=np.array([index.modules[each.part] for each in launches], np.int32),
        part=np.zeros(size, np.int32),
        host_work=np.zeros((len(HostWork._fields), size), np.int32),
        waits=np.arange(size)[-1:],
        engine_step=EngineStep(
            runs=np.array(list(launches.values()), float),
            tokens=shape.num_decodes + shape.prefill_tokens,
            requests=shape.num_decodes + shape.num_prompts,
            context=0,
            has_prompts=bool(shape.prefills),
        ),
    )


class _Step:
    def __init__(self, model: LocalModel, setup: LocalSetup, shape: StepShape) -> None:
        self.model, self.setup, self.shape = model, setup, shape
        self.tokens = round(shape.num_decodes + shape.prefill_tokens)
        # For each group of sequences: how many, their tokens in this step, and their context with those.
        self.requests = (
            *((each.requests, 1, each.context) for each in shape.decodes),
            *((each.requests, each.tokens, each.computed + each.tokens) for each in shape.prefills),
        )
        self.sequences = sum(count for count, _, _ in self.requests)
        self.offloads = setup.gpus > 0 and self.tokens >= OFFLOAD_TOKENS

    def launches(self, layers: Counter[_PlacedLayer], placed: Placement) -> Counter[_Launch]:
        launches: Counter[_Launch] = Counter()
        for layer, count in layers.items():
            for launch, runs in self._layer(layer):
                launches[launch] += count * runs
        if "logits" in self.shape.parts:
            head_on_host = placed.output is None and self.setup.gpus > 0 and self.sequences < OFFLOAD_TOKENS
            for tensor in filter(_is_multiplied, self.model.outputs):
                launches[_Launch(self._product(tensor, self.sequences), "head", head_on_host)] += 1
        launches[_Launch(MemoryBoundKernel("random", 0, 0, 0, name="step"), "head")] += 1
        if crossings := self._crossings(placed):
            size_bytes = self.tokens * self.model.hidden_size * _ACTIVATION_BYTES
            launches[_Launch(Collective("send", size_bytes, 2), "transfers")] += crossings
        return launches

    def _stays(self, is_hosts: bool) -> bool:
        """Whether work on the host's weights runs on a second device. With no GPU, the CPU is the only one."""
        return is_hosts and self.setup.gpus > 0 and not self.offloads

    def _layer(self, placed: _PlacedLayer) -> Iterator[tuple[_Launch, int]]:
        layer, on_host = placed.layer, self._stays(placed.on_host)
        operators = _RESIDUAL_OPERATORS
        for tensor in layer.tensors:
            if not _is_multiplied(tensor):
                operators += 1
                continue
            is_hosts = placed.experts_on_host if is_routed(tensor) else placed.on_host
            is_uploaded = is_hosts and self.offloads and not self.setup.is_unified
            kernel = self._product(tensor, self.tokens, is_uploaded=is_uploaded)
            yield _Launch(kernel, "experts" if is_routed(tensor) else "dense", self._stays(is_hosts)), 1
        if layer.has_experts:
            operators += _ROUTING_OPERATORS
        if layer.attention:
            operators += _ATTENTION_OPERATORS + (0 if self.setup.flash_attention else _UNFUSED_OPERATORS)
            attention = self._attention(layer.attention)
            yield _Launch(attention, "attention", on_host), 1
            if placed.on_host and self.offloads and not self.setup.is_unified:
                cached = sum(count * keys for count, _, keys in self.requests) * attention.kv_heads
                yield _Launch(Collective("offload", round(cached * attention.key_bytes), 1), "transfers"), 1
        if layer.scan:
            operators += _SCAN_OPERATORS
            yield from ((_Launch(scan, "scans", on_host), 1) for scan in self._scans(layer.scan))
        elements = self.tokens * self.model.hidden_size
        size_bytes = elements * _ACTIVATION_BYTES
        small = MemoryBoundKernel("elementwise", size_bytes, size_bytes, elements, row_length=self.model.hidden_size)
        yield _Launch(small, "dense", on_host), operators

    def _product(self, tensor: StoredTensor, tokens: int, *, is_uploaded: bool = False) -> StoredMatmul:
        inputs, experts = tensor.shape[-1], tensor.shape[0] if is_routed(tensor) else 1
        return StoredMatmul(
            tokens=tokens,
            outputs=tensor.elements // inputs // experts,
            inputs=inputs,
            format=tensor.format,
            size_bytes=tensor.size_bytes,
            experts=experts,
            chosen=min(self.model.experts_per_token, experts) if experts > 1 else 1,
            is_uploaded=is_uploaded,
        )

    def _attention(self, layer: LayerAttention) -> Attention:
        cached = layer.key_dim if layer.is_latent else layer.key_dim + layer.value_dim
        return Attention(
            requests=self.requests,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=(layer.key_dim + layer.value_dim) // 2,
            dtype=self.setup.cache_type,
            causal=True,
            window=layer.window,
            key_bytes=stored_bytes(cached * layer.kv_heads, self.setup.cache_type) / layer.kv_heads,
            library="" if self.setup.flash_attention else "unfused",
        )

    def _scans(self, scan: Scan) -> Iterator[Scan]:
        for count, tokens, _ in self.requests:
            yield Scan(scan.rule, count, tokens, scan.heads, scan.key_heads, scan.key_dim, scan.value_dim, "fp32")

    def _crossings(self, placed: Placement) -> int:
        """How often the activations go from one device to another."""
        if not self.setup.gpus:
            return 0
        devices: list[int | None] = []
        for gpu, experts_gpu in zip(placed.layers, placed.experts, strict=True):
            devices += [gpu, experts_gpu, gpu]
        return sum(before != after for before, after in pairwise([*devices, placed.output]))


def _is_multiplied(tensor: StoredTensor) -> bool:
    """The other tensors are a norm's weights, a bias, or a short convolution's taps."""
    is_matrix = len(tensor.shape) >= 2 and min(tensor.shape[-2:]) > 1
    return is_matrix and not tensor.name.endswith(".bias") and "conv" not in tensor.name

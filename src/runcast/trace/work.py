"""What one call computes and moves."""

from dataclasses import dataclass
from math import prod
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Product:
    """`batch` independent products of [m, k] by [k, n]."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def macs(self) -> int:
        return self.batch * self.m * self.n * self.k


@dataclass(frozen=True, slots=True)
class GroupedProduct:
    """One product whose `split` axis (m, n or k) is divided among `groups` experts in a data-dependent way."""

    groups: int
    split: str
    m: int
    n: int
    k: int

    @property
    def macs(self) -> int:
        return self.m * self.n * self.k


@dataclass(frozen=True, slots=True)
class ConvolutionPass:
    """`which` is forward, input_gradient or weight_gradient, and the shapes are always the forward pass's.

    A transposed convolution is given as the input gradient of its mirror image, and the other way round.
    """

    batch: int
    in_channels: int
    out_channels: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    groups: int
    which: str = "forward"

    @property
    def macs(self) -> int:
        per_output = self.in_channels // self.groups * prod(self.window)
        return self.batch * prod(self.out_size) * self.out_channels * per_output


@dataclass(frozen=True, slots=True)
class AttentionPass:
    """Dense, whatever the mask. Backward is the four products that gradients need, not a fused kernel's recompute."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    gradients: tuple[bool, bool, bool] | None = None  # backward: whether query, key and value get one

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def macs(self) -> int:
        if self.gradients is None:
            return self.scores * (self.head_dim + self.value_dim)
        query, key, value = self.gradients
        macs_per_score = 0
        if query or key:  # the scores' own gradient
            macs_per_score += self.value_dim
        if query:
            macs_per_score += self.head_dim
        if key:
            macs_per_score += self.head_dim
        if value:
            macs_per_score += self.value_dim
        return self.scores * macs_per_score


@dataclass(frozen=True, slots=True)
class RecurrentPass:
    """One layer and direction. `tokens` is below steps * batch for packed sequences."""

    batch: int
    steps: int
    tokens: int
    input_size: int
    hidden_size: int
    gates: int
    macs: int
    backward: bool = False


Part: TypeAlias = Product | GroupedProduct | ConvolutionPass | AttentionPass | RecurrentPass

FAMILIES = (
    *("matmul", "convolution", "attention", "recurrent"),  # these have parts
    *("elementwise", "copy", "concat", "fill", "reduce", "softmax", "layer_norm", "batch_norm", "pool", "index"),
    *("random", "sort", "transform", "optimizer"),
    "sync",  # the host waits for a value from the device
    "collective",  # an exchange with other devices, or with the host
    "allocate",  # launches nothing
    "custom",  # counted by the user's formula
    "unknown",
)


@dataclass(frozen=True, slots=True)
class Count:
    """What a formula returns. Bytes default to every input read once and every output written once."""

    flops: int = 0  # arithmetic outside the parts
    parts: tuple[Part, ...] = ()
    read_bytes: int | None = None
    written_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Work:
    family: str
    macs: int
    flops: int  # twice the MACs plus the remaining arithmetic
    read_bytes: int
    written_bytes: int
    parts: tuple[Part, ...] = ()

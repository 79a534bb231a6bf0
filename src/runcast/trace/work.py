"""What one call computes and moves."""

from dataclasses import dataclass
from math import ceil, prod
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


@dataclass(frozen=True, slots=True)
class ScanPass:
    """Linear attention or a state-space layer. Each head keeps a state of `key_dim` by `value_dim`."""

    rule: str  # mamba, mamba2, gated_delta or kda
    batch: int
    tokens: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    backward: bool = False

    @property
    def state_elements(self) -> int:
        return self.batch * self.heads * self.key_dim * self.value_dim

    @property
    def macs(self) -> int:
        """A token adds to the state and reads it. The delta rule first reads what the state has for the key."""
        products = 2 if self.rule.startswith("mamba") else 3
        return products * self.tokens * self.state_elements * (2 if self.backward else 1)

    def spelled_out_elements(self, chunk_tokens: int) -> int:
        """Of the states and the scores within chunks that plain torch code makes. Mamba's has a state per token."""
        if self.rule == "mamba" or self.tokens == 1:
            return self.tokens * self.state_elements
        scores = self.batch * self.heads * chunk_tokens**2 * (self.key_dim if self.rule == "kda" else 1)
        return ceil(self.tokens / chunk_tokens) * (self.state_elements + scores)


Part: TypeAlias = Product | GroupedProduct | ConvolutionPass | AttentionPass | RecurrentPass | ScanPass

FAMILIES = (
    *("matmul", "convolution", "attention", "recurrent", "scan"),  # these have parts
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

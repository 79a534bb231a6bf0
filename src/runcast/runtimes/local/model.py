"""A model as llama.cpp or MLX holds it: its stored tensors, and what each layer keeps of a sequence."""

from dataclasses import dataclass
from functools import cached_property

from runcast.runtimes.kernels import Scan
from runcast.trace.stored_weights import StoredTensor


@dataclass(frozen=True)
class LayerAttention:
    """As the engine runs it. Latent attention has one key head, whose values are the first `value_dim` of its keys."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0  # the most keys that a query reads; 0: all
    is_latent: bool = False
    has_own_cache: bool = True  # some layers read an earlier one's
    plain_key_dim: int = 0  # in latent attention, of a head's query before it is absorbed, without its rotary part


@dataclass(frozen=True)
class Layer:
    tensors: tuple[StoredTensor, ...]
    attention: LayerAttention | None = None
    scan: Scan | None = None  # of one token of one sequence
    state_elements: int = 0  # that each sequence keeps whatever its length, with those of a short convolution

    @cached_property
    def has_experts(self) -> bool:
        return any(map(is_routed, self.tensors))


@dataclass(frozen=True, eq=False)
class LocalModel:
    name: str
    engine: str  # "llama.cpp" or "mlx"
    quantize: str  # the usual spelling of its mix of types
    layers: tuple[Layer, ...]
    inputs: tuple[StoredTensor, ...]  # tables of which a token reads one row
    outputs: tuple[StoredTensor, ...]  # the last norm and the head, and whatever else is in no layer
    ties_head: bool  # the head among `outputs` is the embedding among `inputs`, and the file has it once
    hidden_size: int
    vocabulary: int
    experts_per_token: int  # 0 for a dense model
    max_context: int | None
    file_bytes: int
    notes: tuple[str, ...] = ()


def is_routed(tensor: StoredTensor) -> bool:
    """Whether it belongs to routed experts, of which a token reads `experts_per_token`."""
    return "_exps" in tensor.name

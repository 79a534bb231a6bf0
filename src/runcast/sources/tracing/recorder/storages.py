"""The memory behind tensors: when it appears, when it goes and what it is for."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from runcast.sources.tracing.recorder.axes import BATCH, TOKENS, Stamp
from runcast.trace.trace import Storage

_DTYPE_NAMES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "bcomplex32": "complex32"}
_IS_META: Callable[[torch.Tensor], bool] = vars(torch._C.TensorBase)["is_meta"].__get__
_PLAIN_DTYPES = ("bool", "int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")


def dtype_name(dtype: torch.dtype) -> str:
    """Quantised and packed types go by the size of what holds them."""
    name = str(dtype).removeprefix("torch.")
    if name in _DTYPE_NAMES or name in _PLAIN_DTYPES or name.startswith("complex"):
        return _DTYPE_NAMES.get(name, name)
    return "fp8" if name.startswith("float8") else f"int{8 * dtype.itemsize}"


def on_meta(tensor: torch.Tensor) -> bool:
    """The truth, also where a script's tensors say that they are on a GPU."""
    if not torch._C._has_torch_function_unary(tensor):
        return _IS_META(tensor)
    with torch._C.DisableTorchFunction():
        return _IS_META(tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a distributed tensor, without any subclass that only wraps it."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    alike = (each for each in _wrapped(tensor) if (each.shape, each.dtype) == (tensor.shape, tensor.dtype))
    return next(alike, tensor)


def _wrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold a subclass's values, such as codes and their scales. Its own storage holds nothing."""
    if not hasattr(tensor, "__tensor_flatten__"):  # calling it may read values
        return []
    return [each for each in vars(tensor).values() if isinstance(each, torch.Tensor)]


@dataclass(slots=True, eq=False)
class Allocation:
    """One storage, while it is being traced."""

    size_bytes: int
    dtype: torch.dtype
    role: str
    born: int
    freed: int | None = None
    name: str = ""
    stamps: tuple[Stamp, ...] = ()
    foreign: bool = False  # it existed before the trace, so its contents are someone else's
    shadow_values: torch.UntypedStorage | None = None  # the values of a meta storage, where they are known
    guessed: int = 0  # what kind of guess those values rest on, if any: see `weightless.guesses.Guess`
    share: float = 1.0  # of it that this rank really holds, where it stands for a shard or a quantised weight
    watcher: Any = None
    index: int = -1  # in the last table that was made

    @property
    def held_bytes(self) -> int:
        return self.size_bytes if self.share == 1 else round(self.size_bytes * self.share)


class Storages:
    def __init__(self, now: Callable[[], int]) -> None:
        """`now` gives the index that the next op will have."""
        self._now = now
        self._live: dict[int, Allocation] = {}
        self._blocks: list[Allocation] = []
        self.made_bytes = 0  # alive, and not there before the trace
        self.most_made_bytes = 0
        self.lasting_since = -1  # weights and optimizer state that appear are taken to be there from this op on

    def find(self, tensor: torch.Tensor, *, made: bool = False) -> Allocation:
        """`made` says that an operator has just returned the tensor."""
        owner: Any
        try:
            owner = tensor.untyped_storage()
        except (NotImplementedError, RuntimeError):  # sparse and opaque layouts
            owner = tensor
        block = self._live.get(owner._cdata)
        if block is None:
            role = "activation" if made else "input"
            block = self.add(self.size_of(tensor, owner), tensor.dtype, role, foreign=not made)
            self._watch(owner, block)
        return block

    def size_of(self, tensor: torch.Tensor, owner: Any) -> int:
        return tensor.numel() * tensor.element_size() if owner is tensor else int(owner.nbytes())

    def renew(self, storage: torch.UntypedStorage, role: str) -> None:
        """The storage has been resized in place, so its old memory ends and new memory begins."""
        if (old := self._live.get(storage._cdata)) is not None and old.size_bytes != storage.nbytes():
            self._forget(storage._cdata, old)
            self._watch(storage, self.add(storage.nbytes(), old.dtype, role, foreign=False))

    def live_bytes(self) -> int:
        return sum(block.held_bytes for block in list(self._live.values()))

    def live_blocks(self) -> list[Allocation]:
        return list(self._live.values())

    def blocks_since(self, position: int) -> list[Allocation]:
        """The latest, which first appeared at this op or after it."""
        return list(takewhile(lambda block: block.born >= position, reversed(self._blocks)))

    def discard(self, block: Allocation) -> None:
        """Takes the block never to have needed any memory."""
        if block.freed is None and not block.foreign:
            self.made_bytes -= block.held_bytes
        block.size_bytes = 0

    def count_share(self, tensor: torch.Tensor, share: float) -> None:
        """Only this share of the tensor counts towards the memory in use from now on. The trace has all of it."""
        block = self.find(tensor)
        before_bytes, block.share = block.held_bytes, share
        self.made_bytes += 0 if block.foreign else block.held_bytes - before_bytes

    def add(self, size_bytes: int, dtype: torch.dtype, role: str, *, foreign: bool = True) -> Allocation:
        block = Allocation(size_bytes, dtype, role, self._now(), foreign=foreign)
        self._blocks.append(block)
        self.made_bytes += 0 if foreign else size_bytes
        self.most_made_bytes = max(self.most_made_bytes, self.made_bytes)
        return block

    def declare(self, tensor: torch.Tensor, role: str, name: str = "") -> Allocation:
        """Memory that is there before the first op."""
        block = self.find(tensor)
        if block.role == "input":
            block.role, block.name, block.born = role, name, -1
        return block

    def claim(self, tensor: torch.Tensor, role: str, name: str = "") -> Allocation:
        """Memory that turns out to have this role, whoever made it."""
        if inner := _wrapped(tensor := local_part(tensor)):
            return max((self.claim(each, role, name) for each in inner), key=lambda block: block.size_bytes)
        block = self.find(tensor)
        block.role, block.name, block.stamps = role, name, ()
        if role != "gradient" or block.foreign:  # later steps find weights and optimizer state already there
            block.born = min(block.born, self.lasting_since)
        return block

    def _watch(self, owner: Any, block: Allocation) -> None:
        key = owner._cdata
        self._live[key] = block
        block.watcher = weakref.ref(owner, lambda _: self._forget(key, block))

    def _forget(self, key: int, block: Allocation) -> None:
        block.freed, block.shadow_values, block.watcher = max(self._now() - 1, block.born), None, None
        self.made_bytes -= 0 if block.foreign else block.held_bytes
        self._live.pop(key, None)

    def table(self, *, with_tokens: bool) -> tuple[Storage, ...]:
        """Every block of the segment so far. Each learns its index."""
        end = self._now()
        names = {dtype: dtype_name(dtype) for dtype in {block.dtype for block in self._blocks}}

        def storage(block: Allocation) -> Storage:
            kinds = [stamp.kind for stamp in block.stamps]
            return Storage(
                size_bytes=block.size_bytes,
                dtype=names[block.dtype],
                role=block.role,
                born=block.born,
                freed=end if block.freed is None else min(block.freed, end),
                batch_power=kinds.count(BATCH),
                token_power=kinds.count(TOKENS) if with_tokens else 0,
                name=block.name,
            )

        for index, block in enumerate(self._blocks):
            block.index = index
        return tuple(map(storage, self._blocks))

    def start_segment(self) -> None:
        self._blocks = [block for block in self._blocks if block.freed is None]
        for block in self._blocks:
            block.born = -1

    def close(self) -> None:
        for block in self._blocks:
            block.shadow_values = block.watcher = None
        self._live.clear()

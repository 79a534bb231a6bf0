"""What a Triton kernel loads, stores and multiplies, from a few of its programs in Triton's own interpreter.

No memory is touched. Each tensor gets an address range of its own, and a load gives zeros unless the tensor's values
are known, as lengths and offsets are.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from math import prod
from typing import Any
from unittest.mock import patch

import torch

if find_spec("numpy"):  # without it, Triton's interpreter cannot be imported either, and `sample` raises
    import numpy as np

_ADDRESS_BITS = 44  # of each tensor's range
_MOST_PROGRAMS = 24
_PLAIN_PROGRAMS = 6  # are enough where they multiply nothing
_ENOUGH_ACCESSES = 1_000  # no further program is started after so many loads and stores
_MOST_ACCESSES = 20_000
# Multiples of these spread evenly over the three axes of a grid.
_IRRATIONALS = (0.6180339887, 0.7548776662, 0.5698402910)
_DTYPE_NAMES = {8: "fp8", 16: "bf16", 32: "tf32", 64: "fp64"}

ValuesOf = Callable[[torch.Tensor], torch.Tensor | None]


@dataclass
class Launch:
    """The totals of all programs. Tensors are numbered as in `tensors`."""

    loaded_bytes: Counter[int] = field(default_factory=Counter)
    stored_bytes: Counter[int] = field(default_factory=Counter)
    macs: float = 0
    dtype: str = ""  # of the products' factors
    follows_unknown_indices: bool = False


@dataclass(frozen=True)
class _Pointer:
    number: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return (self.number + 1) << _ADDRESS_BITS


def tensors_of(arguments: Any) -> Iterator[torch.Tensor]:
    """Also those inside tuples and tensor descriptors."""
    for value in arguments:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from tensors_of(value)
        elif hasattr(value, "block_shape"):
            yield value.base


def with_tensors(value: Any, stand_in: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return stand_in(value)
    if isinstance(value, tuple):
        return tuple(with_tensors(each, stand_in) for each in value)
    return replace(value, base=stand_in(value.base)) if hasattr(value, "block_shape") else value


class _Meter:
    """Takes the place of the interpreter's instructions that touch memory or multiply matrices."""

    def __init__(self, interpreter: Any, values: list[torch.Tensor | None]) -> None:
        self._interpreter, self._values = interpreter, values
        self.launch, self.accesses = Launch(), 0

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._interpreter.TensorHandle(np.zeros(shape, self._interpreter._get_np_dtype(dtype)), dtype)

    def _count(self, totals: Counter[int], pointers: Any, mask: Any) -> int | None:
        """Returns the number of the tensor that is accessed."""
        self.accesses += 1
        if self.accesses > _MOST_ACCESSES:
            raise TimeoutError("a program of the kernel is too long")
        wanted = np.broadcast_to(getattr(mask, "data", mask), pointers.data.shape)
        if not wanted.any():
            return None
        number = round(int(pointers.data.flat[wanted.argmax()]) / 2**_ADDRESS_BITS) - 1
        if not 0 <= number < len(self._values):
            raise LookupError("the kernel loads its pointers")
        totals[number] += int(wanted.sum()) * max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        return number

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        dtype = pointers.get_element_ty()
        number, loaded = self._count(self.launch.loaded_bytes, pointers, mask), self._zeros(pointers.data.shape, dtype)
        if number is None or not dtype.is_int():
            return loaded
        if (values := self._values[number]) is None:
            self.launch.follows_unknown_indices |= dtype.primitive_bitwidth >= 32
            return loaded
        flat = values.reshape(-1).numpy()
        offsets = (pointers.data % 2**_ADDRESS_BITS).astype(np.int64) // flat.itemsize
        loaded.data[...] = np.where(getattr(mask, "data", mask), flat.take(offsets, mode="clip"), 0)
        return loaded

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        self._count(self.launch.stored_bytes, pointers, mask)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._count(self.launch.loaded_bytes, pointers, mask)
        self._count(self.launch.stored_bytes, pointers, mask)
        return self._zeros(pointers.data.shape, value.dtype.scalar)

    def create_atomic_cas(self, pointers: Any, expected: Any, *rest: Any) -> Any:
        self._count(self.launch.stored_bytes, pointers, True)
        return expected  # a lock is always free

    def create_dot(self, left: Any, right: Any, sums: Any, precision: Any, *rest: Any) -> Any:
        self.launch.macs += sums.data.size * left.data.shape[-1]
        name = "int8" if left.dtype.is_int() else _DTYPE_NAMES[left.dtype.primitive_bitwidth]
        if left.dtype.is_fp16():
            name = "fp16"
        self.launch.dtype = "fp32" if name == "tf32" and "IEEE" in str(precision) else name
        return sums

    def create_dot_scaled(self, *operands: Any) -> Any:
        raise NotImplementedError("block-scaled products are not counted")

    def create_fp_to_fp(self, source: Any, dtype: Any, *rest: Any) -> Any:
        return self._zeros(source.data.shape, dtype.scalar)

    def create_fp_trunc(self, source: Any, dtype: Any) -> Any:
        """The interpreter's own rounding is slow, and no narrowed float steers a loop."""
        return self._zeros(source.data.shape, dtype.scalar)

    create_fp_ext = create_fp_trunc

    def get_bf16(self, value: float) -> Any:
        """The interpreter has no constants of this type."""
        return self._zeros((1,), self._interpreter.tl.bfloat16)


def sample(kernel: Any, arguments: Mapping[str, Any], grid: Any, values_of: ValuesOf) -> Launch:
    """`arguments` has a value for each of the kernel's parameters. Raises whatever the interpreter does."""
    interpreter = import_module("triton.runtime.interpreter")
    tensors = list(tensors_of(arguments.values()))
    pointers = iter([_Pointer(number, each.dtype) for number, each in enumerate(tensors)])
    sizes = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    meter = _Meter(interpreter, [values_of(each) for each in tensors])
    instructions = {name: getattr(meter, name) for name in dir(meter) if name.startswith(("create_", "get_"))}
    constants = {each.name for each in kernel.params if each.is_constexpr}

    scopes: dict[str, Any] = {}

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if (module := function.fn.__module__) not in scopes:  # the language is replaced as each module imports it
            scopes[module] = interpreter._patch_lang(function.fn)
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    builder, programs = interpreter.interpreter_builder, 0
    scopes[kernel.fn.__module__] = interpreter._patch_lang(kernel.fn)
    try:
        with (
            patch.multiple(builder, create=True, **instructions),
            patch.object(type(kernel), "__call__", call),
            np.errstate(all="ignore"),
        ):
            given = {name: with_tensors(value, lambda _: next(pointers)) for name, value in arguments.items()}
            given |= {name: interpreter._implicit_cvt(given[name]) for name in given.keys() - constants}
            builder.set_grid_dim(*sizes)
            for place in _places(sizes):
                builder.set_grid_idx(*place)
                call(kernel, **given)
                programs += 1
                is_plain = programs >= _PLAIN_PROGRAMS and meter.launch.stored_bytes and not meter.launch.macs
                if is_plain or meter.accesses > _ENOUGH_ACCESSES:
                    break
    finally:
        for scope in filter(None, reversed(scopes.values())):  # older releases put nothing back
            scope.restore()
    return _scaled(meter.launch, prod(sizes) / max(programs, 1))


def _places(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if prod(sizes) <= _MOST_PROGRAMS:
        yield from np.ndindex(*sizes)
        return
    for number in range(_MOST_PROGRAMS):
        yield tuple(int((0.5 + number * step) % 1 * size) for step, size in zip(_IRRATIONALS, sizes, strict=True))


def _scaled(launch: Launch, factor: float) -> Launch:
    def scaled(totals: Counter[int]) -> Counter[int]:
        return Counter({number: round(size_bytes * factor) for number, size_bytes in totals.items()})

    loaded, stored = scaled(launch.loaded_bytes), scaled(launch.stored_bytes)
    return replace(launch, loaded_bytes=loaded, stored_bytes=stored, macs=launch.macs * factor)

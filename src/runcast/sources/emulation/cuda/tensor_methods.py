"""Making stand-ins answer, move and print as tensors on a GPU do."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map_only

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import (
    CPU,
    GPU,
    HOST,
    META,
    NOWHERE,
    THREAD,
    in_main_thread,
    is_stand_in,
    natively,
    pinned,
    place_of,
    put,
    stand_in_for,
    switched_on,
)
from runcast.sources.emulation.patching import always, around, assign, nothing
from runcast.sources.tracing.recorder.storages import local_part

_BASE = vars(torch._C.TensorBase)
_ADDRESSES = count(2**44, 2**40)  # distinct, as tests for shared memory expect, and no one's to read
_LEGACY_TYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Byte": torch.uint8, "Bool": torch.bool},
}


def patch_tensors(gpu: EmulatedGpu) -> None:
    _tell_places(gpu)
    _move(gpu)
    _swap_data()
    _make(gpu)
    _read(gpu)
    _hold_memory(gpu)
    lazy = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    lazy._allowed_methods += [torch.Tensor.to, torch.Tensor.untyped_storage, torch._has_compatible_shallow_copy_type]
    assign(torch.nn.RNNBase, flatten_parameters=nothing)

    @around(threading.Thread, "_bootstrap_inner")
    def in_thread(original: Any, thread: threading.Thread) -> None:
        """A prefetching thread moves tensors too."""
        torch._C._push_on_torch_dispatch_stack(gpu.recorder)
        original(thread)


def _as_device(device: Any) -> torch.device:
    return torch.device(GPU, device) if isinstance(device, int) else torch.device(device)


def _tell_places(gpu: EmulatedGpu) -> None:
    def claiming(name: str, claim: Callable[[str], Any]) -> property:
        real = _BASE[name].__get__
        return property(lambda self: real(self) if THREAD.candid or not is_stand_in(self) else claim(place_of(self)))

    def device(place: str) -> torch.device:
        if place == GPU:
            return gpu.device
        return CPU if place == HOST else META

    assign(
        torch.Tensor,
        device=claiming("device", device),
        is_cuda=claiming("is_cuda", GPU.__eq__),
        is_cpu=claiming("is_cpu", HOST.__eq__),
        is_meta=claiming("is_meta", NOWHERE.__eq__),
        get_device=lambda self: gpu.device.index if place_of(self) == GPU else -1,
        pin_memory=lambda self, *args, **kwargs: pinned(self),
        is_pinned=lambda self, *args, **kwargs: place_of(self) == HOST,
        record_stream=nothing,
    )

    @around(torch._C, "_group_tensors_by_device_and_dtype")
    def group(original: Any, *args: Any, **kwargs: Any) -> Any:
        groups = original(*args, **kwargs).values()
        return {(lists[0][0].device, lists[0][0].dtype): (lists, indices) for lists, indices in groups}

    @around(torch.Tensor, "_make_wrapper_subclass")
    def wrapper_subclass(original: Any, *args: Any, **kwargs: Any) -> Any:
        on_gpu = kwargs.get("device") is not None and _as_device(kwargs["device"]).type == GPU
        return original(*args, **kwargs | ({"device": META} if on_gpu else {}))


def _move(gpu: EmulatedGpu) -> None:
    @around(torch.Tensor, "to")
    def to(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("device", args[0] if args else None)
        if THREAD.candid or given is None or isinstance(given, torch.dtype):
            return original(self, *args, **kwargs)
        like = isinstance(given, torch.Tensor)
        device = given.device if like else _as_device(given)
        names = ("non_blocking", "copy") if like else ("dtype", "non_blocking", "copy")
        options = dict(zip(names, args[1:], strict=False)) | {key: kwargs[key] for key in kwargs.keys() - {"device"}}
        options["dtype"] = given.dtype if like else options.get("dtype") or self.dtype
        if device.type == GPU:
            device = gpu.named(device)
            if self.layout not in (torch.strided, torch.jagged):
                gpu.refuse("sparse tensors on the GPU")
        if device.type == place_of(self):
            return original(self, **options)
        if device.type == NOWHERE:
            with switched_on("wants_meta"):
                return torch.empty_like(self, dtype=options["dtype"], device=META)
        return original(self, device, **options)

    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
        return self.to(GPU if device is None else device, non_blocking=non_blocking, **options)

    def cpu(self: torch.Tensor, **options: Any) -> torch.Tensor:
        return self.to(CPU, **options)

    @around(torch.Tensor, "type")
    def typed(original: Any, self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return original(self).replace(".meta.", ".cuda." if place_of(self) == GPU else ".")
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{getattr(dtype, '__name__', '')}"
        if kind := _LEGACY_TYPES.get(name.rpartition(".")[2].removesuffix("Tensor")):
            return self.to(GPU if ".cuda." in name else CPU, kind)
        return original(self, dtype, *args, **kwargs)

    assign(torch.Tensor, cuda=cuda, cpu=cpu, type_as=lambda self, other: self.to(other))


def _swap_data() -> None:
    def set_data(self: torch.Tensor, value: torch.Tensor) -> None:
        """A parameter stays the same object when it moves, so that ties and optimizers hold."""
        if is_stand_in(self) and not is_stand_in(value):
            value = stand_in_for(value, HOST)
        if is_stand_in(self) == is_stand_in(value):
            return _BASE["data"].__set__(self, value)
        moved = torch.Tensor._make_subclass(torch.Tensor, value, self.requires_grad and value.is_floating_point())
        return torch._C._swap_tensor_impl(self, moved)

    @around(torch, "_has_compatible_shallow_copy_type")
    def compatible(original: Any, one: torch.Tensor, other: torch.Tensor) -> bool:
        plain = (type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for each in (one, other))
        return bool(original(one, other) or (all(plain) and one.layout is other.layout is torch.strided))

    assign(torch.Tensor, data=property(_BASE["data"].__get__, set_data))


class _LegacyType(type):
    """The metaclass of torch's old tensor types, such as `torch.cuda.FloatTensor`."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == cls.dtype and place_of(value) == GPU


def _make(gpu: EmulatedGpu) -> None:
    @around(torch, "tensor", "as_tensor", "asarray")
    def from_data(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Makes a tensor on the CPU and then moves it, since these functions bypass the dispatcher."""
        if THREAD.candid:
            return original(data, *args, **kwargs)
        kwargs |= dict(zip(("dtype", "device"), args, strict=False))
        pins = kwargs.pop("pin_memory", None)
        given, learns = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
        defaults = (each.device for each in _get_current_function_mode_stack()[::-1] if isinstance(each, DeviceContext))
        device = next(defaults, None) if given is None else given
        if isinstance(data, torch.Tensor):
            copies = original.__name__ == "tensor"
            source = data.detach() if copies else data
            made = source.to(source.device if device is None else device, kwargs.get("dtype"), copy=copies)
        else:
            try:
                made = original(data, **kwargs, device=CPU)
            except RuntimeError:  # stand-ins in a list
                made = original(tree_map_only(torch.Tensor, lambda each: each.tolist(), data), **kwargs, device=CPU)
            made = made if device is None else made.to(device)
        if pins:
            pinned(made)
        return made.requires_grad_() if learns else made

    def new_tensor(self: torch.Tensor, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device, **options)

    @around(torch, "empty", "empty_like", "zeros", "ones")
    def factory(original: Any, *args: Any, **kwargs: Any) -> Any:
        if THREAD.candid or str(kwargs.get("device")) != NOWHERE:
            return original(*args, **kwargs)
        with switched_on("wants_meta"):
            return original(*args, **kwargs)

    @around(DeviceContext, "__torch_function__")
    def by_default(original: Any, context: DeviceContext, *args: Any, **kwargs: Any) -> Any:
        if THREAD.candid or context.device != META:
            return original(context, *args, **kwargs)
        with switched_on("wants_meta"):
            return original(context, *args, **kwargs)

    @around(torch.Tensor, "__deepcopy__")
    def deepcopy(original: Any, *args: Any) -> Any:
        with switched_on("candid"):
            return original(*args)

    assign(torch.Tensor, new_tensor=new_tensor)
    for name, dtype in _LEGACY_TYPES.items():
        members = {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), members))


def _read(gpu: EmulatedGpu) -> None:
    recorder = gpu.recorder

    def real(tensor: torch.Tensor) -> torch.Tensor:
        if not is_stand_in(tensor):
            return tensor
        if in_main_thread():  # one that plots or logs neither holds the step up nor ends the run
            gpu.on_read(tensor.numel())
            if place_of(tensor) == GPU and not recorder.muted:
                recorder.record_logical("read_on_host", {"input": local_part(tensor)}, [])
        with natively():
            return recorder.plausible(local_part(tensor)).clone(memory_format=torch.contiguous_format)

    @around(torch.Tensor, "numpy", "tolist")
    def read(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(self if THREAD.candid else real(self), *args, **kwargs)

    @around(torch.Tensor, "__repr__")
    def show(original: Any, self: torch.Tensor, **kwargs: Any) -> Any:
        if is_stand_in(self) and self.numel() <= 2**16 and not THREAD.candid and place_of(self) != NOWHERE:
            return original(real(self))[:-1] + (f", device='{gpu.device}')" if self.is_cuda else ")")
        if not is_stand_in(self):
            return original(self, **kwargs)
        with natively():
            return original(self, **kwargs).replace("device='meta'", f"device='{place_of(self)}'")

    @around(torch.Tensor, "__reduce_ex__")
    def reduce(original: Any, self: torch.Tensor, protocol: int) -> Any:
        """A saved stand-in takes no room. Small ones keep their values."""
        if not is_stand_in(self):
            return original(self, protocol)
        with natively():
            small = type(self) is torch.Tensor and self.numel() <= 64
            return original(recorder.plausible(self).clone() if small else self, protocol)

    @around(torch._utils, "_rebuild_meta_tensor_no_storage")
    def rebuild(original: Any, *args: Any) -> Any:
        with natively():
            return put(original(*args), HOST)

    assign(torch.Tensor, share_memory_=lambda self: self if is_stand_in(self) else _share(self))


_share = torch.Tensor.share_memory_


def _hold_memory(gpu: EmulatedGpu) -> None:
    def address(storage: torch.UntypedStorage) -> int:
        return int(
            vars(storage).get("runcast_address") or vars(storage).setdefault("runcast_address", next(_ADDRESSES))
        )

    @around(torch.UntypedStorage, "data_ptr")
    def storage_pointer(original: Any, self: torch.UntypedStorage) -> Any:
        return address(self) if self.device == META and self.nbytes() and not THREAD.candid else original(self)

    @around(torch.Tensor, "data_ptr")
    def pointer(original: Any, self: torch.Tensor) -> Any:
        if THREAD.candid or not is_stand_in(self) or not self.numel():
            return original(self)
        return address(self.untyped_storage()) + int(self.storage_offset()) * self.element_size()

    @around(torch.UntypedStorage, "resize_")
    def resize(original: Any, self: torch.UntypedStorage, size_bytes: int) -> Any:
        """FSDP frees and refills its gathered weights in place."""
        original(self, size_bytes)
        if self.device == META and getattr(self, "runcast_place", GPU) == GPU:
            gpu.recorder.storages.renew(self, "weight")
        return self

    assign(torch.UntypedStorage, is_pinned=always(False), pin_memory=lambda self, *args: self)

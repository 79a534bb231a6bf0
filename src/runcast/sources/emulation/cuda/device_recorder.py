"""The recorder that sees the script's every operator, and records those that its GPU would run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload

from runcast.sources.emulation.cuda.places import (
    CPU,
    GPU,
    HOST,
    META,
    NOWHERE,
    THREAD,
    in_main_thread,
    is_pinned,
    is_stand_in,
    pinned,
    place_of,
    put,
    stand_in_for,
)
from runcast.sources.emulation.user_code import frames
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.modules import in_backward
from runcast.sources.tracing.recorder.real import Guard
from runcast.sources.tracing.recorder.schemas import Schema, schema_of
from runcast.sources.tracing.recorder.storages import Allocation, Storages
from runcast.sources.tracing.weightless.meta_execution import Weightless, give_shadow_values, is_small, shadow_view
from runcast.sources.workloads.tensors import tensors_in
from runcast.sources.workloads.weightless import SMALL_FLOATS

_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn")
_HOST_FLOATS = 2**26  # more made-up numbers than this are never allocated, whatever they are for
_STEERING_ELEMENTS = 64  # a parameter this small may steer control flow, so its values are kept
_STAGED_BYTES = 2**16  # CUDA sends this much from pageable memory without making the host wait
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN = torch.Tensor.__torch_dispatch__
_GUESSED_SELECTION = (
    "The script picks elements by values that depend on the weights. Routers were taken as balanced, and all elements "
    "as passing a threshold."
)

Handler = Callable[[OpOverload, dict[str, Any]], Any]


class _Unguarded(Guard):
    """The script's tensors are its own to change."""

    def protect(self, invocation: Any) -> None:
        return None


class _DeviceStorages(Storages):
    def size_of(self, tensor: torch.Tensor, owner: Any) -> int:
        return super().size_of(tensor, owner) if place_of(tensor) == GPU else 0


class _Unrecorded(Recorder):
    """Gives the results of operators on stand-ins that are not on the GPU."""

    def _record(self, *args: Any) -> None:
        return None


class DeviceRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(execute=(execute := Weightless(_Unguarded())))
        execute.on_guessed_selection = lambda: self.notes.setdefault(_GUESSED_SELECTION)
        self.storages = _DeviceStorages(self.position)
        self.handlers: dict[str, Handler] = {}  # by an operator's name or namespace
        self.on_gpu_named: Callable[[torch.device], object] = lambda device: None
        self.overlapped_bytes = 0  # of data that was copied to the GPU without blocking
        self.began_seconds = 0.0  # when the latest operator did
        self._elsewhere = _Unrecorded(execute=Weightless(_Unguarded()))
        self._schema_and_handler = cache(self._look_up)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        candid, THREAD.candid = THREAD.candid, True
        try:
            kwargs = kwargs or {}
            if torch._C._get_dispatch_mode(_FAKE) is not None:  # DTensor is working out a shape
                return func(*args, **kwargs | ({"device": META} if _names_gpu(kwargs) else {}))
            if types and any(kind.__torch_dispatch__ is not _PLAIN for kind in types):
                return NotImplemented
            if not isinstance(func, OpOverload):
                return super().__torch_dispatch__(func, types, args, kwargs)
            pins = kwargs.pop("pin_memory", None)
            result = self._route(func, args, kwargs)
            return pinned(result) if pins else result
        finally:
            THREAD.candid = candid

    def _look_up(self, func: OpOverload) -> tuple[Schema, Handler | None]:
        schema = schema_of(func)
        return schema, self.handlers.get(schema.name) or self.handlers.get(func.namespace)

    def _route(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, handler = self._schema_and_handler(func)
        if handler is not None and (result := handler(func, schema.bind(args, kwargs))) is not NotImplemented:
            return result
        if schema.is_composite:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if schema.is_view:
            viewed = args[0] if args and isinstance(args[0], torch.Tensor) and not self.muted else None
            if viewed is not None and (self.modules.stack or place_of(viewed) == GPU):
                self._views += 1
            return func(*args, **kwargs)
        self.began_seconds = perf_counter()
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        place = self._destination(tensors, kwargs)
        if schema.name in ("_to_copy", "copy") and place_of(tensors[-1]) != (place := _target(schema, tensors, place)):
            target = tensors[0] if schema.name == "copy" else None
            return self._transfer(tensors[-1], target, place, schema.bind(args, kwargs))
        if place == HOST and not any(map(is_stand_in, tensors)) and not _is_weight_sized(schema, args, kwargs):
            return func(*args, **kwargs)
        if ("device" in schema.arguments and "device" in kwargs) or not tensors:
            kwargs["device"] = META
        if place == GPU:
            return super().__torch_dispatch__(func, (), args, kwargs)
        if len(schema.mutated) == 1 and "out" not in kwargs and is_stand_in(args[0]) and schema.mutated == ("self",):
            self._elsewhere.storages.find(args[0]).shadow_values = None
            return args[0]  # an initialiser, as a rule
        result = self._elsewhere.__torch_dispatch__(func, (), args, kwargs)
        if not schema.mutated:
            for tensor in tensors_in(result):
                put(tensor, place)
        return result

    def _destination(self, tensors: Sequence[torch.Tensor], kwargs: Mapping[str, Any]) -> str:
        device = kwargs.get("device")
        if device is not None and device.type != NOWHERE:
            if device.type == GPU:
                self.on_gpu_named(device)
            return str(device.type)
        # Torch's own code names the meta device when it means that of some tensor.
        if device is not None and THREAD.wants_meta:
            return NOWHERE
        found = HOST if device is None else GPU
        for tensor in filter(is_stand_in, tensors):
            if (found := place_of(tensor)) == GPU:
                break
        return found

    def _transfer(self, source: torch.Tensor, target: torch.Tensor | None, place: str, kwargs: Any) -> torch.Tensor:
        origin, values = place_of(source), self.values_of(source)
        options = {"dtype": kwargs.get("dtype"), "memory_format": kwargs.get("memory_format") or torch.preserve_format}
        needs_values = values is not None or is_small(source.shape, source.dtype) or in_backward()
        if target is None and place == HOST and needs_values:
            target = torch.empty_like(source, device=CPU, **options)
        result = stand_in_for(source, place, **options) if target is None else target
        if not is_stand_in(result):
            result.copy_(self.plausible(source))
        elif place == GPU:
            self._arrive(source, values, result, fresh=target is None)
        is_logged = place == HOST and not in_main_thread()  # the step does not wait for a thread that plots or logs
        if GPU in (origin, place) and NOWHERE not in (origin, place) and not self.muted and not is_logged:
            is_data = place == GPU and not self.modules.stack and not in_backward()
            if is_stand_in(source) and is_stand_in(result) and not is_data:
                held, made = ([source], []) if origin == GPU else ([], [result])
                self.record_logical("collective", {"kind": "offload", "input": held, "blocking": True}, made)
            elif place == GPU:
                self._upload(source, result, non_blocking=bool(kwargs.get("non_blocking")))
            elif not kwargs.get("non_blocking"):
                self.record_logical("read_on_host", {"input": source}, [])
        return result

    def _upload(self, source: torch.Tensor, result: torch.Tensor, *, non_blocking: bool) -> None:
        """Records a copy of data that the step has to wait for. A compiler makes its constants on the device."""
        where = self.script_place()
        if isinstance(source, nn.Parameter) or where.compiled or not result.nbytes:
            return
        is_asynchronous = non_blocking and (is_pinned(source) or result.nbytes <= _STAGED_BYTES)
        if is_asynchronous or where.stream or not in_main_thread():
            self.overlapped_bytes += result.nbytes
        else:
            self.record_logical("copy_from_host", {}, [result])

    def _arrive(self, source: torch.Tensor, values: torch.Tensor | None, result: torch.Tensor, *, fresh: bool) -> None:
        block, is_weight = self.storages.find(result, made=True), isinstance(source, nn.Parameter)
        if is_weight:
            block.role = "weight"
        elif not is_stand_in(source) or not (self.modules.stack or in_backward()):
            block.role = "input" if fresh else block.role
        small = result.numel() <= _STEERING_ELEMENTS if is_weight else is_small(result.shape, result.dtype)
        if values is not None and block.shadow_values is not None:
            self.plausible(result).copy_(values)
        elif values is not None and small and result.nbytes == block.size_bytes:
            give_shadow_values(block, result, values.detach().expand(result.shape), copy=True)
        else:
            block.shadow_values = None
        if self.on_record is not None:
            self.on_record(None)

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """What runs in the block is not recorded, and what it has freed by its end took no memory."""
        muted, self.muted, known = self.muted, True, set(self.storages.blocks_since(self.position()))
        try:
            yield
        finally:
            self.muted = muted
            for block in self.storages.blocks_since(self.position()):
                if block.freed is not None and block not in known:
                    self.storages.discard(block)

    def _block(self, tensor: torch.Tensor) -> Allocation:
        return (self if place_of(tensor) == GPU else self._elsewhere).storages.find(tensor)

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A CPU tensor that shares the tensor's known values, or None where they depend on the weights."""
        if not is_stand_in(tensor):
            return tensor
        return (
            None if (shadow_values := self._block(tensor).shadow_values) is None else shadow_view(shadow_values, tensor)
        )

    def plausible(self, tensor: torch.Tensor) -> torch.Tensor:
        if (values := self.values_of(tensor)) is not None:
            return values
        value = 0.5 if tensor.is_floating_point() else 1
        return torch.full((), value, dtype=tensor.dtype, device=CPU).expand(tensor.shape)

    def record_logical(self, name: str, args: Mapping[str, Any], outputs: Any, *rest: Any, **more: Any) -> None:
        first = next(iter(tensors_in(list(args.values()))), None)
        if first is None or place_of(first) == GPU:
            super().record_logical(name, args, outputs, *rest, **more)
        else:
            for tensor in outputs:
                put(tensor, place_of(first))


def _names_gpu(kwargs: Mapping[str, Any]) -> bool:
    return getattr(kwargs.get("device"), "type", None) == GPU


def _target(schema: Schema, tensors: Sequence[torch.Tensor], place: str) -> str:
    return place_of(tensors[0]) if schema.name == "copy" else place


def _is_weight_sized(schema: Schema, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a new tensor on the host gets a stand-in. Data stays real, and what a module is built from does not."""
    if schema.name not in _FACTORIES or "out" in kwargs:
        return False
    elements = prod(args[0])
    if elements <= SMALL_FLOATS or not (kwargs.get("dtype") or torch.get_default_dtype()).is_floating_point:
        return False
    builders = (frame for frame in frames() if frame.f_code.co_name in ("__init__", "materialize"))
    kinds = (type(frame.f_locals.get("self")) for frame in builders)
    return elements > _HOST_FLOATS or any(issubclass(kind, nn.Module | nn.Parameter) for kind in kinds)

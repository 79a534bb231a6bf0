"""Where a script believes a tensor to be.

A meta tensor stands for one on the GPU, unless its storage says that it stands for a large one on the host, or for
one that the script itself put on the meta device.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from runcast.sources.tracing.recorder.storages import local_part, on_meta

GPU, HOST, NOWHERE = "cuda", "cpu", "meta"
CPU, META = torch.device("cpu"), torch.device("meta")

is_stand_in = on_meta


class _Thread(threading.local):
    candid = False  # tensors tell their real device
    wants_meta = False  # the script itself is asking for the meta device


THREAD = _Thread()


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def switched_on(flag: str) -> Iterator[None]:
    before = getattr(THREAD, flag)
    setattr(THREAD, flag, True)
    try:
        yield
    finally:
        setattr(THREAD, flag, before)


@contextmanager
def natively() -> Iterator[None]:
    """Operators in the block run as they are, on this thread only."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), switched_on("candid"):
        yield


def place_of(tensor: torch.Tensor) -> str:
    if not is_stand_in(tensor):
        return HOST
    try:
        return str(getattr(local_part(tensor).untyped_storage(), "runcast_place", GPU))
    except RuntimeError:  # sparse tensors have no storage
        return GPU


def put(tensor: torch.Tensor, place: str) -> torch.Tensor:
    if is_stand_in(tensor) and tensor.layout is torch.strided:
        vars(tensor.untyped_storage())["runcast_place"] = place
    return tensor


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Marks its memory on the host as page-locked, and returns it."""
    if tensor.layout is torch.strided:
        vars(local_part(tensor).untyped_storage())["runcast_pinned"] = True
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and "runcast_pinned" in vars(local_part(tensor).untyped_storage())


def stand_in_for(tensor: torch.Tensor, place: str, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    with natively():
        return put(torch._C._VariableFunctions.empty_like(tensor.detach(), dtype=dtype, device=META, **options), place)

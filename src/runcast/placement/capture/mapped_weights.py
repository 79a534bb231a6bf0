"""Weights that are still mapped from their file, as `from_pretrained` and `torch.load(mmap=True)` leave them."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

_MAPS = Path("/proc/self/maps")


def read_into_memory(tensors: Iterable[Tensor]) -> None:
    """Gives each mapped tensor memory of its own, with the same values. Only there can torch report a write.

    A mapping that is shared with the file or with another process is meant to be so, and stays.
    """
    borrowed = [tensor for tensor in tensors if tensor.is_cpu and not tensor.untyped_storage().resizable()]
    mappings = _private_file_mappings() if borrowed else []
    owned: dict[tuple[int, int], Tensor] = {}  # views of one storage stay so
    for tensor in borrowed:
        storage = tensor.untyped_storage()
        if any(storage.data_ptr() in mapping for mapping in mappings):
            key = (storage.data_ptr(), storage.nbytes())
            with torch.inference_mode(tensor.is_inference()):
                if key not in owned:
                    owned[key] = torch.empty(0, dtype=torch.uint8).set_(storage).clone()
                place = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
                tensor.data = tensor.new_empty(0).set_(owned[key].untyped_storage(), *place)


def _private_file_mappings() -> list[range]:
    """Gives the addresses of this process's private mappings of files. Only Linux lists them."""
    if not _MAPS.exists():
        return []
    mappings = []
    for line in _MAPS.read_bytes().splitlines():
        addresses, permissions, _offset, _device, inode, *_path = line.split()
        if permissions.endswith(b"p") and int(inode):
            start, end = addresses.split(b"-")
            mappings.append(range(int(start, 16), int(end, 16)))
    return mappings

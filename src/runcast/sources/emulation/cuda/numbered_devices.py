"""A bare number names a GPU, as in `model.to(rank)`. A build of torch without CUDA has to be told so."""

from typing import Any

import torch
from torch.utils._device import _device_constructors

from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.patching import around, assign

_SHAPED_BY_A_TENSOR = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full")


def _named(device: Any) -> Any:
    return f"{GPU}:{device}" if type(device) is int else device


def take_numbers_as_gpus() -> None:
    real = torch.device

    def with_keyword(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | ({"device": _named(kwargs["device"])} if "device" in kwargs else {}))

    def with_first(original: Any, *args: Any, **kwargs: Any) -> Any:
        return with_keyword(original, *map(_named, args[:1]), *args[1:], **kwargs)

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return with_first(real, *args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    factories = {each.__name__ for each in _device_constructors()} - {"tensor", "as_tensor", "asarray"}
    around(torch, *factories, *_SHAPED_BY_A_TENSOR)(with_keyword)
    around(torch.Tensor, *_METHODS)(with_keyword)
    around(torch._C._nn, "_parse_to")(with_first)
    assign(torch, device=Kind("device", (), {"__module__": "torch"}))

"""Values that cross between Python and the meta device without passing the dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from runcast.sources.tracing.recorder.dispatch_mode import current_recorder


def _through_the_cpu(make: Callable[..., torch.Tensor], data_at: int) -> Callable[..., torch.Tensor]:
    """`data_at` is the position of the argument that holds the values."""

    def made(*args: Any, **kwargs: Any) -> torch.Tensor:
        data = args[data_at] if len(args) > data_at else None
        if isinstance(data, list) and current_recorder():
            listed = [each.cpu() if isinstance(each, torch.Tensor) and each.is_meta else each for each in data]
            args = (*args[:data_at], listed, *args[data_at + 1 :])
        result = make(*args, **kwargs)
        if not result.is_meta or isinstance(data, torch.Tensor) or current_recorder() is None:
            return result
        return make(*args, **kwargs | {"device": "cpu"}).to("meta")

    return made


def _on_the_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(self.cpu() if self.is_meta and current_recorder() else self, *args, **kwargs)

    return read


@contextmanager
def keeping_literals() -> Iterator[None]:
    """`torch.tensor([1, 2], device="meta")` drops its values. `torch.tensor([a, b])`, `.numpy()` and f-strings do not
    ask for those of a tensor."""
    with ExitStack() as stack:
        for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")):
            data_at = 0 if owner is torch else 1  # a method has its tensor first
            stack.enter_context(patch.object(owner, name, _through_the_cpu(getattr(owner, name), data_at)))
        for name in ("numpy", "__format__"):
            stack.enter_context(patch.object(torch.Tensor, name, _on_the_cpu(getattr(torch.Tensor, name))))
        yield

"""Lending a module other tensors for a while, and giving it back exactly as it was."""

import operator
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# Called with a tensor, its role and its name.
Replace = Callable[[torch.Tensor, str, str], torch.Tensor]

_CONTAINERS = (dict, list, set)


@contextmanager
def lent(root: nn.Module, replace: Replace) -> Iterator[None]:
    """Whatever the block sets on a module, or puts in one of its lists, sets and dictionaries, is undone."""
    modules = list(root.named_modules())
    attributes = [(vars(module), vars(module).copy()) for _, module in modules]
    held = [value for _, before in attributes for value in before.values() if isinstance(value, _CONTAINERS)]
    contents = [(container, _items(container)) for container in held]
    scripted: list[tuple[Any, str, torch.Tensor]] = []
    made: dict[int, torch.Tensor] = {}
    try:
        for table, role in (("_parameters", "weight"), ("_buffers", "buffer"), ("__dict__", "buffer")):
            for path, module in modules:
                tensors = getattr(module, table)
                for name, tensor in list(tensors.items()):
                    if isinstance(tensor, torch.Tensor):
                        if id(tensor) not in made:
                            made[id(tensor)] = replace(tensor, role, f"{path}.{name}".lstrip("."))
                        if not isinstance(tensors, dict):  # a scripted module keeps its tensors in C++
                            scripted.append((tensors, name, tensor))
                        tensors[name] = made[id(tensor)]
        yield
    finally:
        for tensors, name, tensor in scripted:
            tensors[name] = tensor
        for now, before in attributes:
            now.clear()
            now.update(before)
        for container, before in contents:
            if not _is_unchanged(container, before):  # some, such as a frozen config, refuse any write
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)


def _items(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _is_unchanged(container: Any, before: Any) -> bool:
    if len(container) != len(before) or not all(map(operator.is_, container, before)):
        return False
    return not isinstance(container, dict) or all(map(operator.is_, container.values(), before.values()))


@contextmanager
def seeded(devices: list[torch.device]) -> Iterator[None]:
    """The same random numbers on every trace, and the caller's generators as they were."""
    np = sys.modules.get("numpy")  # a script's own environment may lack it
    python_state, numpy_state = random.getstate(), np and np.random.get_state()
    with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
        torch.default_generator.manual_seed(0)
        random.seed(0)
        if np:
            np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            if np:
                np.random.set_state(numpy_state)

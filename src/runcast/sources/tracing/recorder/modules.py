"""Which module an operator belongs to, in the forward and the backward pass."""

import re
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary


class ModuleTracker:
    """Follows which module is running. Its hooks are global, so the model itself never carries one.

    `root` gives the paths. Any other model that is called from outside the known ones is adopted under a name of
    its own, so no root is needed.
    """

    def __init__(self, root: nn.Module | None) -> None:
        self.classes: dict[str, str] = {"": ""}
        self.models: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()  # by path
        self.outermost: Callable[[nn.Module], nn.Module] = lambda module: module  # what to adopt for a called module
        self.names: dict[int, str] = {}  # of parameters, by id
        # Each module's paths. It goes by identity, since a module may redefine `==` and its hash, as a metric does.
        self._paths = WeakIdKeyDictionary()
        self.stack: list[tuple[nn.Module, str]] = []
        self.calls = 0
        self.on_enter: Callable[[nn.Module, str, tuple[Any, ...]], None] | None = None
        self.on_return: Callable[[Any], None] | None = None  # of a call that no other module made
        self._shared_calls: Counter[tuple[int, str]] = Counter()  # by a shared module's id and its caller
        # Autograd numbers its nodes in order of creation, so these tell the module that made any node.
        self._node_starts: list[int] = [0]
        self._node_paths: list[str] = [""]
        self._forward_depth = 0
        if root is not None:
            self._adopt(root, "")

    def _adopt(self, model: nn.Module, prefix: str) -> None:
        self.models[prefix] = model
        known = set(map(id, self._paths))
        for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
            if id(module) not in known:
                self.classes[path] = getattr(module, "original_name", None) or type(module).__name__
                self._paths.setdefault(module, []).append(path)
                for name, parameter in module._parameters.items():
                    self.names.setdefault(id(parameter), f"{path}.{name}".lstrip("."))

    def _consider(self, module: nn.Module) -> None:
        """A wrapper round a known model brings no parameters of its own."""
        model = self.outermost(module)
        if model not in self._paths and any(id(each) not in self.names for each in model.parameters()):
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(model).__name__).lower()
            free = (each for each in chain([name], (f"{name}_{n}" for n in count(2))) if each not in self.classes)
            self._adopt(model, next(free))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
            try:
                yield
            finally:
                self.stack.clear()

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.stack and module not in self._paths:
            self._consider(module)
        paths = self._paths.get(module)
        if paths is None:
            return
        path = paths[0] if len(paths) == 1 else self._shared_path(module, paths)
        if self.on_enter is not None:
            self.on_enter(module, path, args)
        self.stack.append((module, path))
        self.calls += 1
        self._moved(path)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.stack and self.stack[-1][0] is module:
            self.stack.pop()
            self._moved(self.stack[-1][1] if self.stack else "")
            if not self.stack and self.on_return is not None:
                self.on_return(output)

    def _shared_path(self, module: nn.Module, paths: list[str]) -> str:
        """The path of a shared module under its caller. Several there are used in order, as in a Sequential."""
        caller = self.stack[-1][1] if self.stack else ""
        below = [path for path in paths if not caller or path.startswith(f"{caller}.")] or paths
        nearest = [path for path in below if path.count(".") == min(each.count(".") for each in below)]
        earlier_calls = self._shared_calls[id(module), caller]
        self._shared_calls[id(module), caller] += 1
        return nearest[earlier_calls % len(nearest)]

    def _moved(self, path: str) -> None:
        if not in_backward():
            self._forward_depth = len(self.stack)
        if torch.is_grad_enabled() and (start := torch.autograd._get_sequence_nr()) >= self._node_starts[-1]:
            self._node_starts.append(start)
            self._node_paths.append(path)

    def locate(self) -> tuple[str, bool, bool]:
        """The running operator's module, whether this is the backward pass, and whether it is recomputing."""
        if not in_backward():
            return self.stack[-1][1] if self.stack else "", False, False
        if len(self.stack) > self._forward_depth:
            return self.stack[-1][1], True, True
        node = torch._C._current_autograd_node()
        if node is None:
            return "", True, False
        if (parameter := getattr(node, "variable", None)) is not None:
            return self.names.get(id(parameter), "").rpartition(".")[0], True, False
        # Autograd is off in a backward pass, unless a checkpoint is recomputing or the graph is to be kept.
        recomputing = torch.is_grad_enabled() and not torch._C._autograd._get_current_graph_task_keep_graph()
        return self._node_paths[bisect_right(self._node_starts, node._sequence_nr()) - 1], True, recomputing


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1

"""`torch.compile` marks a region, forward and backward, and compiles nothing."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule, trace_rules

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.patching import always, around, assign, nothing
from runcast.sources.tracing.logical.autocast import RMS_NORM


class CompiledRegions:
    def __init__(self) -> None:
        self._inside = False
        # Autograd numbers its nodes in order of creation. Those between an even and the next odd entry were compiled.
        self._edges: list[int] = []

    def covers_now(self) -> bool:
        node = None if self._inside or not self._edges else torch._C._current_autograd_node()
        return self._inside if node is None else bisect_right(self._edges, node._sequence_nr()) % 2 == 1

    def _switch(self, inside: bool) -> None:
        if inside != self._inside:
            self._inside = inside
            self._edges.append(torch.autograd._get_sequence_nr())

    def _marked(self, function: Callable[..., Any], inside: bool) -> Callable[..., Any]:
        @wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            before = self._inside
            self._switch(inside)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(before)

        return marked

    def install(self, gpu: EmulatedGpu) -> None:
        @around(torch, "compile")
        def compile(original: Any, model: Any = None, **options: Any) -> Any:
            if model is None:
                return partial(compile, original, **options)
            if options.get("disable"):
                return model
            if options.get("mode") in ("reduce-overhead", "max-autotune"):
                gpu.uses_cuda_graphs = True
                gpu.note("torch.compile's CUDA graphs are not counted, so a step that the host bounds will be faster.")
            fuses = options.get("backend") not in ("eager", "aot_eager")
            if not isinstance(model, nn.Module):
                return self._marked(model, fuses)
            wrapper = OptimizedModule(model, None)  # type: ignore[arg-type]
            wrapper.forward = wraps(model.forward)(self._marked(model.__call__, fuses))
            return wrapper

        @around(torch.compiler, "disable")
        def disable(original: Any, fn: Any = None, *args: Any, **kwargs: Any) -> Any:
            if fn is None:
                return partial(disable, original)
            return fn if isinstance(fn, type | nn.Module) else self._marked(fn, False)

        @around(torch.autograd.function.BackwardCFunction, "apply", "apply_boxed")
        def backward(original: Any, context: Any, *args: Any) -> Any:
            """torch.compile lets a function leave out its last inputs' gradients, and scripts rely on that."""
            gradients = original(context, *args)
            if not (isinstance(gradients, tuple) and self.covers_now()):
                return gradients
            return gradients + (None,) * (len(context.needs_input_grad) - len(gradients))

        RMS_NORM.widens = torch.__version__ >= "2.12"
        assign(OptimizedModule, _initialize=nothing)
        assign(trace_rules, get_torch_obj_rule_map=cache(always({})))  # it rejects the stand-ins for CUDA
        # TorchScript would compile the stand-ins' own source. Its operators are the same without it.
        torch.jit._state.disable()

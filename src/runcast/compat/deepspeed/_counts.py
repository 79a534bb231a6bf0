"""Forward counts and times, kept on the modules themselves as DeepSpeed keeps them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.base.timing.clocks import Clock
from runcast.measure.device_clocks import wall_clock_for
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.switching import uncompiled
from runcast.trace.summary import Summary, ancestors, rows_of, trace_of

_ATTRIBUTES = ("__flops__", "__macs__", "__params__", "__duration__")
# torch calls this in place of a module if it is set, and leaves it out of copies and pickles.
_CALL_SLOT = "_compiled_call_impl"


def _read(module: nn.Module, name: str) -> Any:
    if name not in vars(module):
        raise RuncastError("a module's figures can be read only between start_profile() and end_profile().")
    return vars(module)[name]


def get_module_flops(module: nn.Module) -> int:
    """Gives a module's flops, with its children's."""
    return sum(_read(part, "__flops__") for part in module.modules())


def get_module_macs(module: nn.Module) -> int:
    """Gives a module's MACs, with its children's."""
    return sum(_read(part, "__macs__") for part in module.modules())


def get_module_duration(module: nn.Module) -> float:
    """Gives a module's seconds, with its children's."""
    return _read(module, "__duration__")


def params_of(module: nn.Module) -> int:
    return _read(module, "__params__")


class _Overhead:
    """A clock for the recorder that adds up the time from each operator's end until it has been written down."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: Any = None
        self.total_seconds = 0.0

    def mark(self) -> Any:
        self._last = self._clock.mark()
        return self._last

    def seconds(self, start: Any, end: Any) -> float:
        return self._clock.seconds(start, end)

    def recorded(self, _: object) -> None:
        if self._last is not None:
            self.total_seconds += self.seconds(self._last, self._clock.mark())
        self._last = None


class ModuleCounts:
    """The counters on a model's modules.

    `__flops__` and `__macs__` are a module's own; `__params__` and `__duration__` include its children.

    The recorder runs only inside calls of the model's modules. So the loss, another model and the backward pass
    stay out of the figures, and an exception leaves torch as it was.
    """

    def __init__(self, model: nn.Module, ignored_classes: Iterable[type] = ()) -> None:
        self._named = dict(model.named_modules())
        classes = set(ignored_classes)
        ignored = (module for module in model.modules() if type(module) in classes)
        # Modules go by their ids or paths, since a metric's hash changes with its state.
        self._ignored = {id(part) for module in ignored for part in module.modules()}
        self._clock = wall_clock_for(device_of(model))
        self._running: Counter[str] = Counter()
        self._overhead = _Overhead(self._clock)
        self._replaced: list[tuple[nn.Module, Any]] = []
        self.counting = self.timing = True
        self.needs_gradients = False  # leaves out a validation pass between two training steps
        self.notes: dict[str, None] = {}
        self.reset()

    def reset(self) -> None:
        self.notes.clear()
        for module in self._named.values():
            weights = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))
            # ZeRO-3 empties its parameters and keeps their sizes aside.
            params = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
            vars(module).update(zip(_ATTRIBUTES, (0, 0, params, 0.0), strict=True))

    def start(self) -> None:
        """Wrap each module's call, which a pair of hooks cannot do safely. A compiled module is timed whole."""
        for module in self._named.values():
            earlier = getattr(getattr(vars(module).get(_CALL_SLOT), "func", None), "__self__", None)
            if isinstance(earlier, ModuleCounts):  # never ended, so it would count each call a second time
                earlier.stop()
                earlier._named = {}  # the figures on the modules are this profile's now
        compiled = {path for path, part in self._named.items() if vars(part).keys() & {_CALL_SLOT, "dynamo_ctx"}}
        for path, module in self._named.items():
            if compiled.isdisjoint(ancestors(path)[:-1]):
                before = vars(module).get(_CALL_SLOT)
                self._replaced.append((module, before))
                vars(module)[_CALL_SLOT] = partial(self._call, path, before or module._call_impl)

    def stop(self) -> None:
        while self._replaced:
            module, before = self._replaced.pop()
            vars(module).pop(_CALL_SLOT, None)
            if before is not None:
                vars(module)[_CALL_SLOT] = before

    def end(self) -> None:
        self.stop()
        for module in self._named.values():
            for name in _ATTRIBUTES:
                vars(module).pop(name, None)

    def add(self, called: nn.Module, summary: Summary) -> None:
        """Charge the profile of one call to the modules that ran."""
        parts = dict(uncompiled(called).named_modules(remove_duplicate=False))
        for (path, _, _), figures in rows_of(trace_of(summary)).items():
            part = next(parts[each] for each in reversed(ancestors(path)) if each in parts)
            if id(part) not in self._ignored and "__macs__" in vars(part):
                vars(part)["__flops__"] += figures.flops
                vars(part)["__macs__"] += figures.macs
        self.notes |= dict.fromkeys(f"{name} has no formula and is not counted." for name in summary.uncounted)

    def _call(self, path: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = self._named[path]
        call = partial(original, *args, **kwargs)
        in_backward = torch._C._current_graph_task_id() != -1  # checkpointing calls modules again there
        if in_backward or (self.needs_gradients and not torch.is_grad_enabled() and not self._running.total()):
            return call()
        if self._running.total() or not self.counting:
            with self._timed(path):
                return call()
        live = LiveRecording(Recorder(uncompiled(module), clock=self._overhead if self.timing else None))
        live.recorder.on_record = self._overhead.recorded
        with live.recording(), self._timed(path):
            output = call()
        self.add(module, Summary(live.trace()))
        return output

    @contextmanager
    def _timed(self, path: str) -> Iterator[None]:
        """The time also goes to each ancestor that is not itself running: a list, or a root whose encoder is called."""
        charged = [each for each in ancestors(path) if not self._running[each]]
        self._running.update(charged)
        overhead_seconds, start = self._overhead.total_seconds, self._clock.mark()
        try:
            yield
        finally:
            seconds = self._clock.seconds(start, self._clock.mark()) - (self._overhead.total_seconds - overhead_seconds)
            self._running.subtract(charged)
            for each in charged if self.timing else ():
                vars(self._named[each])["__duration__"] += max(seconds, 0.0)


def device_of(model: nn.Module) -> torch.device:
    """Gives the device on which to wait for the model's work."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))

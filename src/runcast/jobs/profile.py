"""Profiling a model, a saved profile or a stretch of the user's own code."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.base.files.writing import StrPath, write_text
from runcast.sources.workloads.naming import Published, find_published, is_factory
from runcast.sources.workloads.trace_cache import entry_for, read_entry, write_entry
from runcast.trace.looping import with_loop
from runcast.trace.rescaling import at_batch
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace_file import FORMAT, read_trace, trace_from
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from torch import nn

# Turned off by a caller that wants a profile only if it is at hand.
may_trace: ContextVar[bool] = ContextVar("may_trace", default=True)


class NotTraced(Exception):
    """The profile would need a new trace."""


class Profile(Summary):
    """What a workload computes and holds. `runcast.profile` and `runcast.load` make one."""

    def __repr__(self) -> str:
        return f"<Profile of {self.name}: {self.macs:,} MACs, {self.params:,} parameters>"

    def __str__(self) -> str:
        from runcast.views.terminal.profile_tree import profile_text

        return profile_text(self)

    def _repr_html_(self) -> str:
        from runcast.views.pages.profile_page import notebook_view

        return notebook_view(self)

    def save_html(self, path: StrPath) -> None:
        """One file that needs no network: a flame chart, a roofline plot and a memory timeline."""
        from runcast.views.pages.profile_page import profile_page

        write_text(path, profile_page(self))

    def save_chrome_trace(self, path: StrPath) -> None:
        """For Perfetto or chrome://tracing."""
        from runcast.views.chrome_trace import chrome_trace

        write_text(path, chrome_trace(self))


def load(path: StrPath) -> Profile:
    """Open a saved profile. This never imports torch."""
    return Profile(read_trace(path))


def saved_profile(model: object) -> Profile | None:
    """`model` as a profile, if it is one or is the path of one."""
    if isinstance(model, Profile):
        return model
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model).expanduser()
    if not os.path.isfile(path):
        if path.name.lower().endswith((".json", ".json.gz")):
            raise RuncastError(f"cannot read {path}: there is no such file.")
        return None
    document = read_json(path)
    is_profile = isinstance(document, dict) and document.get("format") == FORMAT
    if isinstance(document, dict) and not is_profile and {"macs", "phases"} <= document.keys():
        raise RuncastError(f"{path} holds a profile's figures but not its trace. Save the profile with -o, not --json.")
    return Profile(trace_from(document, path)) if is_profile else None


def profile(
    model: "nn.Module | Profile | Published | StrPath",
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | str | None = None,
    measure: bool = False,
    weight_free: bool | None = None,
    **options: Any,
) -> Profile:
    """Count what `model` computes, moves and holds. The model comes back untouched.

    `model` is a module, a preset, a Hugging Face id, a config.json or its folder, "timm:NAME", "file.py:factory" or a
    saved profile. `options` are the workload options, such as mode, batch, seq and dtype. `measure` also runs and
    times it on this machine. `weight_free` forces a trace with or without real tensors. `loss` is a function of the
    output, "cross-entropy", "mse" or "file.py:function".
    """
    settings = Options.from_dict(options)
    if (saved := saved_profile(model)) is not None:
        if args is not None or kwargs or loss or measure:
            raise RuncastError("a saved profile cannot be run again. Give the model that it was made from.")
        return _adjusted(saved, settings, {name for name, value in options.items() if value is not None})
    if measure and weight_free:
        raise RuncastError("measure runs the model, so it cannot be weight_free.")
    if loss is not None and settings.mode != "train" and isinstance(loss, str):
        raise RuncastError(f'loss needs mode "train", but the mode is "{settings.mode}".')

    source: Any = model
    if isinstance(model, str | os.PathLike) and not is_factory(name := os.fspath(model).strip()):
        source = find_published(name)
    runs, own_loss = measure or weight_free is False, isinstance(loss, str) and is_factory(loss)
    entry, told = None, {"args": args, "kwargs": kwargs or {}, "loss": loss}
    if isinstance(source, Published) and not (runs or own_loss):
        if settings.quantize and settings.mode != "train" and not source.is_quantized:  # a what-if on one trace
            whole = profile(source, args, kwargs, **{name: options[name] for name in options.keys() - {"quantize"}})
            return _adjusted(whole, Options(quantize=settings.quantize), {"quantize"})
        entry = entry_for(source, settings, told)
    if entry and (kept := read_entry(entry)):
        return Profile(kept)
    if not may_trace.get():
        raise NotTraced

    from runcast.sources.tracing.equal_layers import trace_equal_layers
    from runcast.sources.tracing.workload_trace import trace_workload, with_probe
    from runcast.sources.workloads.loading import load_workload

    workload = load_workload(source, args, kwargs, options=settings, loss=loss, weights=runs)
    if measure:
        from runcast.measure.measured_profile import measure_profile

        return Profile(with_probe(workload, measure_profile(workload)))
    trace = (None if runs else trace_equal_layers(workload)) or trace_workload(workload, weight_free=weight_free)
    trace = with_probe(workload, trace, weight_free)
    if workload.repeat:
        trace = with_loop(trace, *workload.repeat)
    if entry:
        write_entry(entry, trace, map(type, workload.module.modules()))
    return Profile(trace)


def _adjusted(saved: Profile, asked: Options, given: set[str]) -> Profile:
    """A saved profile can change its batch and its what-if quantisation. All else is part of what was traced."""
    trace = trace_of(saved)
    for name in (field.name for field in fields(Options) if field.name in given - {"batch", "quantize"}):
        if getattr(asked, name) != getattr(trace.options, name) and name != "trust_remote_code":
            raise RuncastError(
                f"the profile of {trace.name} was made with {name} {getattr(trace.options, name)}. "
                f"For {getattr(asked, name)}, give the model instead of its profile."
            )
    if asked.batch is not None:
        trace = at_batch(trace, asked.batch)
    if asked.quantize not in (None, trace.options.quantize):
        if replace(trace.options, quantize=asked.quantize).is_qlora and trace.options.storage_dtype != "fp32":
            raise RuncastError(
                f"QLoRA keeps what it does not quantise in fp32, and the profile of {trace.name} has it in "
                f"{trace.options.dtype}. Give the model instead of its profile."
            )
        quantize = None if asked.quantize == "none" else asked.quantize
        trace = replace(trace, options=replace(trace.options, quantize=quantize), measured=None)
    return saved if trace is trace_of(saved) else Profile(trace)


class Recording:
    """What `runcast.profiling` yields."""

    def __init__(self, current: Callable[[], Profile]) -> None:
        self._current = current

    @property
    def profile(self) -> Profile:
        """All that the block has run so far."""
        return self._current()


@contextmanager
def profiling(model: "nn.Module | None" = None, *, measure: bool = False) -> Iterator[Recording]:
    """Record whatever the block runs, such as a few steps of a training loop.

    `model` gives the module paths, and other models go by their class. The code runs for real, and its effects stay.
    `measure` also times each operator.
    """
    import torch

    from runcast.measure.device_clocks import clock_for
    from runcast.sources.tracing.live import LiveRecording
    from runcast.sources.tracing.recorder.dispatch_mode import Recorder
    from runcast.sources.tracing.switching import uncompiled

    if not isinstance(model, torch.nn.Module | None):
        raise RuncastError(f"profiling needs the torch.nn.Module that the block runs, not {type(model).__name__}.")
    weights = () if model is None else model.parameters()
    clock = clock_for(next((each.device for each in weights), torch.device("cpu"))) if measure else None
    live = LiveRecording(Recorder(None if model is None else uncompiled(model), clock=clock))
    with live.recording():
        yield Recording(lambda: Profile(live.trace()))


def register_formula(
    operator: object, *, macs: Callable[..., int] | None = None, flops: Callable[..., int] | None = None
) -> None:
    """Count an operator of your own: a `torch.ops` entry, a `torch.library.custom_op` or "library::name".

    Each function gets the operator's arguments, whose tensors have shapes but perhaps no values. `flops` is the
    arithmetic beyond the two FLOPs of each MAC.
    """
    from runcast.sources.tracing.recorder.custom import register

    register(operator, macs, flops)

"""Profiling a model, a saved profile or a stretch of the user's own code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath, write_text
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.sources.kinds.saved_profile import CANNOT_RUN
from runcast.sources.model import ModelSource
from runcast.sources.workloads.naming import Published
from runcast.trace.source import Source
from runcast.trace.summary import Summary, trace_of
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from torch import nn


class Profile(Summary):
    """What a workload computes and holds. `runcast.profile` and `runcast.load` make one."""

    def __repr__(self) -> str:
        return f"<Profile of {self.name}: {self.macs:,} MACs, {self.params:,} parameters>"

    def __str__(self) -> str:
        from runcast.views.reports.profile import profile_report
        from runcast.views.terminal.render import report_text

        return report_text(profile_report(self))

    def _repr_html_(self) -> str:
        from runcast.views.html import notebook_html
        from runcast.views.reports.profile import profile_report

        return notebook_html(profile_report(self))

    def save_html(self, path: StrPath) -> None:
        """One file that needs no network: a flame chart, a roofline plot and a memory timeline."""
        from runcast.views.html import html_file
        from runcast.views.reports.profile import profile_report

        write_text(path, html_file(profile_report(self, for_page=True)))

    def save_chrome_trace(self, path: StrPath) -> None:
        """For Perfetto or chrome://tracing."""
        from runcast.views.chrome_trace import chrome_trace

        write_text(path, chrome_trace(self))


def load(path: StrPath) -> Profile:
    """Open a saved profile. This never imports torch."""
    from runcast.trace.trace_file import read_trace  # only here, since its checks are slow to import

    return Profile(read_trace(path))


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
    source = source_of(model, ModelInputs(args, kwargs, loss, weight_free))
    workload = source.workload(options)
    if measure:
        return Profile(_measured(source, workload))
    trace = source.trace(workload)
    return model if isinstance(model, Profile) and trace is trace_of(model) else Profile(trace)


def _measured(source: Source, workload: Options) -> Trace:
    if not isinstance(source, ModelSource):
        raise RuncastError(CANNOT_RUN)
    if source.inputs.weight_free:
        raise RuncastError("measure runs the model, so it cannot be weight_free.")

    from runcast.measure.measured_profile import measure_profile
    from runcast.sources.tracing.workload_trace import with_probe

    loaded = source.load(workload, weights=True)
    return with_probe(loaded, measure_profile(loaded))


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

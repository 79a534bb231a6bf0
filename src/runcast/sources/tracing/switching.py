"""Switching a recorder on, and turning what it saw into a trace."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from runcast.sources.tracing.logical.autocast import meta_autocast
from runcast.sources.tracing.logical.jagged import jagged_attention
from runcast.sources.tracing.logical.logical_operators import logical_operators
from runcast.sources.tracing.recorder.axes import BATCH, TOKENS, Mark, stamps_of
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.process_lock import ONE_AT_A_TIME
from runcast.sources.tracing.recorder.storages import dtype_name
from runcast.sources.tracing.weightless.literals import keeping_literals
from runcast.sources.tracing.weightless.meta_execution import Weightless
from runcast.sources.workloads.inferring import position_limit
from runcast.sources.workloads.windows import attention_windows
from runcast.trace.trace import Parameter, Segment, Trace
from runcast.trace.workload_options import Options


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, so that paths are the same with and without it."""
    return dict(module.named_children()).get("_orig_mod", module)


@contextmanager
def listening(recorder: Recorder) -> Iterator[None]:
    weight_free = isinstance(recorder.execute, Weightless)
    with ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        stack.callback(recorder.storages.close)
        # Left to itself, the compiler would skip each function that it met here, and go on skipping it afterwards.
        # This also imports it now. Imported by some operator's meta kernel, it would keep that operator's tensors.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(logical_operators(weight_free=weight_free))
        stack.enter_context(jagged_attention())
        if weight_free:
            stack.enter_context(meta_autocast())
            stack.enter_context(keeping_literals())
        stack.enter_context(recorder.modules.watching())
        stack.enter_context(recorder)
        yield


def stamp_input(recorder: Recorder, tensor: torch.Tensor, batch: int | None, seq: int | None) -> None:
    """Mark the leading axes whose sizes are the batch and the padded prompt's."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return
    leading = list(tensor.shape[:2])
    marks = [Mark(BATCH, leading.index(batch), 1, batch)] if batch is not None and batch in leading else []
    axes = [axis for axis, size in enumerate(leading) if size == seq and all(mark.axis != axis for mark in marks)]
    if axes and seq is not None and seq > 1:
        marks.append(Mark(TOKENS, axes[0], 1, seq))
    recorder.storages.find(tensor).stamps = stamps_of(marks, tensor.stride())


def mark_gradients(recorder: Recorder, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, parameter in parameters:
        if parameter.grad is not None:
            recorder.storages.claim(parameter.grad, "gradient", name)


def caches_in(output: Any) -> list[Any]:
    """The key-value caches and recurrent states that a transformers model returns."""
    if isinstance(output, dict):
        output = tuple(output.values())
    values = output if isinstance(output, tuple) else ()
    return [value for value in values if type(value).__name__.endswith("Cache")]


def mark_cache(recorder: Recorder, value: Any, depth: int = 10) -> None:
    if isinstance(value, torch.Tensor):
        block = recorder.storages.find(value)
        if value.is_floating_point() and block.role in ("activation", "input"):
            block.role = "kv_cache"
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            mark_cache(recorder, item, depth - 1)
    elif (
        depth and any(word in type(value).__name__ for word in ("Cache", "Layer")) and not isinstance(value, nn.Module)
    ):
        mark_cache(recorder, getattr(value, "__dict__", None), depth - 1)


def described(parameters: Mapping[str, torch.Tensor]) -> list[Parameter]:
    return [
        Parameter(name, tuple(each.shape), dtype_name(each.dtype), each.requires_grad)
        for name, each in parameters.items()
    ]


def assemble(
    name: str,
    options: Options,
    recorder: Recorder,
    segments: Sequence[Segment],
    parameters: Iterable[Parameter],
    notes: Iterable[str],
) -> Trace:
    models = dict(recorder.modules.models)
    limits = filter(None, map(position_limit, models.values()))
    windows = [(prefix, *each) for prefix, model in models.items() for each in attention_windows(model).items()]
    libraries = (library for library in ("torch", "transformers") if library in sys.modules)
    return Trace(
        name=name,
        options=options,
        segments=tuple(segments),
        modules=recorder.modules.classes | {"": recorder.modules.classes[""] or name},
        parameters=(*parameters, *recorder.packed_parameters),
        notes=tuple(dict.fromkeys((*notes, *recorder.notes))),
        versions={library: str(sys.modules[library].__version__) for library in libraries},
        max_context=next(limits, None),
        windows={f"{prefix}.{path}".strip("."): window for prefix, path, window in windows},
        checkpoint=recorder.checkpoint,
        job_options=recorder.job_options,
        unpriced_bytes=recorder.unpriced_bytes,
        probe=() if recorder.hid_batch and options.batch == 1 else None,
    )


def unnested(trace: Trace, models: Sequence[str]) -> Trace:
    """A recording without a root that found just one model gets that model's own paths."""
    if len(models) != 1 or not models[0]:
        return trace

    @cache
    def own(path: str) -> str:
        return "" if path == models[0] else path.removeprefix(f"{models[0]}.")

    segments = (
        replace(
            segment,
            ops=tuple(op._replace(module=own(op.module)) for op in segment.ops),
            storages=tuple(each._replace(name=own(each.name)) if each.name else each for each in segment.storages),
        )
        for segment in trace.segments
    )
    return replace(
        trace,
        segments=tuple(segments),
        modules={own(path): kind for path, kind in trace.modules.items()},
        parameters=tuple(each._replace(name=own(each.name)) for each in trace.parameters),
        windows={own(path): window for path, window in trace.windows.items()},
    )

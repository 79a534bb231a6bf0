"""Recording whatever torch runs for one logical operator as that operator alone, forward and backward.

Two identity nodes bracket it in the autograd graph. The engine runs nodes in reverse order of creation, so all that
runs between the closing node and the opening one is this operator's backward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from runcast.sources.tracing.logical.selective import attention_was_kept, keep_attention
from runcast.sources.tracing.recorder.describing import Operand
from runcast.sources.tracing.recorder.dispatch_mode import Recorder, current_recorder
from runcast.sources.tracing.recorder.real import Real
from runcast.sources.tracing.recorder.shapes import meta_like
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.tracing.weightless.meta_execution import Weightless
from runcast.sources.workloads.tensors import map_arguments, tensors_in
from runcast.trace.strides import dense_strides


@dataclass(frozen=True, slots=True)
class Logical:
    name: str
    args: Mapping[str, Any]
    run: Callable[[Mapping[str, Any]], Sequence[torch.Tensor]]  # the real thing, given `args`
    outputs: Sequence[Operand]  # as a GPU lays them out
    state: Operand  # what a GPU kernel keeps for its backward pass
    keeps_inputs: bool = True  # whether that pass needs these too
    keeps_output: bool = True
    scratch_bytes: int = 0  # the most that a real run may allocate on the way


@dataclass(slots=True)
class _Backward:
    """Holds no tensor between the passes, except through autograd, so that lifetimes and checkpoints stay true."""

    recorder: Recorder
    name: str
    args: Mapping[str, Any]
    needs: tuple[bool, ...]
    held: tuple[Any, ...] | None = None
    start: Any = None


def listener(*tensors: torch.Tensor) -> Recorder | None:
    """The recorder that is to see an operator on these tensors whole, or None where its parts are better."""
    unusual = any(
        tensor.is_nested or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) for tensor in tensors
    )
    return None if unusual or torch._C._are_functorch_transforms_active() else current_recorder()


def dense_operand(shape: Sequence[int], dtype: torch.dtype, like: Sequence[int] | None = None) -> Operand:
    return Operand(torch.Size(shape), dense_strides(shape, like), dtype)


def _dense(tensor: torch.Tensor) -> Operand:
    return dense_operand(tensor.shape, tensor.dtype, tensor.stride())


def _laid_out(tensor: torch.Tensor, like: Operand) -> torch.Tensor:
    if tensor.stride() == like.strides or tensor.shape != like.shape:
        return tensor
    if on_meta(tensor):  # torch would ask a script's stand-in for its device, and believe it
        return meta_like(like._replace(dtype=tensor.dtype))
    return tensor.new_empty_strided(like.shape, like.strides).copy_(tensor)


class _Open(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.pending, ctx.inputs = backward, [_dense(tensor) for tensor in inputs]
        ctx.set_materialize_grads(False)
        return tuple(tensor.view_as(tensor) for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pending: _Backward = ctx.pending
        recorder = pending.recorder
        if pending.held is not None:
            marks = (pending.start, recorder.clock.mark()) if recorder.clock else None
            recorder.muted = False
            if all(gradient is not None for gradient in gradients):
                with recorder.unseen():
                    gradients = tuple(map(_laid_out, gradients, ctx.inputs)) if recorder.execute else gradients
                saved = iter(pending.held)
                args = tree_map(lambda value: next(saved) if value is torch.Tensor else value, pending.args)
                recorder.record_logical(f"{pending.name}_backward", args | {"needs": pending.needs}, gradients, marks)
            pending.held = None
        return None, *gradients


class _Close(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, kept: list[torch.Tensor], *outputs: torch.Tensor) -> Any:
        ctx.pending, ctx.keeps_inputs = backward, len(kept) > 1
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pending: _Backward = ctx.pending
        recorder, saved = pending.recorder, ctx.saved_tensors  # reading these makes a checkpoint recompute
        # Dropout keeps no input. Its gradient has the same shape, and is what the kernel reads.
        pending.held = (*saved, *gradients) if ctx.keeps_inputs else (*gradients, *saved)
        pending.start = recorder.clock.mark() if recorder.clock else None
        recorder.muted = True
        return None, None, *gradients


class _Shapes(torch.autograd.Function):
    """The operator itself, without weights."""

    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Operand], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.inputs = [_dense(tensor) for tensor in inputs]
        ctx.set_materialize_grads(False)
        return tuple(map(meta_like, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        return None, *_Shapes.apply(ctx.inputs, *given)  # differentiable again, for gradient penalties


def run_logical(recorder: Recorder, logical: Logical) -> Sequence[torch.Tensor]:
    inputs = tensors_in(list(logical.args.values()))
    needs = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs)
    learning = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
    pending = _Backward(recorder, logical.name, map_arguments(lambda _: torch.Tensor, dict(logical.args)), needs)
    if isinstance(recorder.execute, Real):
        recorder.execute.reserve(logical.scratch_bytes, recorder)
    with recorder.unseen():
        learning = _Open.apply(pending, *learning) if learning else []
        start = recorder.clock.mark() if recorder.clock else None
        if isinstance(recorder.execute, Weightless):
            outputs = _Shapes.apply(logical.outputs, *learning) if learning else tuple(map(meta_like, logical.outputs))
        else:
            opened, wanted = iter(learning), iter(needs)
            outputs = logical.run(
                map_arguments(lambda each: next(opened) if next(wanted) else each, dict(logical.args))
            )
        marks = (start, recorder.clock.mark()) if recorder.clock else None
        if isinstance(recorder.execute, Real):
            outputs = tuple(map(_laid_out, outputs, logical.outputs))
        state = [meta_like(logical.state)] if learning else []
    if logical.name == "attention" and attention_was_kept():
        recorder.record_logical("empty_like", {"self": inputs[0]}, [*outputs, *state])
    else:
        recorder.record_logical(logical.name, logical.args, [*outputs, *state], marks)
    if logical.name == "attention":
        keep_attention(inputs, [*outputs, *state])
    if not learning:
        return outputs
    with recorder.unseen():
        # `.data` has a version counter of its own, so keeping it forbids no in-place operator that torch allows.
        kept = [tensor.data for tensor in inputs] if logical.keeps_inputs else []
        if logical.keeps_output:
            kept.append(outputs[0].data)
        closed: Sequence[torch.Tensor] = _Close.apply(pending, kept + state, *outputs)
    return closed

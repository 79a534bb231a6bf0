"""Linear attention, state-space layers and their short convolutions, as one operator each.

A GPU runs them with the kernels of flash-linear-attention, mamba-ssm and causal-conv1d. transformers spells each out
in a function with the same arguments, for machines without those packages. Either function is recognised by its name.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from runcast.sources.tracing.logical.grouping import Logical, dense_operand, listener, run_logical
from runcast.sources.tracing.recorder.describing import Operand
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.real import Real
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.tracing.weightless.meta_execution import Weightless
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.formulas.scans import CHUNK_TOKENS, scan_pass

_PACKAGES = ("transformers.", "transformers_modules.", "fla.ops.", "mamba_ssm.", "causal_conv1d.")
_PACKAGE_OF_RULE = {
    "gated_delta": "fla",
    "kda": "fla",
    "mamba": "mamba_ssm",
    "mamba2": "mamba_ssm",
    "": "causal_conv1d",
}
_FIRST_STATES = ("initial_state", "initial_states")
_LAST_STATES = ("output_final_state", "return_final_states", "return_last_state")
_REFERENCE_COPIES = 16  # of the states and scores of all chunks, that the spelled-out code holds at once


@dataclass(frozen=True, slots=True)
class _Form:
    """Where a function takes each operand. They go by position, since the packages name them differently."""

    rule: str  # empty for a convolution
    value: int
    key: int  # a convolution's weight
    updated_state: int | None = None  # that it changes in place


_DELTA_RULE, _KDA = _Form("gated_delta", value=2, key=1), _Form("kda", value=2, key=1)
_MAMBA, _MAMBA2 = _Form("mamba", value=0, key=3), _Form("mamba2", value=0, key=3)
_STATE_UPDATE = _Form("mamba2", value=1, key=4, updated_state=0)
_CONVOLUTION_UPDATE = _Form("", value=0, key=2, updated_state=1)
_FORMS = {
    "chunk_gated_delta_rule": _DELTA_RULE,
    "fused_recurrent_gated_delta_rule": _DELTA_RULE,
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "torch_recurrent_gated_delta_rule": _DELTA_RULE,
    "chunk_kda": _KDA,
    "fused_recurrent_kda": _KDA,
    "chunk_kimi_delta_attention": _KDA,
    "recurrent_kimi_delta_attention": _KDA,
    "selective_scan_fn": _MAMBA,
    "mamba_selective_scan": _MAMBA,
    "mamba_chunk_scan_combined": _MAMBA2,
    "mamba2_chunk_scan": _MAMBA2,
    "selective_state_update": _STATE_UPDATE,
    "mamba_selective_state_update": _STATE_UPDATE,
    "mamba2_selective_state_update": _STATE_UPDATE,
    "causal_conv1d_fn": _Form("", value=0, key=1),
    "causal_conv1d_update": _CONVOLUTION_UPDATE,
    "torch_causal_conv1d_update": _CONVOLUTION_UPDATE,
}
_ATTRIBUTES = ("chunk_gated_delta_rule", "recurrent_gated_delta_rule", "causal_conv1d_fn", "causal_conv1d_update")


@contextmanager
def logical_scans() -> Iterator[None]:
    """Each function is replaced where a module's code finds it, when that module is first called."""
    seen: set[type] = set()
    with ExitStack() as stack:

        def divert(namespace: MutableMapping[str, Any], names: Sequence[str]) -> None:
            for name in names:
                if form := _form_of(function := namespace.get(name)):
                    namespace[name] = _as_one_operator(function, form)
                    stack.callback(namespace.__setitem__, name, function)

        def on_enter(module: nn.Module, args: Any) -> None:
            if (kind := type(module)) not in seen:
                seen.add(kind)
                for base in kind.__mro__:
                    divert(getattr(sys.modules.get(base.__module__), "__dict__", {}), tuple(_FORMS))
            if "causal_conv1d_update" in vars(module):  # older releases of transformers choose them for each layer
                divert(vars(module), _ATTRIBUTES)

        stack.enter_context(register_module_forward_pre_hook(on_enter))
        yield


def packages_stood_for(namespace: Mapping[str, Any]) -> set[str]:
    """Those whose kernels a model's file calls, or spells out, in functions that become logical operators."""
    forms = (_form_of(namespace.get(name)) for name in _FORMS)
    return {_PACKAGE_OF_RULE[form.rule] for form in forms if form}


def _form_of(function: Any) -> _Form | None:
    """Where the package `kernels` is installed, transformers' functions are modules that name their kernel."""
    if isinstance(function, nn.Module):
        return _FORMS.get(getattr(function, "kernel_layer_name", ""))
    if not inspect.isfunction(function) or hasattr(function, "is_one_operator"):
        return None
    return _FORMS.get(function.__name__) if function.__module__.startswith(_PACKAGES) else None


@cache
def _as_one_operator(function: Callable[..., Any], form: _Form) -> Callable[..., Any]:
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    names = list(signature.parameters)

    @wraps(function, updated=())
    def one_operator(*positional: Any, **keywords: Any) -> Any:
        bound = signature.bind(*positional, **keywords)
        given = bound.arguments
        state_name = next((name for name in _FIRST_STATES if name in given), "")
        if form.updated_state is not None:
            state_name = names[form.updated_state]
        roles = {"value": names[form.value], "key": names[form.key], "state": state_name}
        others = [name for name, each in given.items() if _is_float(each) and name not in roles.values()]
        operands = {role: given.get(name) for role, name in roles.items()}
        operands["others"] = tuple(given[name] for name in others)
        recorder = _recorder_for(form, operands)
        if recorder is None:
            return function(*positional, **keywords)

        def run(args: Mapping[str, Any]) -> list[torch.Tensor]:
            given.update({name: args[role] for role, name in roles.items() if name})
            given.update(zip(others, args["others"], strict=True))
            results = tensors_in(function(*bound.args, **bound.kwargs))
            if not isinstance(recorder.execute, Real):  # the user's own run gets the function's own results
                return results
            return [results[0].to(args["value"].dtype), *(state.float() for state in results[1:])]

        gives_state = any(given.get(name) for name in _LAST_STATES)
        logical = _scan(form, operands, run, gives_state) if form.rule else _convolution(operands, run)
        if form.updated_state is not None:
            logical = replace(logical, args={**logical.args, "in_place": True})
        outputs = run_logical(recorder, logical)
        if gives_state:
            return tuple(outputs)
        return (outputs[0], None) if form in (_DELTA_RULE, _KDA) else outputs[0]

    one_operator.is_one_operator = True  # type: ignore[attr-defined]
    return one_operator


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _recorder_for(form: _Form, operands: Mapping[str, Any]) -> Recorder | None:
    value = operands["value"]
    recorder = listener(*tensors_in(list(operands.values())))
    if recorder is None or not value.numel():
        return None
    if isinstance(recorder.execute, Weightless) and not on_meta(value):  # a script's tensors on the host
        return None
    differentiates_update = form.updated_state is not None and torch.is_grad_enabled() and value.requires_grad
    return None if differentiates_update else recorder  # those kernels have no backward pass


def _like(tensor: torch.Tensor) -> Operand:
    return dense_operand(tensor.shape, tensor.dtype, tensor.stride())


def _convolution(operands: Mapping[str, Any], run: Any) -> Logical:
    value = operands["value"]
    return Logical(
        name="short_convolution",
        args=operands,
        run=run,
        outputs=[_like(value)],
        state=dense_operand((0,), value.dtype),
        keeps_output=False,
        scratch_bytes=12 * value.numel(),
    )


def _scan(form: _Form, operands: Mapping[str, Any], run: Any, gives_state: bool) -> Logical:
    value = operands["value"]
    rule = "mamba" if form is _STATE_UPDATE and value.ndim == 2 else form.rule
    part = scan_pass(rule, tuple(value.shape), tuple(operands["key"].shape))
    state_shapes = {"mamba": (part.key_dim,), "mamba2": (part.value_dim, part.key_dim)}
    state_shape = (part.batch, part.heads, *state_shapes.get(rule, (part.key_dim, part.value_dim)))
    outputs = [_like(value) if rule == "mamba" else dense_operand(value.shape, value.dtype)]
    if gives_state:
        outputs.append(dense_operand(state_shape, torch.float32))
    # The delta rule keeps the solution of each chunk's triangular system. Mamba's kernels work all out again.
    saved = (0,) if rule.startswith("mamba") else (*value.shape[:-1], CHUNK_TOKENS[rule])
    return Logical(
        name="scan",
        args={**operands, "rule": rule, "gives_state": gives_state},
        run=run,
        outputs=outputs,
        state=dense_operand(saved, value.dtype),
        keeps_output=False,
        scratch_bytes=4 * _REFERENCE_COPIES * part.spelled_out_elements(CHUNK_TOKENS[rule]),
    )

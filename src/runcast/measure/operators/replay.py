"""Running one call of a trace again, for real, on made-up operands."""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import ceil
from typing import Any

import torch
from torch.nn import functional

from runcast.base.errors import RuncastError
from runcast.measure.operators.operands import TORCH_DTYPES, Operands
from runcast.sources.workloads import tensors
from runcast.sources.workloads.stepping import make_optimizer
from runcast.trace.trace import Call, Tensor

Run = Callable[[], Any]

MAX_VARIANTS = 24

_NOT_FINITE = ("inf", "-inf", "nan")
_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd")


def replay(call: Call, cold: Collection[int], operands: Operands) -> Run:
    """Makes a function that runs a traced call on real tensors.

    `cold` holds the positions among `call.inputs` that a real run would find out of the cache.
    """
    if call.name == "optimizer_step":
        return _optimizer_step(call, operands)
    cold_bytes = sum(tensor.stored_bytes for position, tensor in enumerate(call.inputs) if position in cold)
    logical = call.name.removesuffix("_backward")
    # A backward pass needs a forward pass for each set of operands, which would cost more than timing it.
    rotates = cold_bytes and not (logical in _LOGICAL and logical != call.name)
    variants = _variants(cold_bytes, operands) if rotates else 1
    hot: dict[int, torch.Tensor] = {}
    arguments = [_arguments(call, cold, hot, operands) for _ in range(variants)]
    if logical in _LOGICAL:
        return in_turn([_logical(call, _LOGICAL[logical], each) for each in arguments])
    overload = _find_overload(call)
    return in_turn([_bind(overload, each, operands.device) for each in arguments])


def _variants(cold_bytes: int, operands: Operands) -> int:
    return min(ceil(operands.pool_bytes / max(cold_bytes, 1)), MAX_VARIANTS)


def in_turn(runs: list[Run]) -> Run:
    turns = itertools.cycle(runs)
    return runs[0] if len(runs) == 1 else lambda: next(turns)()


def _arguments(call: Call, cold: Collection[int], hot: dict[int, torch.Tensor], operands: Operands) -> dict[str, Any]:
    positions = itertools.count()

    def real(value: Any, name: str) -> Any:
        if not isinstance(value, Tensor):
            return [real(item, name) for item in value] if isinstance(value, tuple) else value
        if (position := next(positions)) in cold:
            return operands.make(value, cold=True, written=name in call.mutated)
        if position not in hot:
            hot[position] = operands.make(value)
        return hot[position]

    arguments = {name: real(value, name) for name, value in call.args.items()}
    if operands.device.type == "cpu" and call.name.endswith("norm_backward"):
        # A trace has a GPU's fp32 statistics, where a CPU keeps them in the weights' type.
        like = arguments["input"] if arguments.get("weight") is None else arguments["weight"]
        arguments |= {name: arguments[name].to(like.dtype) for name in _STATISTICS if arguments.get(name) is not None}
    return arguments


def _find_overload(call: Call) -> Any:
    library, _, name = call.name.rpartition("::")
    for each in (name + "_", name) if call.mutated else (name,):
        packet = getattr(getattr(torch.ops, library or "aten"), each, None)
        if overload := getattr(packet, call.overload or "default", None):
            return overload
    raise RuncastError(f"{call.name} is not among torch's own operators. Record it as file.py:function.")


def _bind(overload: Any, arguments: Mapping[str, Any], device: torch.device) -> Run:
    values: dict[str, Any] = {}
    for declared in overload._schema.arguments:
        value = arguments.get(declared.name)
        if declared.name == "device":
            values["device"] = device
        elif isinstance(value, str) and "str" not in str(declared.type):  # a dtype, a memory format or an infinity
            values[declared.name] = (
                float(value) if value in _NOT_FINITE else TORCH_DTYPES.get(value) or getattr(torch, value)
            )
        elif declared.name in arguments:
            values[declared.name] = value
    return partial(overload, **values)


def _logical(call: Call, forward: Callable[[dict[str, Any], bool], Run], arguments: dict[str, Any]) -> Run:
    needs = arguments.get("needs")
    trains = needs is not None or len(call.outputs) > {"recurrent": 1 + len(arguments.get("state", ()))}.get(
        call.name, 1
    )
    inputs = tensors.tensors_in(arguments)
    if not trains:
        return forward(arguments, False)
    flags = needs or [tensor.is_floating_point() and tensor is not arguments.get("mask") for tensor in inputs]
    wanted = [tensor.requires_grad_() for tensor, needed in zip(inputs, flags, strict=False) if needed]
    run = forward(arguments, True)
    if needs is None:
        return run
    output = tensors.tensors_in(run())[0]
    return partial(torch.autograd.grad, output, wanted, torch.ones_like(output), retain_graph=True, allow_unused=True)


def _attention(given: dict[str, Any], trains: bool) -> Run:
    query, key, mask = given["query"], given["key"], given.get("mask")
    return partial(
        functional.scaled_dot_product_attention,
        *(query, key, given["value"], mask, given.get("dropout") or 0.0),
        is_causal=bool(given.get("causal")) and mask is None,
        enable_gqa=query.ndim > 2 and key.shape[-3] not in (1, query.shape[-3]),
    )


def _recurrent(given: dict[str, Any], trains: bool) -> Run:
    sequence, state, weights = given["input"], given["state"], given["weights"]
    steps, batch = given["steps"], state[0].shape[1]
    if sequence.ndim == 2:  # packed: the same steps and tokens, at the mean batch
        batch = max(1, sequence.shape[0] // steps)
        sequence = sequence[: steps * batch].reshape(steps, batch, -1)
        state = [each[:, :batch].contiguous() for each in state]
    function = getattr(torch, {"rnn": "rnn_tanh"}.get(given["cell"], given["cell"]))
    settings = (any(weight.ndim == 1 for weight in weights), given["layers"], given.get("dropout") or 0.0, trains)
    first_state = state if given["cell"] == "lstm" else state[0]
    return partial(function, sequence, first_state, weights, *settings, given["bidirectional"], len(sequence) != steps)


def _dropout(given: dict[str, Any], trains: bool) -> Run:
    return partial(functional.dropout, given["input"], given["p"] or 0.1)


def _rms_norm(given: dict[str, Any], trains: bool) -> Run:
    return partial(functional.rms_norm, given["input"], given["normalized_shape"], given["weight"])


def _optimizer_step(call: Call, operands: Operands) -> Run:
    """Weights, gradients and state are all cold."""
    kind, states = call.args["kind"], call.args["states"]
    size_bytes = (2 + states) * sum(tensor.stored_bytes for tensor in call.args["params"])
    steps: list[Run] = []
    for _ in range(_variants(size_bytes, operands)):
        rows = [
            [operands.make(tensor, cold=True, written=True).detach() for _ in range(2 + states)]
            for tensor in call.args["params"]
        ]
        settings = {"momentum": 0.9} if kind == "sgd" and states else {}
        optimizer = make_optimizer(kind, [row[0].requires_grad_() for row in rows], **settings)
        assert optimizer is not None
        for parameter, gradient, *state in rows:
            parameter.grad = gradient
            names = ("momentum_buffer",) if kind.startswith("sgd") else ("exp_avg", "exp_avg_sq")
            if state:
                optimizer.state[parameter] = {"step": torch.tensor(1.0), **dict(zip(names, state, strict=False))}
        steps.append(optimizer.step)
    return in_turn(steps)


_LOGICAL: dict[str, Callable[[dict[str, Any], bool], Run]] = {
    "attention": _attention,
    "recurrent": _recurrent,
    "dropout": _dropout,
    "rms_norm": _rms_norm,
}

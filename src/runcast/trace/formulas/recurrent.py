"""Recurrent layers. MACs are those of the products that an unfused layer runs."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor, tensors_in
from runcast.trace.work import Count, Product, RecurrentPass

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
# For each gate and hidden unit: two biases, a sum and an activation, and its share of the state's update.
_GATE_FLOPS = 5
_CELL_OF_MODE = ("rnn", "rnn", "lstm", "gru")


class _Needs(NamedTuple):
    """What gets a gradient in a backward pass."""

    input: bool
    first_state: bool
    weights: Sequence[bool]


def _directions(bidirectional: bool) -> int:
    return 2 if bidirectional else 1


def _count_layers(
    tokens: int,
    batch: int,
    steps: int,
    weights: Sequence[Tensor],
    cell: str,
    layers: int,
    directions: int,
    needs: _Needs | None = None,
) -> Count:
    """Counts the forward pass of these layers or, given `needs`, their backward pass."""
    each = len(weights) // (layers * directions)
    parts = []
    input_needs = bool(needs and needs.input)
    for layer in range(layers):
        output_needs = False
        for direction in range(directions):
            start = (layer * directions + direction) * each
            own = range(start, start + each)
            matrices = [index for index in own if len(weights[index].shape) == 2]
            from_input, from_state, *projection = (weights[index].elements for index in matrices)
            macs = tokens * (from_input + from_state + sum(projection))
            if needs is not None:
                if not (input_needs or needs.first_state or any(needs.weights[index] for index in own)):
                    continue
                output_needs = True
                macs = tokens * sum(weights[index].elements for index in matrices if needs.weights[index])
                macs += tokens * sum(projection)
                if input_needs:
                    macs += tokens * from_input
                macs += (tokens if needs.first_state else tokens - batch) * from_state
            rows, input_size = weights[matrices[0]].shape
            hidden_size = rows // GATES[cell]
            parts.append(RecurrentPass(batch, steps, tokens, input_size, hidden_size, GATES[cell], macs, bool(needs)))
        input_needs = output_needs
    return Count(sum(_GATE_FLOPS * tokens * part.gates * part.hidden_size for part in parts), tuple(parts))


@formula("recurrent", "recurrent recurrent_backward")
def recurrent(
    input: Tensor,
    state: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    cell: str,
    layers: int,
    bidirectional: bool,
    steps: int,
    needs: Any = None,
    **_: Any,
) -> Count:
    split = needs and _Needs(needs[0], any(needs[1 : 1 + len(state)]), needs[1 + len(state) :])
    tokens, packed = prod(input.shape[:-1]), len(input.shape) == 2
    batch = state[0].shape[1] if packed else tokens // max(steps, 1)
    return _count_layers(tokens, batch, steps, weights, cell, layers, _directions(bidirectional), split)


def _library_layers(args: dict[str, Any], cell: str, backward: bool) -> Count:
    """The fused kernels of cuDNN, MIOpen, MPS and the quantised layers. Their backward gives every gradient."""
    tokens = prod((args.get("input") or args["data"]).shape[:-1])
    batch = next(tensors_in(args["hx"])).shape[-2]
    weights = list(tensors_in(args.get("weight") or args["params"]))
    needs = _Needs(True, True, [True] * len(weights)) if backward else None
    return _count_layers(
        tokens, batch, -(-tokens // batch), weights, cell, args["num_layers"], _directions(args["bidirectional"]), needs
    )


@formula("recurrent", "_cudnn_rnn miopen_rnn _cudnn_rnn_backward miopen_rnn_backward")
def library_rnn(mode: int, **args: Any) -> Count:
    return _library_layers(args, _CELL_OF_MODE[mode], backward="output_mask" in args)


@formula("recurrent", "_lstm_mps lstm_mps_backward quantized_lstm")
def library_lstm(**args: Any) -> Count:
    return _library_layers(args, "lstm", backward="z_state" in args)


@formula("recurrent", "quantized_gru")
def quantized_gru(**args: Any) -> Count:
    return _library_layers(args, "gru", backward=False)


@formula("recurrent", "mkldnn_rnn_layer")
def onednn_layer(input: Tensor, weight0: Tensor, weight1: Tensor, **_: Any) -> Count:
    steps, batch = input.shape[:2]
    return _count_layers(steps * batch, batch, steps, (weight0, weight1), "lstm", 1, 1)


@formula("recurrent", "mkldnn_rnn_layer_backward")
def onednn_layer_backward(input: Tensor, weight1: Tensor, weight2: Tensor, **_: Any) -> Count:
    steps, batch = input.shape[:2]
    return _count_layers(
        steps * batch, batch, steps, (weight1, weight2), "lstm", 1, 1, _Needs(True, True, (True, True))
    )


@formula(
    "matmul",
    """quantized::quantized_lstm_cell_dynamic quantized::quantized_gru_cell_dynamic
    quantized::quantized_rnn_relu_cell_dynamic quantized::quantized_rnn_tanh_cell_dynamic""",
)
def quantized_cell(input: Tensor, w_ih: Tensor, w_hh: Tensor, **_: Any) -> Count:
    batch = prod(input.shape[:-1])
    parts = tuple(Product(1, batch, weight.shape[0], weight.shape[1]) for weight in (w_ih, w_hh))
    return Count(_GATE_FLOPS * batch * w_ih.shape[0], parts)


@formula(
    "elementwise",
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward",
)
def fused_gates(input_gates: Tensor | None = None, workspace: Tensor | None = None, **_: Any) -> Count:
    """What is left of a cell on CUDA once its products have run."""
    return Count(_GATE_FLOPS * next(tensors_in((input_gates, workspace))).elements)

"""Attention, recurrent layers, dropout and RMS norm, which every device runs its own way, as one operator each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention

from runcast.sources.tracing.logical.flex_masks import reach_of
from runcast.sources.tracing.logical.grouping import Logical, dense_operand, listener, run_logical
from runcast.sources.tracing.logical.intercepting import Interceptor
from runcast.sources.tracing.logical.scans import logical_scans
from runcast.sources.tracing.logical.shards import on_shards
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.schemas import schema_of
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.formulas.recurrent import GATES

_INTERCEPTOR = Interceptor("AutocastIPU")


@contextmanager
def logical_operators(*, weight_free: bool) -> Iterator[None]:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with ExitStack() as stack:
        # torch.nn's fused inference layers exist on some devices only, and hide the modules inside them.
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        stack.enter_context(_INTERCEPTOR.active())
        stack.enter_context(logical_scans())
        stack.enter_context(
            patch.object(flex_attention, "flex_attention_hop", _flex(flex_attention.flex_attention_hop))
        )
        stack.enter_context(patch.object(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True))
        if weight_free:
            stack.enter_context(patch.object(flex_attention, "_validate_device", lambda *_: None))
        yield


@_INTERCEPTOR.kernel("dropout")
@on_shards(whole_axes=0, shared_axes=0)
def _dropout(operator: Any, input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    recorder = listener(input) if train and 0 < p < 1 and input.numel() else None
    if recorder is None:
        return operator(input, p, train)
    logical = Logical(
        name="dropout",
        args={"input": input, "p": p},
        run=lambda args: [operator(args["input"], p, train)],
        outputs=[dense_operand(input.shape, input.dtype, input.stride())],
        state=dense_operand(input.shape, torch.bool),
        keeps_inputs=False,
        keeps_output=False,
        scratch_bytes=2 * input.nbytes,
    )
    return run_logical(recorder, logical)[0]


@_INTERCEPTOR.kernel("rms_norm")
@on_shards(whole_axes=1, shared_axes=0)
def _rms_norm(operator: Any, *positional: Any, **keywords: Any) -> torch.Tensor:
    given = schema_of(operator).bind(positional, keywords)
    input, shape, weight = given["input"], tuple(given["normalized_shape"]), given["weight"]
    fits = input.shape[input.ndim - len(shape) :] == shape and input.is_floating_point()
    fuses = fits and (weight is None or (weight.dtype, weight.shape) == (input.dtype, shape))
    recorder = listener(*tensors_in((input, weight))) if fuses else None
    if recorder is None:
        return operator(*positional, **keywords)
    logical = Logical(
        name="rms_norm",
        args={"input": input, "normalized_shape": shape, "weight": weight},
        run=lambda args: [operator(args["input"], shape, args["weight"], given["eps"])],
        outputs=[dense_operand(input.shape, input.dtype)],
        state=dense_operand(input.shape[: input.ndim - len(shape)], torch.float32),
        keeps_output=False,
        scratch_bytes=12 * input.numel(),
    )
    return run_logical(recorder, logical)[0]


def _attention(recorder: Recorder, run: Any, args: dict[str, Any], grouped: bool) -> Logical:
    query, key, value, mask = (args[name] for name in ("query", "key", "value", "mask"))
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention's query, key and value do not fit: {query.shape}, {key.shape}, {value.shape}")
    lead = -3 if grouped else -2
    batch = torch.broadcast_shapes(query.shape[:lead], key.shape[:lead], value.shape[:lead])
    rows = (*batch, *query.shape[lead:-1])
    # A mask's values say the same, but a long prompt's mask is never computed.
    module = recorder.modules.stack[-1][0] if recorder.modules.stack else None
    hints = vars(module) if module is not None else {}
    args["causal"] |= mask is not None and hints.get("is_causal") is True
    window = hints.get("sliding_window", getattr(hints.get("config"), "__dict__", {}).get("sliding_window"))
    slides = mask is not None and args["causal"] and isinstance(window, int) and window < key.shape[-2]
    repeats = hints.get("num_key_value_groups") if key.ndim == 4 and key.shape[1] == query.shape[1] else None
    return Logical(
        name="attention",
        args=args | {"window": window if slides else 0, "kv_repeats": repeats if isinstance(repeats, int) else 1},
        run=run,
        outputs=[
            dense_operand(
                (*rows, value.shape[-1]), query.dtype, query.stride() if len(rows) + 1 == query.ndim else None
            )
        ],
        state=dense_operand(rows, torch.float32),
        scratch_bytes=12 * prod(rows) * key.shape[-2],
    )


def _kernels_take(mask: torch.Tensor | None) -> bool:
    """On a GPU, a bias whose last axis is not dense, such as a permuted one, sends torch to its unfused fp32 path."""
    return mask is None or not mask.is_floating_point() or mask.shape[-1:] in ((), (1,)) or mask.stride(-1) == 1


@_INTERCEPTOR.kernel("scaled_dot_product_attention")
@on_shards(whole_axes=1, shared_axes=2)
def _scaled_dot_product_attention(operator: Any, *positional: Any, **keywords: Any) -> torch.Tensor:
    switches = torch.backends.cuda
    may_fuse = switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    given = schema_of(operator).bind(positional, keywords)
    recorder = listener(*positional[:3]) if may_fuse and _kernels_take(given["attn_mask"]) else None
    if recorder is None:
        return operator(*positional, **keywords)
    args = {name: given[name] for name in ("query", "key", "value")}
    args |= {"mask": given["attn_mask"], "causal": given["is_causal"], "dropout": given["dropout_p"]}
    if given["is_causal"] and 1 < given["query"].shape[-2] < given["key"].shape[-2]:
        args["balanced"] = True  # only context parallelism asks for that
    if not switches.cudnn_sdp_enabled():
        args["kernel"] = "flash2"

    def run(args: Mapping[str, Any]) -> list[torch.Tensor]:
        return [operator(args["query"], args["key"], args["value"], args["mask"], *positional[4:], **keywords)]

    return run_logical(recorder, _attention(recorder, run, args, given["enable_gqa"]))[0]


def _unmasked_attention(
    recorder: Recorder, run: Any, query: Any, key: Any, value: Any, details: Mapping[str, Any]
) -> Logical:
    args = {"query": query, "key": key, "value": value, "mask": None, "causal": False, "dropout": 0.0}
    logical = _attention(recorder, run, args, grouped=True)
    return replace(logical, args={**logical.args, **details})


def library_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **details: Any) -> torch.Tensor:
    """A library's kernel on tensors without values. `details` are further arguments of the logical operator."""
    if (recorder := listener(query, key, value)) is None:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return run_logical(recorder, _unmasked_attention(recorder, None, query, key, value, details))[0]


def _flex(operator: Any) -> Any:
    def flex(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
        recorder = listener(query, key, value)
        if recorder is None:
            return operator(query, key, value, *rest)
        if torch.is_autocast_enabled("cpu") and on_meta(query):
            query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
        decodes = query.shape[-2] == 1  # its steps must differ in their shapes alone
        reach = None if decodes else reach_of(recorder, rest[1], query.shape[-2], key.shape[-2])
        skipped = " and whatever its block mask skips" if reach is None else ". Its time allows for its block mask"
        recorder.notes[f"Flex attention is counted dense, without its score_mod{skipped}."] = None
        statistics: list[torch.Tensor] = []

        def run(args: Mapping[str, Any]) -> list[torch.Tensor]:
            output, *statistics[:] = operator(args["query"], args["key"], args["value"], *rest)
            return [output]

        details = {"kernel": "flex", **(reach._asdict() if reach else {})}
        logical = _unmasked_attention(recorder, run, query, key, value, details)
        output = run_logical(recorder, logical)[0]
        return output, *(statistics or [query.new_empty(logical.state.shape, dtype=torch.float32)] * 2)

    return flex


@_INTERCEPTOR.kernel(" ".join(f"{cell}.input {cell}.data" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")))
def _recurrent(operator: Any, *positional: Any) -> tuple[torch.Tensor, ...]:
    schema = schema_of(operator)
    given = schema.bind(positional, {})
    packed, cell = "data" in given, schema.name.partition("_")[0]
    source, state = positional[0], list(given["hx"]) if cell == "lstm" else [given["hx"]]
    recorder = listener(source, *given["params"])
    if recorder is None:
        return operator(*positional)

    def run(args: Mapping[str, Any]) -> Sequence[torch.Tensor]:
        tensors = {"data" if packed else "input": args["input"], "params": args["weights"]}
        return operator(**given | tensors | {"hx": args["state"] if cell == "lstm" else args["state"][0]})

    layers, directions = given["num_layers"], 1 + given["bidirectional"]
    batch_first = given.get("batch_first", False)
    tokens, hidden_size = prod(source.shape[:-1]), state[-1].shape[-1]
    shape = (*source.shape[:-1], directions * state[0].shape[-1])
    logical = Logical(
        name="recurrent",
        args={
            **{"input": source, "state": state, "weights": given["params"], "cell": cell, "layers": layers},
            "bidirectional": given["bidirectional"],
            "steps": len(given["batch_sizes"]) if packed else source.shape[batch_first],
            "dropout": given["dropout"] if given["train"] else 0.0,
        },
        run=run,
        # The kernels are time-major whatever the interface.
        outputs=[
            dense_operand(shape, source.dtype, (2, 3, 1) if batch_first else None),
            *(dense_operand(each.shape, source.dtype) for each in state),
        ],
        state=dense_operand((*source.shape[:-1], layers * directions * (GATES[cell] + 1) * hidden_size), source.dtype),
        scratch_bytes=tokens * layers * directions * 3 * GATES[cell] * hidden_size * source.element_size(),
    )
    return tuple(run_logical(recorder, logical))

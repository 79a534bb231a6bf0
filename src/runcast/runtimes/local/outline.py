"""What a trace says of a model whatever the types of its weights: its layers, and its weights under GGUF's names."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from runcast.base.errors import RuncastError
from runcast.runtimes.kernels import DTYPE_BYTES, Scan
from runcast.runtimes.local.gguf_names import Weight, layer_weights, outer_weight
from runcast.runtimes.local.model import Layer, LayerAttention
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.served_model import AttentionLayer, ServedModel, served_model
from runcast.runtimes.target import Target
from runcast.trace.trace import Call, Parameter, Trace

_IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<index>\d+)(?:\.(?P<rest>.*))?")


@dataclass(frozen=True, eq=False)
class Outline:
    name: str
    max_context: int | None
    layers: tuple[Layer, ...]  # without their tensors
    weights: tuple[Weight, ...]  # in a GGUF's order, and with no head where that is tied
    hidden_size: int
    vocabulary: int
    experts: int
    experts_per_token: int
    notes: tuple[str, ...]  # on the layers
    weight_notes: tuple[str, ...]

    @property
    def ties_head(self) -> bool:
        return all(weight.name != "output.weight" for weight in self.weights)


@lru_cache(maxsize=32)
def outline_of(trace: Trace) -> Outline:
    if any(op.phase == "encode" for op in trace.segments[0].ops):
        raise RuncastError(
            f"{trace.name} has an encoder, and llama.cpp and MLX are predicted only for decoder-only models. "
            "Leave out --engine."
        )
    # A serving engine's passes find the attention layers, scans and experts.
    served = served_model(trace, Target(Runtime(passes=SERVING_PASSES)))
    last = trace.segments[-1]
    readers = {last.storages[index].name: op.call for op in last.ops for index in op.reads}
    stack, count = _layer_stack(trace, [each for each in trace.parameters if each.name in readers])
    hidden_size = next(op.call for op in reversed(last.ops) if _gives_logits(op.call, served)).inputs[-2].shape[-1]

    in_layers: dict[int, list[Parameter]] = defaultdict(list)
    outer, left_out = [], 0
    for parameter in trace.parameters:
        if trace.modules.get(parameter.name.rpartition(".")[0]) == "Conv1D":  # a linear layer, stored transposed
            parameter = parameter._replace(shape=parameter.shape[::-1])
        match = _IN_LAYER.fullmatch(parameter.name)
        if match and match["stack"] == stack and int(match["index"]) < count:
            in_layers[int(match["index"])].append(parameter._replace(name=match["rest"]))
        elif parameter.name in readers:
            outer.append(parameter)
        else:
            left_out += prod(parameter.shape)

    tables = {last.storages[op.reads[0]].name for op in last.ops if op.call.name == "embedding"}
    weights = [outer_weight(each, each.name in tables, served.vocabulary, hidden_size) for each in outer]
    layers = _without_uniform_window(_layers(trace, served, in_layers, count))
    for index, layer in enumerate(layers):
        weights += layer_weights(index, in_layers[index], layer.attention, hidden_size)
    routed = [each.routed for each in served.launches if each.routed]
    return Outline(
        name=trace.name,
        max_context=trace.max_context,
        layers=layers,
        weights=tuple(weights),
        hidden_size=hidden_size,
        vocabulary=served.vocabulary,
        experts=served.experts,
        experts_per_token=max((each.m // served.rows for each in routed), default=0),
        notes=_layer_notes(served),
        weight_notes=_weight_notes(trace, left_out),
    )


def _gives_logits(call: Call, served: ServedModel) -> bool:
    return call.name in ("mm", "addmm", "bmm", "linear") and call.outputs[0].shape[-1] == served.vocabulary


def _layer_stack(trace: Trace, used: Sequence[Parameter]) -> tuple[str, int]:
    """The path of the list of layers, and how many of them run."""
    matches = [match for each in used if (match := _IN_LAYER.fullmatch(each.name))]
    if not matches:
        raise RuncastError(
            f"{trace.name} has no list of layers, so llama.cpp and MLX cannot run it. Leave out --engine."
        )
    ((stack, _),) = Counter(match["stack"] for match in matches).most_common(1)
    return stack, 1 + max(int(match["index"]) for match in matches if match["stack"] == stack)


def _layers(
    trace: Trace, served: ServedModel, parameters: Mapping[int, Sequence[Parameter]], count: int
) -> tuple[Layer, ...]:
    ops = trace.segments[-1].ops
    order = {op.module: position for position, op in enumerate(ops)}
    calls = {op.module: op.call for op in ops if op.call.name == "attention"}
    found: Mapping[AttentionLayer | Scan, Sequence[str]] = dict([*served.attention.items(), *served.scans.items()])
    mixers = [(module, mixer) for mixer, modules in found.items() for module in modules]
    mixers.sort(key=lambda each: order.get(each[0], 0))
    layers = [Layer((), state_elements=_convolution_state(parameters[index])) for index in range(count)]
    for (module, mixer), block in zip(mixers, served.blocks, strict=False):
        match = _IN_LAYER.fullmatch(module)
        if match is None or (isinstance(mixer, AttentionLayer) and layers[int(match["index"])].attention):
            raise RuncastError(
                f"{trace.name} runs {module} outside its layers, or attends twice in one layer. "
                "Its cache in llama.cpp or MLX is not known. Leave out --engine."
            )
        index = int(match["index"])
        if isinstance(mixer, Scan):
            state_elements = layers[index].state_elements + mixer.state_elements
            layers[index] = replace(layers[index], scan=mixer, state_elements=state_elements)
        else:
            attention = _layer_attention(mixer, calls.get(module), has_own_cache=block.token_bytes > 0)
            layers[index] = replace(layers[index], attention=attention)
    if not any(layer.attention or layer.state_elements for layer in layers):
        raise RuncastError(
            f"runcast finds neither attention nor a state that it knows in {trace.name}, so it cannot size the cache "
            "of llama.cpp or MLX. Leave out --engine."
        )
    return tuple(layers)


def _layer_attention(served: AttentionLayer, call: Call | None, *, has_own_cache: bool) -> LayerAttention:
    """There is no `call` where the model spells its attention out in products."""
    kernel = served.decode
    key_dim = call.args["key"].shape[-1] if call else served.prefill.head_dim
    value_dim = call.args["value"].shape[-1] if call else served.prefill.head_dim
    plain_key_dim = 0
    if served.is_latent:
        cached_dim = round(kernel.key_bytes / DTYPE_BYTES[kernel.dtype])
        rank = 2 * kernel.head_dim - cached_dim
        key_dim, value_dim, plain_key_dim = cached_dim, rank, key_dim - (cached_dim - rank)
    return LayerAttention(
        heads=kernel.heads,
        kv_heads=kernel.kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        window=served.window.kept_tokens,
        is_latent=served.is_latent,
        has_own_cache=has_own_cache,
        plain_key_dim=plain_key_dim,
    )


def _without_uniform_window(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """Both engines slide a window only in models that also have layers which see everything.

    Where every layer has one, as in the first Mistral and in Phi-3, they ignore it.
    """
    if any(layer.attention and not layer.attention.window for layer in layers):
        return layers
    return tuple(
        replace(layer, attention=replace(layer.attention, window=0)) if layer.attention else layer for layer in layers
    )


def _convolution_state(parameters: Sequence[Parameter]) -> int:
    """A depthwise convolution keeps all but the newest of the tokens that it spans."""
    shapes = (each.shape for each in parameters if len(each.shape) == 3 and "conv" in each.name)
    return sum(channels * (span - 1) for channels, _, span in shapes)


def _layer_notes(served: ServedModel) -> tuple[str, ...]:
    notes = []
    if any(each.window.sparsity for each in served.attention):
        notes.append("Its sparse attention is counted as dense, and its indexer's keys are left out of the cache.")
    if served.reference_layers:
        notes.append(
            f"{served.reference_layers} of its layers keep a state of a kind that runcast does not know. "
            "Of that state, only what a short convolution keeps is counted."
        )
    return tuple(notes)


def _weight_notes(trace: Trace, left_out: int) -> tuple[str, ...]:
    notes = []
    if left_out:
        notes.append(
            f"{left_out:,} parameters that generating text does not use, such as a vision or audio tower's, "
            "are left out."
        )
    if trace.checkpoint.has_draft_layers:
        notes.append("Its draft layers for multi-token prediction are left out, though some files have them.")
    return tuple(notes)

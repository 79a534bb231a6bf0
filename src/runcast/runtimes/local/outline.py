"""What a trace says of a model whatever the types of its weights: its layers, and its weights under GGUF's names."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from runcast.base.errors import RuncastError
from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.runtimes.known import vllm
from runcast.runtimes.local.gguf_names import Weight, layer_weights, outer_weight
from runcast.runtimes.local.model import Layer, LayerAttention
from runcast.runtimes.served_model import AttentionLayer, ServedModel, served_model
from runcast.runtimes.target import Target
from runcast.trace.trace import Call, Parameter, Trace

_IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<index>\d+)(?:\.(?P<rest>.*))?")


@dataclass(frozen=True, eq=False)
class Outline:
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
    # Any serving engine's lowering finds the same attention layers, scans and experts.
    served = served_model(trace, Target(vllm.RUNTIMES[0]))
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
    layers = _layers(trace, served, in_layers, count)
    for index, layer in enumerate(layers):
        weights += layer_weights(index, in_layers[index], layer.attention, hidden_size)
    routed = [each.routed for each in served.launches if each.routed]
    return Outline(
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
    attention = {module: each for each, modules in served.attention.items() for module in modules}
    scans = {module: each for each, modules in served.scans.items() for module in modules}
    mixers = [op for op in trace.segments[-1].ops if op.call.name in ("attention", "scan")]
    layers = [Layer((), state_elements=_convolution_state(parameters[index])) for index in range(count)]
    for op, block in zip(mixers, served.blocks, strict=False):
        match = _IN_LAYER.fullmatch(op.module)
        if match is None or (op.call.name == "attention" and layers[int(match["index"])].attention):
            raise RuncastError(
                f"{trace.name} runs {op.module} outside its layers, or attends twice in one layer. "
                "Its cache in llama.cpp or MLX is not known. Leave out --engine."
            )
        index = int(match["index"])
        if op.call.name == "attention":
            found = _layer_attention(attention[op.module], op.call, has_own_cache=block.token_bytes > 0)
            layers[index] = replace(layers[index], attention=found)
        else:
            scan, layer = scans[op.module], layers[index]
            layers[index] = replace(layer, scan=scan, state_elements=layer.state_elements + scan.state_elements)
    return tuple(layers)


def _layer_attention(served: AttentionLayer, call: Call, *, has_own_cache: bool) -> LayerAttention:
    kernel = served.decode
    key_dim, value_dim = call.args["key"].shape[-1], call.args["value"].shape[-1]
    rotary_dim = 0
    if served.is_latent:
        cached_dim = round(kernel.key_bytes / DTYPE_BYTES[kernel.dtype])
        key_dim, value_dim = cached_dim, 2 * kernel.head_dim - cached_dim
        rotary_dim = key_dim - value_dim
    return LayerAttention(
        heads=kernel.heads,
        kv_heads=kernel.kv_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        window=served.window.kept_tokens,
        is_latent=served.is_latent,
        has_own_cache=has_own_cache,
        plain_key_dim=call.args["query"].shape[-1] - rotary_dim if served.is_latent else 0,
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

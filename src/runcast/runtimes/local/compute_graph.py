"""The graph that llama.cpp reserves its compute buffers for: a full micro-batch on full caches, with all logits."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from runcast.runtimes.local.cache_sizes import cache_cells, widest_values
from runcast.runtimes.local.compute_allocator import Device, GraphNode, GraphPart
from runcast.runtimes.local.formats import is_quantized
from runcast.runtimes.local.layer_graph import (
    HANDED_NORM,
    HIDDEN,
    LayerForm,
    LayerPlace,
    Matrix,
    layer_part,
    reserved_tokens,
    runner_of,
)
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.placement import Placement
from runcast.runtimes.local.setup import LocalSetup
from runcast.trace.stored_weights import StoredTensor


def graph_parts(model: LocalModel, setup: LocalSetup, placed: Placement, copies: int) -> list[GraphPart]:
    places = list(_places(model, setup, placed))
    built = {place: layer_part(model, setup, place) for place in dict.fromkeys(places)}
    inputs = _inputs(model, setup, places)
    parts = [_input_part(model, setup, inputs, copies)]
    for index, place in enumerate(places):
        if place.device is not None and (index == 0 or places[index - 1].device != place.device):
            own = {built[each] for each in places[index:] if each.device == place.device}
            parts.append(_handover(model, setup, place, own, inputs))
        parts.append(built[place])
    return [*parts, _output_part(model, setup, placed.output)]


@lru_cache(maxsize=64)
def _forms(model: LocalModel, *, with_sizes: bool) -> tuple[LayerForm, ...]:
    """Without the sizes of their weights, which count only where they are copied, more layers are equal."""
    known: dict[object, LayerForm] = {}
    forms = []
    for layer in model.layers:
        matrices = _matrices(layer.tensors)
        if not with_sizes:
            matrices = {kind: each._replace(size_bytes=0) for kind, each in matrices.items()}
        form = LayerForm(layer.attention, layer.scan, layer.state_elements, matrices)
        forms.append(known.setdefault((layer.attention, layer.scan, *matrices.items()), form))
    return tuple(forms)


def _matrices(tensors: Sequence[StoredTensor]) -> dict[str, Matrix]:
    weights = (each for each in tensors if each.name.endswith(".weight"))
    return {each.name.split(".")[-2]: Matrix(each.shape, each.size_bytes) for each in weights}


def _places(model: LocalModel, setup: LocalSetup, placed: Placement) -> Iterator[LayerPlace]:
    sized, unsized = _forms(model, with_sizes=True), _forms(model, with_sizes=False)
    windows: set[int] = set()
    host_runner, previous = runner_of(None, setup), None
    picks_rows_at = None if _keeps_last_hidden(model) else len(model.layers) - 1
    for index, (device, experts) in enumerate(zip(placed.layers, placed.experts, strict=True)):
        form = sized[index] if experts is None and host_runner is not None else unsized[index]
        casts_mask = form.attention is not None and form.attention.window not in windows
        if form.attention:
            windows.add(form.attention.window)
        runner = host_runner if device is None else device
        # With every layer on a GPU, llama.cpp pins each norm to its layer's.
        handed_from = None if previous == runner or placed.layers[0] is not None else previous
        yield LayerPlace(form, device, experts, handed_from, casts_mask, index == 0, index == picks_rows_at)
        previous = runner


@lru_cache(maxsize=64)
def _keeps_last_hidden(model: LocalModel) -> bool:
    """llama.cpp's gated delta nets do, for their draft layers. Others drop unwanted rows in the last layer."""
    return any(layer.scan and layer.scan.rule == "gated_delta" for layer in model.layers)


def _inputs(model: LocalModel, setup: LocalSetup, places: Sequence[LayerPlace]) -> dict[str, int]:
    """The bytes of what the host fills in for each micro-batch."""
    tokens = reserved_tokens(setup)
    attentions = [place.form.attention for place in places if place.casts_mask and place.form.attention]
    sizes = {}
    if is_quantized(setup.cache_type) and any(
        layer.attention and not layer.attention.is_latent for layer in model.layers
    ):
        sizes["rotation"] = 4 * (attentions[0].key_dim ** 2 + 64**2)
    sizes["positions"] = 4 * tokens
    for attention in attentions:
        # Without flash attention values are stored transposed, so each element has an index of its own.
        value_indices = 1 if setup.flash_attention else widest_values(model)
        sizes[f"indices {attention.window}"] = 8 * tokens * (1 if attention.is_latent else 1 + value_indices)
        sizes[f"mask {attention.window}"] = 4 * tokens * cache_cells(attention.window, setup)
    return sizes | {"output rows": 4 * tokens}


def _input_part(model: LocalModel, setup: LocalSetup, inputs: Mapping[str, int], copies: int) -> GraphPart:
    row_bytes = 4 * reserved_tokens(setup)
    nodes = [
        GraphNode("tokens", None, row_bytes),
        GraphNode("room for a caller's own embeddings", None, row_bytes * model.hidden_size, is_kept=True),
        *(GraphNode(name, None, size * copies, is_kept=copies > 1) for name, size in inputs.items()),
        GraphNode(HIDDEN, None, row_bytes * model.hidden_size, ("tokens",)),
    ]
    if gate := _forms(model, with_sizes=False)[0].matrices.get("inp_gate"):  # each layer has an embedding of its own
        nodes.append(GraphNode("looked up", None, row_bytes * gate.shape[0] * len(model.layers)))
    return GraphPart(tuple(nodes))


def _handover(
    model: LocalModel, setup: LocalSetup, first: LayerPlace, parts: set[GraphPart], inputs: Mapping[str, int]
) -> GraphPart:
    """A GPU is given all that its layers need before it starts. An earlier GPU may have begun its first norm."""
    needs = {name for part in parts for name in part.needs} - {name for part in parts for name in part.makes}
    shared = [each for name in inputs for each in (name, f"half {name}") if each in needs]
    if first.handed_from is None:
        rows = ["looked up"] if "looked up" in needs else []
        return GraphPart((GraphNode("", first.device, 0, (*rows, HIDDEN, *shared)),))
    norm = GraphNode(HANDED_NORM, first.handed_from, 4 * reserved_tokens(setup) * model.hidden_size, (HIDDEN,))
    return GraphPart((norm, GraphNode("", first.device, 0, (HANDED_NORM, *shared, HIDDEN))))


def _output_part(model: LocalModel, setup: LocalSetup, device: Device) -> GraphPart:
    row_bytes, runner = 4 * reserved_tokens(setup), runner_of(device, setup)
    if _keeps_last_hidden(model):
        nodes, reads = [GraphNode("norm", runner, row_bytes * model.hidden_size, (HIDDEN, "output rows"))], [HIDDEN]
    else:
        nodes, reads = [GraphNode("norm", runner, row_bytes * model.hidden_size, (HIDDEN,), in_place=True)], []
    if runner != device:
        nodes.append(GraphNode("head", runner, _matrices(model.outputs)["output"].size_bytes))
        reads.append("head")
    return GraphPart((*nodes, GraphNode("logits", runner, row_bytes * model.vocabulary, ("norm", *reads))))

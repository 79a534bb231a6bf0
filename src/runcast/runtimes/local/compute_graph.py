"""The graph for which llama.cpp reserves its compute buffers: a full micro-batch, on full caches, with all its logits.

It has the nodes that take or free memory, in llama.cpp's order. Those that always work in place, such as a rotation or
a bias, are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from runcast.runtimes.kernels import Scan
from runcast.runtimes.local.cache_sizes import cache_cells, key_and_value_bytes
from runcast.runtimes.local.compute_allocator import Device, GraphNode, GraphPart
from runcast.runtimes.local.formats import block_of
from runcast.runtimes.local.model import LayerAttention, LocalModel
from runcast.runtimes.local.placement import Placement
from runcast.runtimes.local.setup import LocalSetup
from runcast.trace.stored_weights import StoredTensor

OFFLOAD_TOKENS = 32  # from so many, the first GPU multiplies by the host's weights too
_ALIGNMENT = 32
_HIDDEN = "hidden"


class _Matrix(NamedTuple):
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True, eq=False)
class _LayerForm:
    """All that the graph needs of a layer. A model has few different ones."""

    attention: LayerAttention | None
    scan: Scan | None
    state_elements: int
    matrices: Mapping[str, _Matrix]  # by GGUF's name, such as "ffn_up"


class _LayerPlace(NamedTuple):
    form: _LayerForm
    device: Device  # of its weights and its cache
    experts: Device
    casts_mask: bool  # it is the first to read its mask
    is_first: bool
    is_last: bool


def reserved_tokens(setup: LocalSetup) -> int:
    tokens = min(setup.ubatch_size, cache_cells(0, setup) * setup.sequences)
    return -(-tokens // setup.sequences) * setup.sequences


def graph_parts(model: LocalModel, setup: LocalSetup, placed: Placement, copies: int) -> list[GraphPart]:
    places = list(_places(model, placed))
    built = {place: _LayerBuilder(model, setup, place).part() for place in dict.fromkeys(places)}
    inputs = _inputs(model, setup, places)
    parts = [_input_part(model, setup, inputs, copies)]
    for index, place in enumerate(places):
        if place.device is not None and (index == 0 or places[index - 1].device != place.device):
            # A GPU is given all its inputs before it starts.
            own = {built[each] for each in places[index:] if each.device == place.device}
            needs = {name for part in own for name in part.needs} - {name for part in own for name in part.makes}
            reads = (_HIDDEN, *(name for name in inputs if name in needs))
            parts.append(GraphPart((GraphNode("", place.device, 0, reads),)))
        parts.append(built[place])
    return [*parts, _output_part(model, setup, placed.output)]


@lru_cache(maxsize=64)
def _forms(model: LocalModel) -> tuple[tuple[_LayerForm, _LayerForm], ...]:
    """Each layer's with the sizes of its weights, and without, which is enough where they are not copied."""
    known: dict[object, _LayerForm] = {}
    forms = []
    for layer in model.layers:
        sized = _matrices(layer.tensors)
        pair = [
            known.setdefault(
                (layer.attention, layer.scan, *matrices.items()),
                _LayerForm(layer.attention, layer.scan, layer.state_elements, matrices),
            )
            for matrices in (sized, {kind: each._replace(size_bytes=0) for kind, each in sized.items()})
        ]
        forms.append((pair[0], pair[1]))
    return tuple(forms)


def _matrices(tensors: Sequence[StoredTensor]) -> dict[str, _Matrix]:
    weights = (each for each in tensors if each.name.endswith(".weight"))
    return {each.name.split(".")[-2]: _Matrix(each.shape, each.size_bytes) for each in weights}


def _places(model: LocalModel, placed: Placement) -> Iterator[_LayerPlace]:
    windows: set[int] = set()
    last = len(model.layers) - 1
    has_gpu = placed.output is not None
    for index, (sized, unsized) in enumerate(_forms(model)):
        device, experts = placed.layers[index], placed.experts[index]
        casts_mask = sized.attention is not None and sized.attention.window not in windows
        if sized.attention:
            windows.add(sized.attention.window)
        form = unsized if has_gpu and experts is not None else sized
        yield _LayerPlace(form, device, experts, casts_mask, index == 0, index == last)


def _inputs(model: LocalModel, setup: LocalSetup, places: Sequence[_LayerPlace]) -> dict[str, int]:
    """The bytes of what the host fills in for each micro-batch."""
    tokens = reserved_tokens(setup)
    sizes = {"positions": 4 * tokens}
    for attention in (place.form.attention for place in places if place.casts_mask):
        assert attention is not None
        # Without flash attention values are stored transposed, so each element has an index of its own.
        value_indices = 1 if setup.flash_attention or attention.is_latent else widest_values(model)
        sizes[f"indices {attention.window}"] = 8 * tokens * (1 + value_indices)
        sizes[f"mask {attention.window}"] = 4 * tokens * cache_cells(attention.window, setup)
        if setup.flash_attention:
            sizes[f"half mask {attention.window}"] = 0
    return sizes | {"output rows": 4 * tokens}


@lru_cache(maxsize=64)
def widest_values(model: LocalModel) -> int:
    """The most elements that a token's values have in any layer."""
    return max(
        (each.attention.kv_heads * each.attention.value_dim for each in model.layers if each.attention), default=0
    )


def _input_part(model: LocalModel, setup: LocalSetup, inputs: Mapping[str, int], copies: int) -> GraphPart:
    row_bytes = 4 * reserved_tokens(setup)
    # There is always room for a caller's own embeddings, in place of tokens.
    nodes = [GraphNode("given embeddings", None, row_bytes * model.hidden_size, is_kept=True)]
    nodes += [GraphNode(name, None, size, is_kept=copies > 1) for name, size in inputs.items()]
    nodes.append(GraphNode("copies", None, (copies - 1) * sum(inputs.values()), is_kept=True))
    nodes.append(GraphNode(_HIDDEN, None, row_bytes * model.hidden_size))
    if table := _matrices(model.inputs).get("per_layer_token_embd"):
        nodes.append(GraphNode("layer rows", None, row_bytes * table.shape[-1]))
    return GraphPart(tuple(nodes))


def _output_part(model: LocalModel, setup: LocalSetup, device: Device) -> GraphPart:
    row_bytes, runner = 4 * reserved_tokens(setup), _runner(device, setup)
    fetched = (_matrices(model.outputs)["output"].size_bytes,) if runner != device else ()
    norm = GraphNode("norm", runner, row_bytes * model.hidden_size, (_HIDDEN,), in_place=True)
    logits = GraphNode("logits", runner, row_bytes * model.vocabulary, ("norm",), fetched_bytes=fetched)
    return GraphPart((norm, logits))


def _runner(device: Device, setup: LocalSetup) -> Device:
    """Which device multiplies by the weights that `device` holds."""
    if device is None and setup.gpus and setup.backend != "cpu" and reserved_tokens(setup) >= OFFLOAD_TOKENS:
        return 0
    return device


class _LayerBuilder:
    """Sizes are in 32-bit elements for each token, unless they are called bytes."""

    def __init__(self, model: LocalModel, setup: LocalSetup, place: _LayerPlace) -> None:
        self.model, self.setup, self.place = model, setup, place
        self.matrices, self.hidden_size = place.form.matrices, model.hidden_size
        self.tokens = reserved_tokens(setup)
        self.runner = _runner(place.device, setup)
        self.nodes: list[GraphNode] = []

    def part(self) -> GraphPart:
        form, residual = self.place.form, _HIDDEN
        if form.attention or form.scan:
            normed = self.new(self.hidden_size, residual)
            mixed = [self.scan(normed, form.scan)] if form.scan else []
            if form.attention:
                mixed.append(self.attention(normed, form.attention))
            result = self.over(*mixed, size=self.hidden_size)
            if self.place.is_last:
                result = self.new(self.hidden_size, result, "output rows")
                residual = self.new(self.hidden_size, residual, "output rows")
            residual = self.over(result, residual, size=self.hidden_size)
        if networks := self.feed_forward(residual):
            residual = self.over(*networks, residual, size=self.hidden_size)
        if "inp_gate" in self.matrices:
            residual = self.over(residual, self.layer_embedding(residual), size=self.hidden_size)
        self.over(residual, size=self.hidden_size, name=_HIDDEN)
        return GraphPart(tuple(self.nodes))

    def new(self, size: float, *reads: str, name: str = "", extra_bytes: int = 0, fetched: tuple[int, ...] = ()) -> str:
        size_bytes = -(-(round(4 * self.tokens * size) + extra_bytes) // _ALIGNMENT) * _ALIGNMENT
        self.nodes.append(GraphNode(name or str(len(self.nodes)), self.runner, size_bytes, reads, False, fetched))
        return self.nodes[-1].name

    def over(self, *reads: str, size: int, name: str = "") -> str:
        self.nodes.append(GraphNode(name or str(len(self.nodes)), self.runner, 4 * self.tokens * size, reads, True))
        return self.nodes[-1].name

    def store(self, *reads: str) -> None:
        self.nodes.append(GraphNode("", self.place.device, 0, reads))

    def rows(self, kind: str, otherwise: int = 0) -> int:
        return prod(self.matrices[kind].shape[:-1]) if kind in self.matrices else otherwise

    def product(self, kind: str, *reads: str, size: int = 0) -> str:
        is_fetched = self.runner != self.place.device and kind in self.matrices
        fetched = (self.matrices[kind].size_bytes,) if is_fetched else ()
        return self.new(size or self.rows(kind, self.hidden_size), *reads, fetched=fetched)

    def attention(self, normed: str, attention: LayerAttention) -> str:
        query_size, key_size = attention.heads * attention.key_dim, attention.kv_heads * attention.key_dim
        result_size = attention.heads * attention.value_dim
        gate = None
        if attention.is_latent:
            query, stored = self.latent_projections(normed, attention)
        elif "attn_qkv" in self.matrices:
            fused = self.product("attn_qkv", normed)
            query = self.rotated(self.new(query_size, fused, "positions"), query_size)
            values = self.rotated(fused, key_size)
            stored = [self.rotated(self.new(key_size, fused, "positions"), key_size), values]
        else:
            query = self.product("attn_q", normed, size=self.rows("attn_q", query_size))
            if self.rows("attn_q") == 2 * query_size:  # half of it gates the result
                gate, query = query, self.new(query_size, query)
            query = self.rotated(self.over(query, "positions", size=query_size), query_size)
            kinds = ("attn_v", "attn_k") if attention.has_own_cache else ()
            stored = [self.rotated(self.product(kind, normed, size=key_size), key_size) for kind in kinds][::-1]
        if stored:
            self.store(*stored, f"indices {attention.window}")

        result = self.attend(query, attention)
        if attention.is_latent:
            result = self.new(self.rows("attn_v_b", result_size), self.product("attn_v_b", result))
        elif self.setup.flash_attention:
            result = self.rotated(result, result_size)
        else:
            result = self.new(result_size, result)
        if gate:
            result = self.over(result, self.new(result_size, gate), size=result_size)
        return self.product("attn_output", result)

    def rotated(self, tensor: str, size: int) -> str:
        """What goes into a quantised cache is first multiplied by a Hadamard matrix, to spread its outliers."""
        return self.new(size, tensor) if block_of(self.setup.cache_type).elements > 1 else tensor

    def latent_projections(self, normed: str, attention: LayerAttention) -> tuple[str, list[str]]:
        heads, rank, rotary_dim = attention.heads, attention.value_dim, attention.key_dim - attention.value_dim
        if "attn_q_a" in self.matrices:
            query = self.product("attn_q_b", self.product("attn_q_a", normed))
        else:
            query = self.product("attn_q", normed)
        absorbed = self.product("attn_k_b", query, size=heads * rank)
        query = self.new(heads * attention.key_dim, absorbed, self.new(heads * rotary_dim, query, "positions"))
        query = self.rotated(query, heads * attention.key_dim)
        compressed = self.product("attn_kv_a_mqa", normed)
        key = self.new(attention.key_dim, self.new(rank, compressed), self.new(rotary_dim, compressed, "positions"))
        return query, [self.rotated(key, attention.key_dim)]

    def attend(self, query: str, attention: LayerAttention) -> str:
        cells, result_size = cache_cells(attention.window, self.setup), attention.heads * attention.value_dim
        key_bytes, value_bytes = key_and_value_bytes(attention, self.setup)
        value_bytes = value_bytes or key_bytes  # a view of the keys, which is copied with its gaps
        fetched = (key_bytes, value_bytes) if self.runner != self.place.device else ()
        mask = f"mask {attention.window}"
        if self.setup.flash_attention:
            if self.place.casts_mask:
                self.new(cells / 2, mask, name=f"half {mask}")
            return self.new(result_size, query, f"half {mask}", fetched=fetched)
        caches = [self.new(0, extra_bytes=size) for size in fetched]
        if attention.is_latent:  # its values are transposed for each micro-batch
            transposed_bytes = key_bytes * attention.value_dim // attention.key_dim
            caches[1:] = [self.new(0, *caches[1:], extra_bytes=transposed_bytes)]
        keys, values = (caches[:1], caches[1:]) if fetched else ([], caches)
        scores = self.new(attention.heads * cells, *keys, query)
        return self.new(result_size, *values, self.over(scores, mask, size=attention.heads * cells))

    def scan(self, normed: str, scan: Scan) -> str:
        sequences, result_size = self.setup.sequences, scan.heads * scan.value_dim
        state_bytes = 4 * sequences * scan.state_elements
        past_bytes = 4 * sequences * self.place.form.state_elements - state_bytes
        channels = self.rows("ssm_conv1d", result_size)
        past = self.new(0, extra_bytes=max(past_bytes, _ALIGNMENT))
        is_delta_net = "ssm_in" not in self.matrices
        projected = self.product("attn_qkv" if is_delta_net else "ssm_in", normed)
        joined = self.new(channels, past, projected, extra_bytes=past_bytes)
        state = self.new(0, extra_bytes=state_bytes)
        operands = [self.new(channels, joined)]
        if is_delta_net:
            queries_and_keys = [self.new(scan.key_heads * scan.key_dim, operands[0]) for _ in range(2)]
            operands = [*queries_and_keys, *operands, *(self.new(scan.heads, normed) for _ in range(2))]
        scanned = self.new(result_size, *operands, state, extra_bytes=state_bytes)
        result = self.over(scanned, size=result_size)
        gate = self.product("attn_gate", normed, size=result_size) if is_delta_net else projected
        return self.product("ssm_out", self.over(result, gate, size=result_size))

    def feed_forward(self, residual: str) -> list[str]:
        """The results of its experts and of its dense or shared network."""
        dense = [ending for ending in ("", "_shexp") if f"ffn_down{ending}" in self.matrices]
        has_experts = "ffn_down_exps" in self.matrices
        if not dense and not has_experts:
            return []
        normed = self.new(self.hidden_size, residual)
        results = [self.experts(normed)] if has_experts else []
        for ending in dense:
            kinds = (f"ffn_gate{ending}", f"ffn_up{ending}")
            halves = [self.product(kind, normed) for kind in kinds if kind in self.matrices]
            inner = self.new(self.matrices[f"ffn_down{ending}"].shape[-1], *halves)
            results.append(self.product(f"ffn_down{ending}", inner))
        if "ffn_gate_inp_shexp" in self.matrices:
            results[-1] = self.over(results[-1], self.new(1, normed), size=self.hidden_size)
        return results

    def experts(self, normed: str) -> str:
        used, (experts, result_size, inner_size) = self.model.experts_per_token, self.matrices["ffn_down_exps"].shape
        scores = self.product("ffn_gate_inp", normed, size=experts)
        order = self.new(experts, scores)
        # The chosen experts' weights are worked out first, and used last.
        weights = self.new(used, scores, order)
        runner = _runner(self.place.experts, self.setup)

        def routed(kind: str, source: str) -> str:
            shape, size_bytes = self.matrices[kind]
            self.new(used * shape[1], source, order, fetched=(size_bytes,) if runner != self.place.experts else ())
            self.nodes[-1] = self.nodes[-1]._replace(device=runner)
            return self.nodes[-1].name

        kinds = ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")
        inner = self.new(used * inner_size, *(routed(kind, normed) for kind in kinds if kind in self.matrices))
        self.nodes[-1] = self.nodes[-1]._replace(device=runner)
        weighted = self.over(routed("ffn_down_exps", inner), weights, size=used * result_size)
        return self.new(self.hidden_size, weighted)

    def layer_embedding(self, residual: str) -> str:
        """Each layer adds in its slice of an embedding that the first one works out for all."""
        gate = self.product("inp_gate", residual)
        if self.place.is_first:
            size = len(self.model.layers) * self.rows("inp_gate")
            self.new(size, self.over(self.new(size, _HIDDEN), "layer rows", size=size), name="layer inputs")
        return self.product("proj", self.over(gate, "layer inputs", size=self.rows("inp_gate")))

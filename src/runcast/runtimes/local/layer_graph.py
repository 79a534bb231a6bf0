"""The nodes of one layer in llama.cpp's graph that take or free memory, in its order.

Those that always work in place, such as a bias or an activation, are left out. Nothing works in place on a view, so a
tensor that has been reshaped into heads is written anew.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from runcast.runtimes.kernels import Scan
from runcast.runtimes.local.cache_sizes import cache_cells, key_and_value_bytes, slides_any_window
from runcast.runtimes.local.compute_allocator import Device, GraphNode, GraphPart
from runcast.runtimes.local.formats import is_quantized
from runcast.runtimes.local.model import LayerAttention, LocalModel
from runcast.runtimes.local.setup import LocalSetup

OFFLOAD_TOKENS = 32  # from so many, the first GPU multiplies by the host's weights too
HIDDEN, HANDED_NORM = "hidden", "handed norm"


class Matrix(NamedTuple):
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True, eq=False)
class LayerForm:
    """All that the graph needs of a layer. A model has few different ones."""

    attention: LayerAttention | None
    scan: Scan | None
    state_elements: int
    matrices: Mapping[str, Matrix]  # by GGUF's name, such as "ffn_up"


class LayerPlace(NamedTuple):
    form: LayerForm
    device: Device  # of its weights and its cache
    experts: Device
    handed_from: int | None  # another GPU that ran the layer before, and begins this one's first norm
    casts_mask: bool  # it is the first to read its mask
    is_first: bool
    picks_rows: bool  # those that logits are wanted for


def reserved_tokens(setup: LocalSetup) -> int:
    tokens = min(setup.ubatch_size, cache_cells(0, setup) * setup.sequences)
    return -(-tokens // setup.sequences) * setup.sequences


def runner_of(device: Device, setup: LocalSetup) -> Device:
    """Which device multiplies by the weights that `device` holds."""
    if device is None and setup.gpus and setup.backend != "cpu" and reserved_tokens(setup) >= OFFLOAD_TOKENS:
        return 0
    return device


def layer_part(model: LocalModel, setup: LocalSetup, place: LayerPlace) -> GraphPart:
    builder = _LayerBuilder(model, setup, place)
    builder.layer()
    return builder.part()


class _SplitGraph:
    """ggml's scheduler cuts a graph at each change of device and at each weight that must be copied.

    All that a split needs from elsewhere is copied before its first node. Sizes are in 32-bit elements for each token,
    unless they are called bytes.
    """

    def __init__(self, tokens: int, runner: Device, *, crosses_devices: bool) -> None:
        self.tokens, self.runner, self.crosses_devices = tokens, runner, crosses_devices
        self.nodes: list[GraphNode] = []
        self.split: list[GraphNode] = []
        self.count = 0

    def new(self, size: float, *reads: str, extra_bytes: int = 0, name: str = "") -> str:
        return self.add(self.runner, round(4 * self.tokens * size) + extra_bytes, reads, name=name)

    def over(self, size: int, *reads: str, name: str = "") -> str:
        return self.add(self.runner, 4 * self.tokens * size, reads, name=name, in_place=True)

    def add(
        self, device: Device, size_bytes: int, reads: tuple[str, ...] = (), *, name: str = "", in_place: bool = False
    ) -> str:
        if self.crosses_devices:
            self._start_on(device)
            made = {node.name for node in self.split}
            self.nodes.append(GraphNode("", device, 0, tuple(each for each in reads if each not in made)))
        self.count += 1
        self.split.append(GraphNode(name or str(self.count), device, size_bytes, reads, in_place))
        return self.split[-1].name

    def fetch(self, size_bytes: int, *, is_weight: bool) -> str:
        """A copy of something that the host holds outside the graph."""
        self._start_on(self.runner, is_cut=is_weight)
        self.count += 1
        self.nodes.append(GraphNode(str(self.count), self.runner, size_bytes))
        return self.nodes[-1].name

    def part(self) -> GraphPart:
        return GraphPart((*self.nodes, *self.split))

    def _start_on(self, device: Device, *, is_cut: bool = False) -> None:
        if self.split and (is_cut or self.split[-1].device != device):
            self.nodes += self.split
            self.split = []


class _LayerBuilder(_SplitGraph):
    def __init__(self, model: LocalModel, setup: LocalSetup, place: LayerPlace) -> None:
        runner = runner_of(place.device, setup)
        super().__init__(reserved_tokens(setup), runner, crosses_devices=runner != place.experts)
        self.model, self.setup, self.place = model, setup, place
        self.matrices, self.hidden_size = place.form.matrices, model.hidden_size
        self.holder = place.device  # of the weights in use

    def layer(self) -> None:
        form, size, residual = self.place.form, self.hidden_size, HIDDEN
        if self.place.is_first and "inp_gate" in self.matrices:
            self.new(len(self.model.layers) * self.rows("inp_gate"), "looked up", name="layer rows")
        if form.attention or form.scan:
            normed = self.norm(residual)
            if form.scan:
                residual = self.over(size, residual, self.scan(normed, form.scan))
            if form.attention:
                result = self.attention(normed, form.attention)
                if self.place.picks_rows:
                    result, residual = (self.new(size, each, "output rows") for each in (result, residual))
                residual = self.over(size, result, residual)
        if networks := self.feed_forward(residual):
            residual = self.over(size, *networks, residual)
        if "inp_gate" in self.matrices:
            residual = self.over(size, residual, self.layer_embedding(residual))
        self.over(size, residual, name=HIDDEN)

    def norm(self, tensor: str) -> str:
        if tensor == HIDDEN and self.place.handed_from is not None:
            return self.over(self.hidden_size, HANDED_NORM)
        return self.new(self.hidden_size, tensor)

    def rows(self, kind: str, otherwise: int = 0) -> int:
        return prod(self.matrices[kind].shape[:-1]) if kind in self.matrices else otherwise

    def product(self, kind: str, *reads: str, size: int = 0) -> str:
        if self.runner != self.holder and kind in self.matrices:
            reads = (self.fetch(self.matrices[kind].size_bytes, is_weight=True), *reads)
        return self.new(size or self.rows(kind, self.hidden_size), *reads)

    def attention(self, normed: str, attention: LayerAttention) -> str:
        result_size, gate = attention.heads * attention.value_dim, None
        if attention.is_latent:
            query, stored = self.latent_projections(normed, attention)
        else:
            query, stored, gate = self.projections(normed, attention)
        if stored:
            self.add(self.place.device, 0, (*stored, f"indices {attention.window}"))

        result = self.attend(query, attention)
        if attention.is_latent:
            result = self.new(self.rows("attn_v_b", result_size), self.product("attn_v_b", result))
        elif self.setup.flash_attention:
            result = self.rotated(result, result_size)
        else:
            result = self.new(result_size, result)
        if gate:
            pair = (self.new(result_size, gate), result)
            result = self.over(result_size, *(pair if self.setup.flash_attention else pair[::-1]))
        return self.product("attn_output", result)

    def projections(self, normed: str, attention: LayerAttention) -> tuple[str, list[str], str | None]:
        """The query, what goes into the cache, and the gate of the result if there is one."""
        query_size = attention.heads * attention.key_dim
        fused = self.product("attn_qkv", normed) if "attn_qkv" in self.matrices else None
        projected = fused or self.product("attn_q", normed, size=self.rows("attn_q", query_size))
        query = self.rotated(self.new(query_size, projected, "positions"), query_size)
        sizes = {"attn_v": attention.kv_heads * attention.value_dim, "attn_k": attention.kv_heads * attention.key_dim}
        stored = {}
        for kind in ("attn_k", "attn_v") if slides_any_window(self.model) else ("attn_v", "attn_k"):
            if attention.has_own_cache:
                tensor = fused or self.product(kind, normed, size=sizes[kind])
                if kind == "attn_k" or "inp_gate" in self.matrices:  # models with this gate norm their values
                    tensor = self.new(sizes[kind], tensor, "positions")
                stored[kind] = self.rotated(tensor, sizes[kind])
        is_gated = self.rows("attn_q") == 2 * query_size
        return query, [stored[kind] for kind in sorted(stored)], projected if is_gated else None

    def rotated(self, tensor: str, size: int) -> str:
        """What goes into a quantised cache is first multiplied by a Hadamard matrix, to spread its outliers."""
        return self.new(size, "rotation", tensor) if is_quantized(self.setup.cache_type) else tensor

    def latent_projections(self, normed: str, attention: LayerAttention) -> tuple[str, list[str]]:
        heads, rank, rotary_dim = attention.heads, attention.value_dim, attention.key_dim - attention.value_dim
        if "attn_q_a" in self.matrices:
            query = self.product("attn_q_b", self.product("attn_q_a", normed))
        else:
            query = self.product("attn_q", normed)
        absorbed = self.product("attn_k_b", query, size=heads * rank)
        query = self.new(heads * attention.key_dim, absorbed, self.new(heads * rotary_dim, query, "positions"))
        compressed = self.product("attn_kv_a_mqa", normed)
        key = self.new(attention.key_dim, self.new(rank, compressed), self.new(rotary_dim, compressed, "positions"))
        return query, [key]

    def attend(self, query: str, attention: LayerAttention) -> str:
        cells, result_size = cache_cells(attention.window, self.setup), attention.heads * attention.value_dim
        key_bytes, value_bytes = key_and_value_bytes(attention, self.setup)
        value_bytes = value_bytes or key_bytes  # a view of the keys, which is copied with its gaps
        mask = f"mask {attention.window}"
        if self.setup.flash_attention:
            if self.place.casts_mask:
                self.new(cells / 2, mask, name=f"half {mask}")
            return self.new(result_size, query, *self.cached(key_bytes), *self.cached(value_bytes), f"half {mask}")
        values = []
        if attention.is_latent:  # its values are transposed for each micro-batch
            transposed_bytes = key_bytes * attention.value_dim // attention.key_dim
            values = [self.new(0, *self.cached(value_bytes), extra_bytes=transposed_bytes)]
        scores = self.new(attention.heads * cells, *self.cached(key_bytes), query)
        weights = self.over(attention.heads * cells, scores, mask)
        return self.new(result_size, *(values or self.cached(value_bytes)), weights)

    def cached(self, size_bytes: int) -> list[str]:
        """A GPU that runs a layer of the host's needs a copy of its cache."""
        return [self.fetch(size_bytes, is_weight=False)] if self.runner != self.place.device else []

    def scan(self, normed: str, scan: Scan) -> str:
        """A gated delta net's, which is taken for Mamba's too."""
        home, result_size = self.place.device, scan.heads * scan.value_dim
        state_bytes = 4 * self.setup.sequences * scan.state_elements
        past_bytes = max(4 * self.setup.sequences * self.place.form.state_elements - state_bytes, 4)
        channels, is_delta_net = self.rows("ssm_conv1d", result_size), "ssm_in" not in self.matrices
        past = self.add(home, past_bytes)
        projected = self.product("attn_qkv" if is_delta_net else "ssm_in", normed)
        joined = self.new(channels, past, projected, extra_bytes=past_bytes)
        self.add(home, 0, (joined,))
        state = self.add(home, state_bytes)
        operands = [self.product("ssm_conv1d", joined, size=channels)]
        if is_delta_net:
            operands += [self.new(scan.key_heads * scan.key_dim, operands[0]) for _ in ("queries", "keys")]
            for kind in ("ssm_alpha", "ssm_beta"):
                operands.append(self.new(scan.heads, self.product(kind, normed, size=scan.heads)))
        result = self.new(result_size, self.new(result_size, *operands, state, extra_bytes=state_bytes))
        gate = self.product("attn_gate", normed, size=result_size) if is_delta_net else projected
        return self.product("ssm_out", self.over(result_size, result, self.new(result_size, gate)))

    def feed_forward(self, residual: str) -> list[str]:
        """The results of its experts and of its dense or shared network."""
        dense = [ending for ending in ("", "_shexp") if f"ffn_down{ending}" in self.matrices]
        has_experts = "ffn_down_exps" in self.matrices
        if not dense and not has_experts:
            return []
        normed = self.norm(residual)
        results = [self.experts(normed)] if has_experts else []
        for ending in dense:
            kinds = (f"ffn_gate{ending}", f"ffn_up{ending}")
            halves = [self.product(kind, normed) for kind in kinds if kind in self.matrices]
            inner = self.new(self.matrices[f"ffn_down{ending}"].shape[-1], *halves)
            results.append(self.product(f"ffn_down{ending}", inner))
        if "ffn_gate_inp_shexp" in self.matrices:
            results[-1] = self.over(self.hidden_size, results[-1], self.new(1, normed))
        return results

    def experts(self, normed: str) -> str:
        used, (experts, result_size, inner_size) = self.model.experts_per_token, self.matrices["ffn_down_exps"].shape
        scores = self.product("ffn_gate_inp", normed, size=experts)
        order = self.new(experts, scores)
        chosen = self.new(used, scores, order)
        weights = self.new(used, chosen, self.new(1, chosen))

        own_runner = self.runner
        self.holder, self.runner = self.place.experts, runner_of(self.place.experts, self.setup)
        kinds = [kind for kind in ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps") if kind in self.matrices]
        halves = [self.product(kind, normed, order, size=used * self.matrices[kind].shape[1]) for kind in kinds]
        results = self.product("ffn_down_exps", self.new(used * inner_size, *halves), order, size=used * result_size)
        self.holder, self.runner = self.place.device, own_runner
        return self.new(self.hidden_size, self.over(used * result_size, results, weights))

    def layer_embedding(self, residual: str) -> str:
        """Each layer adds in its slice of an embedding that the first one works out for all."""
        gate = self.product("inp_gate", residual)
        if self.place.is_first:
            size = len(self.model.layers) * self.rows("inp_gate")
            normed = self.new(size, self.product("per_layer_model_proj", HIDDEN, size=size))
            self.new(size, self.over(size, normed, "layer rows"), name="layer inputs")
        return self.product("proj", self.over(self.rows("inp_gate"), gate, "layer inputs"))

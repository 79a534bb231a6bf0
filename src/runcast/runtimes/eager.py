"""The kernels that eager PyTorch launches for one call, and the scratch memory that they need."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil, prod

from runcast.runtimes.eager_memory_bound import FLOATS, copy_of, memory_bound_kernel_of, needs_dense_input
from runcast.runtimes.kernels import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Convolution,
    Kernel,
    Matmul,
    MemoryBoundKernel,
    MemoryBoundKind,
    Recurrent,
    Scan,
    is_own_kernel,
)
from runcast.runtimes.target import Target
from runcast.trace.counting import work_of
from runcast.trace.formulas.scans import CHUNK_TOKENS
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS
from runcast.trace.trace import Call, Tensor
from runcast.trace.work import AttentionPass, ConvolutionPass, GroupedProduct, Product, RecurrentPass, ScanPass, Work

_ADDS_FIRST_OPERAND = ("addmm", "_addmm_activation", "addmv", "baddbmm", "addbmm")
_PACKED_WEIGHTS = {"_weight_int8pack_mm": "int8", "_weight_int4pack_mm": "int4", "_weight_int4pack_mm_for_cpu": "int4"}
# How often the default multi-tensor update reads and writes a tensor of the parameters' size, in each of its kernels.
_FOREACH_ADAM = ((2, 1), (1, 1), (2, 1), (1, 1), (1, 1), (1, 1), (3, 1))
_FOREACH_ADAFACTOR = ((3, 0), (0, 1), (1, 1), (1, 1), (2, 1), (1, 0), (2, 1))
_FOREACH = {"adam": _FOREACH_ADAM, "adamw": ((1, 1), *_FOREACH_ADAM), "sgd": ((2, 1),), "adafactor": _FOREACH_ADAFACTOR}
_LEAST_COPIED_BYTES = 2**20  # a smaller copy from the host costs only the wait for the device
_TILE_SIDES = (256, 64, 16)
# About how often transformers' own code for a scan goes over its states and scores, and over its keys and values.
_PASSES_OVER_STATES, _PASSES_OVER_OPERANDS = 8, 20
_FOREACH_MOMENTUM = ((1, 1), (2, 1), (2, 1))


def eager_kernels(call: Call, *, cpu: bool = False, tf32: bool = False) -> tuple[Kernel, ...]:
    return kernels_of(call, work_of(call), Target(cpu=cpu, tf32=tf32))


def kernels_of(call: Call, work: Work, target: Target) -> tuple[Kernel, ...]:
    if work.family in _BY_FAMILY and (work.macs or work.family == "optimizer"):
        return tuple(_BY_FAMILY[work.family](call, work, target))
    if call.name == "copy_from_host" and not target.cpu and call.outputs[0].stored_bytes >= _LEAST_COPIED_BYTES:
        return (Collective("offload", call.outputs[0].stored_bytes, 1),)
    if work.family in ("allocate", "sync") or not (work.read_bytes or work.written_bytes):
        return ()
    copies = [copy_of(tensor, reorders=tensor.layout != "strided") for tensor in needs_dense_input(call, work)]
    kernel = memory_bound_kernel_of(call, work)
    if not target.cpu and call.outputs and (work.family == "batch_norm" or "upsample" in call.name):
        kernel = replace(kernel, plane=prod(call.outputs[0].shape[2:]))
    return (*copies, kernel)


def factors(call: Call) -> tuple[int, int]:
    """The positions of a matrix product's two factors among the call's inputs."""
    return (1, 2) if call.name in _ADDS_FIRST_OPERAND else (0, min(1, len(call.inputs) - 1))


def _compute_dtype(tensor: Tensor, tf32: bool) -> str:
    dtype = tensor.dtype if tensor.dtype in (*FLOATS, "fp8", "int8") else "fp32"
    return "tf32" if tf32 and dtype == "fp32" else dtype


def _products(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    left, right = (call.inputs[position] for position in factors(call))
    dtype = _compute_dtype(left, target.tf32 and not target.cpu)
    layout = "".join("t" if tensor.layout == "transposed" else "n" for tensor in (left, right))
    addend = call.inputs[0] if call.name in _ADDS_FIRST_OPERAND else None
    bias = addend is not None and len(addend.shape) <= 1
    if addend is not None and not bias and call.args.get("beta") != 0 and not call.mutated:
        yield copy_of(call.outputs[0], reorders=False)
    for part in work.parts:
        if isinstance(part, GroupedProduct):
            part = among_experts(part)
        if isinstance(part, Product) and part.macs:
            packed = _PACKED_WEIGHTS.get(call.name)
            shared = not target.cpu and part.batch > 1 and 0 in right.broadcast_axes
            narrow = DTYPE_BYTES[dtype] <= 1
            yield Matmul(part.batch, part.m, part.n, part.k, dtype, packed, bias, layout, shared, narrow_input=narrow)


def among_experts(part: GroupedProduct) -> Product:
    """Routing is taken as uniform, so a few tokens reach only some of the experts and read only their weights."""
    sizes = {"m": part.m, "n": part.n, "k": part.k}
    rows = sizes[part.split]
    reached = max(1, round(part.groups * (1 - (1 - 1 / part.groups) ** rows)), min(rows, part.groups, 2))
    sizes[part.split] = ceil(rows / reached)
    return Product(reached, **sizes)


def _convolutions(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    backward = "backward" in call.name
    images = call.inputs[:2] if backward else call.inputs[:1]  # a backward pass reads the output's gradient too
    channels_last = any(tensor.layout == "channels_last" for tensor in (*call.inputs, *call.outputs))
    # cuDNN uses TF32 unless told not to.
    dtype = _compute_dtype(images[0], tf32=not target.cpu and call.args.get("allow_tf32", True))
    wanted = "channels_last" if channels_last else "contiguous"
    for image in images:
        if image.layout != wanted and image.elements > image.shape[0] * image.shape[min(1, len(image.shape) - 1)]:
            yield copy_of(image, reorders=channels_last or image.layout != "strided")
    kernels = [
        Convolution(
            *(part.batch, part.in_channels, part.out_channels, part.in_size, part.out_size, part.window, part.stride),
            *(dtype, part.groups, channels_last),
            which=part.which,  # type: ignore[arg-type]
        )
        for part in work.parts
        if isinstance(part, ConvolutionPass)
    ]
    yield from kernels
    if target.cpu or not kernels:
        return
    if backward and (call.args.get("output_mask") or (False,))[-1]:
        image = images[0]
        rows = kernels[0].out_channels
        size = (image.stored_bytes, 4 * rows, image.elements)
        yield MemoryBoundKernel(
            "reduce", *size, image.dtype, image.elements, image.elements // rows, channels_last, name="sum"
        )
    elif not backward and call.args.get("bias") is not None and not is_own_kernel(kernels[0]):  # which adds it
        out = call.outputs[0]
        size = (out.stored_bytes, out.stored_bytes, out.elements)
        yield MemoryBoundKernel("strided", *size, out.dtype, out.elements, channels_last=channels_last, name="add_")


def _attention(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    query = call.args.get("query", call.inputs[0])
    dtype = _compute_dtype(query, tf32=False)
    masked = call.args.get("mask") is not None
    for part in work.parts:
        if isinstance(part, Product):  # a fused layer's projections
            yield Matmul(part.batch, part.m, part.n, part.k, _compute_dtype(query, target.tf32), bias=True, layout="nt")
        if not isinstance(part, AttentionPass):
            continue
        if target.cpu and call.args.get("dropout"):
            yield from _unfused_attention(part, dtype)
            continue
        if not target.cpu and call.name.startswith("attention") and len(query.shape) != 4:
            yield from _plain_attention(part, query, masked, target)
            continue
        queries = part.keys if call.args.get("balanced") else part.queries
        yield Attention(
            requests=call.args.get("sequences") or ((part.batch, queries, part.keys),),
            share=part.queries / queries if queries else 1.0,
            heads=part.heads,
            kv_heads=part.kv_heads,
            head_dim=(part.head_dim + part.value_dim) // 2,
            dtype=dtype,
            # A kernel that is handed a mask visits every score, whatever the mask hides.
            causal=bool(call.args.get("causal")) and not masked,
            window=0 if masked else call.args.get("window") or 0,
            backward=part.gradients is not None,
            masked=masked,
            library=call.args.get("kernel", ""),
        )


def _unfused_attention(part: AttentionPass, dtype: str) -> Iterator[Kernel]:
    """The CPU has no fused kernel with dropout."""
    heads, size, backward = part.batch * part.heads, 4 * part.scores, part.gradients is not None

    def over_scores(kind: str, name: str, reads: int) -> MemoryBoundKernel:
        row = part.keys if kind == "softmax" else 0
        return MemoryBoundKernel(kind, reads * size, size, part.scores, dtype, part.scores, row, False, backward, name)  # type: ignore[arg-type]

    yield Matmul(heads, part.queries, part.keys, part.head_dim, dtype, layout="nt")
    yield Matmul(heads, part.queries, part.value_dim, part.keys, dtype)
    if backward:
        yield from [Matmul(heads, part.keys, part.head_dim, part.queries, dtype, layout="tn")] * 2
        yield over_scores("elementwise", "mul", 2)
        yield over_scores("softmax", "_softmax_backward_data", 2)
    else:
        yield over_scores("elementwise", "add_", 1)
        yield over_scores("softmax", "_softmax", 1)
        yield over_scores("random", "dropout", 1)


def _plain_attention(part: AttentionPass, query: Tensor, masked: bool, target: Target) -> Iterator[Kernel]:
    """The GPU's fused kernels take four axes only. Other shapes get separate operators, which PyTorch runs in fp32."""
    heads, backward = part.batch * part.heads, part.gradients is not None
    dtype = "fp64" if query.dtype == "fp64" else "tf32" if target.tf32 else "fp32"
    operands = heads * (2 * part.queries + 2 * part.keys) * part.head_dim

    def over(kind: MemoryBoundKind, elements: int, reads: int, writes: int, name: str) -> MemoryBoundKernel:
        row = part.keys if kind in ("softmax", "reduce") else 0
        return MemoryBoundKernel(kind, reads * elements, writes * elements, elements, "fp32", elements, row, name=name)

    for _ in range(2 if backward else 1):
        yield Matmul(heads, part.queries, part.keys, part.head_dim, dtype, layout="nt")
        yield Matmul(heads, part.queries, part.value_dim, part.keys, dtype)
    yield over("strided", operands, 2, 4, "_to_copy")
    yield over("softmax", part.scores, 8 if backward else 4, 4, "_softmax")
    if target.runtime.compiled or backward:  # a compiler folds the rest into those
        return
    yield over("strided", operands // 2, 4, 4, "mul")
    if query.layout != "contiguous":
        yield over("strided", operands * 3 // 4, 4, 4, "clone")
    if query.dtype in ("fp16", "bf16"):  # the weights are narrowed again, though no one asks for them
        yield over("elementwise", part.scores, 4, 2, "_to_copy")
    if masked:
        yield over("strided", part.scores, 4, 4, "add_")
    # The softmax is guarded against rows that are wholly masked.
    yield over("elementwise", part.scores, 4, 1, "isneginf")
    yield over("reduce", part.scores, 1, 0, "all")
    yield over("strided", part.scores, 4, 4, "where")


def _recurrent(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    dtype = _compute_dtype(call.inputs[0], tf32=not target.cpu)
    for part in work.parts:
        if isinstance(part, RecurrentPass):
            batch = ceil(part.tokens / part.steps)
            yield Recurrent(batch, part.steps, part.input_size, part.hidden_size, part.gates, dtype, part.backward)


def _scan(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    value, state, part = call.args["value"], call.args["state"], work.parts[0]
    dtype = _compute_dtype(value, tf32=False)
    if not isinstance(part, ScanPass):
        sizes = (work.read_bytes, work.written_bytes, value.elements)
        if target.cpu:
            yield from _convolutions(call, work, target)
            yield MemoryBoundKernel("elementwise", *sizes, dtype, value.elements, name="silu")
        else:
            yield MemoryBoundKernel(
                "fused", *sizes, dtype, work.flops, backward="backward" in call.name, name=call.name
            )
    elif target.cpu:
        yield from _spelled_out_scan(part)
    else:
        shape = (part.batch, part.tokens, part.heads, part.key_heads, part.key_dim, part.value_dim)
        yield Scan(part.rule, *shape, dtype, state.dtype if state else "fp32", part.backward)  # type: ignore[arg-type]


def _spelled_out_scan(part: ScanPass) -> Iterator[Kernel]:
    """A CPU has no kernel for it, and runs products and elementwise operators in fp32."""
    chunk_tokens, runs = CHUNK_TOKENS[part.rule], 2 if part.backward else 1
    elements = part.spelled_out_elements(chunk_tokens)

    def sweep(size: int) -> MemoryBoundKernel:
        return MemoryBoundKernel("strided", 4 * size, 4 * size, size, "fp32", size, name="mul")

    yield from [sweep(elements)] * (runs * _PASSES_OVER_STATES)
    if part.rule != "mamba" and part.tokens > 1:
        operands = part.batch * part.tokens * part.heads * (part.key_dim + part.value_dim)
        yield from [sweep(operands)] * (runs * _PASSES_OVER_OPERANDS)
        chunks = part.batch * part.heads * ceil(part.tokens / chunk_tokens)
        with_states = Matmul(chunks, chunk_tokens, part.value_dim, part.key_dim, "fp32")
        within_chunks = Matmul(chunks, chunk_tokens, chunk_tokens, part.key_dim + part.value_dim, "fp32")
        yield from [with_states] * (part.macs // (part.tokens * part.state_elements))
        yield from [within_chunks] * runs


def _optimizer(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    kind, parameters = OPTIMIZER_KINDS[call.args["kind"]].rule, call.args["params"]
    traffic = _FOREACH_MOMENTUM if kind == "sgd" and call.args.get("states") else _FOREACH[kind]
    if parameters and (target.runtime.compiled or call.args.get("fused")):
        elements = sum(tensor.elements for tensor in parameters)
        yield MemoryBoundKernel(
            "optimizer", work.read_bytes, work.written_bytes, elements, parameters[0].dtype, elements, name=kind
        )
        return
    if target.cpu:  # a loop over the parameters
        groups = [(tensor,) for tensor in parameters]
        traffic = ((sum(reads for reads, _ in traffic), sum(writes for _, writes in traffic)),)
    else:
        groups = [parameters] if parameters else []
    for group in groups:
        size, elements = sum(tensor.stored_bytes for tensor in group), sum(tensor.elements for tensor in group)
        for reads, writes in traffic:
            yield MemoryBoundKernel(
                "optimizer", reads * size, writes * size, elements, group[0].dtype, elements, name=kind
            )


def _custom(call: Call, work: Work, target: Target) -> Iterator[Kernel]:
    """Only a count of its MACs is known, so it is priced as the product with those MACs and about its traffic."""
    first = (*call.inputs, *call.outputs)[0]
    dtype = call.args.get("compute_dtype") or _compute_dtype(first, target.tf32 and not target.cpu)
    elements = max(1, work.read_bytes + work.written_bytes) / DTYPE_BYTES[dtype]
    side = max(1, round(min(work.macs ** (1 / 3), 2 * work.macs / elements)))
    tile = next((each for each in _TILE_SIDES if side > each / 2), 1)
    side = round(side / tile) * tile
    yield Matmul(1, max(1, round(work.macs / side**2)), side, side, dtype, narrow_input=DTYPE_BYTES[dtype] <= 1)


_BY_FAMILY: dict[str, Callable[[Call, Work, Target], Iterator[Kernel]]] = {
    "matmul": _products,
    "convolution": _convolutions,
    "attention": _attention,
    "recurrent": _recurrent,
    "scan": _scan,
    "optimizer": _optimizer,
    "custom": _custom,
}

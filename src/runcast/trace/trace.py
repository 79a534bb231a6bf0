"""A trace: what a workload runs, as plain data that does not depend on the tracing machine.

Calls are interned: every layer of a deep model shares the same few `Call` objects, which compare and hash by
identity. Work out anything costly once per distinct call, in a dictionary keyed by it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from runcast.trace.workload_options import Options

PHASES = ("forward", "backward", "optimizer", "encode", "prefill", "decode")
ROLES = ("weight", "buffer", "input", "activation", "gradient", "optimizer", "kv_cache")
LAYOUTS = ("contiguous", "channels_last", "transposed", "permuted", "strided")
SHARDINGS = ("none", "zero1", "zero2", "zero3", "fsdp")
PROBE_BATCH = 5  # few other axes are this long

ITEM_BYTES = {
    **{"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "bool": 1},
    **{"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint64": 8, "uint32": 4, "uint16": 2, "uint8": 1},
    **{"complex128": 16, "complex64": 8, "complex32": 4},
}


class Tensor(NamedTuple):
    """An operand as an operator sees it.

    `layout` names the order of the axes in memory: `transposed` swaps the last two, `permuted` is any other order
    with a different innermost axis, and `strided` has a dense innermost axis but gaps or reordered outer axes.
    """

    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    broadcast_axes: tuple[int, ...] = ()  # stride 0: stored once
    batch_axes: tuple[int, ...] = ()  # sizes proportional to the batch
    token_axes: tuple[int, ...] = ()  # sizes proportional to the padded prompt; [batch * seq, d] has axis 0 in both

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        if not self.broadcast_axes:
            return prod(self.shape) * ITEM_BYTES[self.dtype]
        sizes = (size for axis, size in enumerate(self.shape) if axis not in self.broadcast_axes)
        return prod(sizes) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """An operator with the shapes it was given.

    `name` is aten's without the overload or an in-place underscore ("add"), or "library::name" for any other.
    `args` has the schema's names; a value is a `Tensor`, a scalar, or a tuple of those. Types, memory formats and
    infinities are strings. These logical operators stand for whatever a device runs in their place:

    - attention(query, key, value, mask, causal, dropout, window, kv_repeats): the layout is [..., heads, tokens, dim].
      `causal` is also set for a mask that is known to hide the future, and `window` if it slides. `kv_repeats` is
      the model's query heads per key head, where it has evened them out: by copying the keys and values or, in
      decoding, by folding those query heads into the token axis. If they are there, `kernel` names the library
      that runs it (flash2, flash3 or flex), and `sequences` has (how many, queries, keys) of those packed into one row.
      `balanced` says that the queries are one rank's even share of a causal sequence.
    - recurrent(input, state, weights, cell, layers, bidirectional, steps, dropout): `cell` is lstm, gru or rnn.
    - scan(value, key, state, others, rule, gives_state): linear attention or a state-space layer, with the operands
      laid out as its library takes them. `others` are the queries, gates and biases. With `gives_state`, the second
      output is the last state. `in_place` is there, and true, if it changes `state` instead.
    - short_convolution(value, key, state, others): the causal, depthwise one before a scan, with its activation.
      `key` is its weight, and `in_place` is as above.
    - dropout(input, p)
    - rms_norm(input, normalized_shape, weight)
    - each of these with `_backward`: the same arguments, and `needs`, one flag for each tensor argument that says
      whether it gets a gradient. The outputs are those gradients.
    - optimizer_step(kind, params, states): `kind` is adamw, adam or sgd, and `states` the tensors kept per parameter.
      `fused` is there, and true, if it is one pass over them.
    - collective(kind, input, ranks, stride, blocking): among `ranks` ranks that are `stride` apart. Unless it is
      `blocking`, other work goes on until an op on stream 0 needs its result. `lead`, if it is there, is how many
      ops earlier its stream lets it start. The kind "offload" is a copy to or from the host, and has no ranks.
    - operator_boundary(tensors): they go into or come out of an operator whose parts are recorded. No compiler fuses
      across it.
    - read_on_host(input): the host waits for the device, and for this tensor if there is one.
    - copy_from_host(): a copy of data into its output, which the host waits for.
    - empty_cache(): the host waits for the device, and the allocator gives its free memory back.

    When a gradient is needed, the last output of the first six is the state that a GPU kernel keeps for the
    backward pass: the log-sum-exp, the reserve space, a chunk's solved system, nothing, the mask,
    each row's scale.
    """

    name: str
    args: Mapping[str, Any]
    outputs: tuple[Tensor, ...]
    mutated: tuple[str, ...] = ()  # the arguments that it writes to
    overload: str = ""  # of torch's operator, such as "Tensor" in aten.add.Tensor
    tag: str = ""  # torch's word for an operator that has no formula here: "pointwise" or "reduction"
    declared: tuple[int, int] | None = None  # MACs and FLOPs from a formula that the user registered

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(tensors_in(tuple(self.args.values())))


def is_bookkeeping(call: Call) -> bool:
    """Whether it handles only indices and masks. Such arithmetic is not floating-point, so it adds no FLOPs."""
    return all(tensor.dtype in ("int64", "int32", "bool") for tensor in (*call.inputs, *call.outputs))


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


class Op(NamedTuple):
    """One execution of a call. Views launch nothing, so they are only counted."""

    call: Call  # in a segment of several steps, that of the last step
    module: str  # a key of `Trace.modules`; in the backward pass, the module whose forward pass is differentiated
    phase: str
    reads: tuple[int, ...]  # for each of `call.inputs`, its index in `Segment.storages`
    writes: tuple[int, ...]  # the same for `call.outputs`
    views: int = 0  # view operators run since the previous op
    module_calls: int = 0  # modules entered since the previous op
    recomputed: bool = False  # a checkpointed forward operator, run again during the backward pass
    first_call: Call | None = None  # that of the segment's first step, where shapes grow from step to step
    seconds: float | None = None  # measured, per step
    compiled: bool = False  # inside a region that a script gave to torch.compile
    stream: int = 0  # the script's own CUDA streams count from 1
    line: str = ""  # of the script, as "train.py:120"


class Storage(NamedTuple):
    """Memory that is alive while the ops from `born` to `freed` run, both included."""

    size_bytes: int
    dtype: str
    role: str
    born: int  # -1: there before the segment
    freed: int  # the number of ops: outlives the segment
    batch_power: int = 0  # the size is proportional to batch ** batch_power * padded prompt ** token_power
    token_power: int = 0
    name: str = ""  # of the parameter that it is, or whose gradient or optimizer state it holds


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """A run of ops with all the memory that is alive during it.

    A forward pass or a training step is one segment. Generation has one for encode and prefill, which yields the
    first token, then decode segments. A decode segment stands for `steps` steps that run the same ops on shapes that
    grow linearly (see `trace.steps`), and holds the storages of the last, which is the largest. A `Loop` has a segment
    for each step, and what ran between them, such as evaluation, `aside`.
    """

    ops: tuple[Op, ...]
    storages: tuple[Storage, ...]
    steps: int = 1
    aside: bool = False  # it needs memory, but takes no part in a step's time


class Parameter(NamedTuple):
    name: str  # the first of its names, if it is shared
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    quantized: str = ""  # the format that a checkpoint stores it in, where that is not `dtype`


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What a published model's config says that no operator shows."""

    bytes_per_weight: Mapping[str, float] = field(default_factory=dict)  # with scales; by format, where it is stated
    weight_only: tuple[str, ...] = ()  # formats whose weights are widened, even where there is arithmetic for them
    fp8_format: str = "fp8"  # one of `FP8_FORMATS`: how its fp8 weights are scaled
    kv_cache_dtype: str | None = None  # that it asks a serving engine for
    has_draft_layers: bool = False  # for multi-token prediction
    is_multimodal: bool = False
    image_tokens: int = 0  # that each image in the traced prompts makes
    lacks_generate: bool = False
    notes: tuple[str, ...] = ()  # on how the config was read; they are among the trace's too


class Sparsity(NamedTuple):
    """How an attention layer chooses among its keys, or compresses them."""

    chooser: str = ""  # the child module that does; none where the layer takes an earlier one's choice
    selected: int = 0  # the most cached entries that a query reads besides its window; 0: all
    compression: int = 1  # the tokens that a cached entry stands for
    index_heads: int = 0  # of the indexer that scores the entries, if it has one
    index_dim: int = 0
    index_compression: int = 1  # the tokens that an index key stands for
    latent_dim: int = 0  # in latent attention, of a cached entry without its rotary part
    rotary_dim: int = 0


class Window(NamedTuple):
    """How many keys an attention layer reads for each query, and how many its cache keeps."""

    tokens: int  # 0: all
    chunked: bool = False  # it reads to the start of the token's own chunk of that size, instead of sliding
    keeps_all: bool = False  # it chooses the keys that it reads among all earlier ones, as sparse attention does
    sparsity: Sparsity | None = None  # with it, `tokens` are read as they are, besides what it chooses

    @property
    def kept_tokens(self) -> int:
        """0 stands for all."""
        return 0 if self.keeps_all else self.tokens


@dataclass(frozen=True, slots=True)
class Measured:
    """Uninstrumented runs of the whole workload."""

    device: str
    samples_seconds: tuple[float, ...]
    first_token_seconds: float | None = None
    per_token_seconds: float | None = None
    threads: int | None = None
    hardware_id: str | None = None


@dataclass(frozen=True, slots=True)
class RecordedLayout:
    """How a script divided its work. The fields mean what those of a job's `Layout` do, under the same names."""

    dp: int = 1  # the devices, or groups of them, that each take samples of their own
    tp: int = 1
    accumulate: int = 1  # the micro-batches whose gradients one step sums
    shard: str = "none"  # one of `SHARDINGS`
    shard_group: int | None = None  # the replicas that divide the state among them, where that is not all


@dataclass(frozen=True, slots=True)
class MemoryOutlook:
    """What a script showed of the memory that its job needs beyond the steps in the trace."""

    doubt: str = ""  # why it may need more on any device, such as "its evaluation was not reached"
    may_meet_larger_batches: bool = False  # they vary, and not all were seen
    growth_bytes: float = 0.0  # that each step keeps
    growth_line: str = ""  # of the script, where they are made
    first_steps: int = 0  # that ran in a row; the timed steps hold the growth of so many
    unseen_growth_steps: float = 0.0  # for how many steps the growth may go on, besides what the trace holds


@dataclass(frozen=True, slots=True)
class Loop:
    """The steps that were found in the user's own code, as rank 0 ran them."""

    steps: int  # that the segments hold. A prediction is of their mean
    samples: float  # in one step on this rank, over all its micro-batches
    tokens: float
    layout: RecordedLayout = RecordedLayout()
    summed: bool = True  # the profile's figures are those of all that ran, and not of the mean step
    total_steps: int | None = None  # that the script means to take
    loading_seconds: float | None = None  # that one step's data took to load on the tracing machine
    framework: str = "pytorch"  # whose trainer ran the loop
    memory_outlook: MemoryOutlook = MemoryOutlook()

    @property
    def devices(self) -> int:
        return self.layout.dp * self.layout.tp


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    name: str
    options: Options  # resolved: batch, seq and new_tokens are those that ran, where they are known
    segments: tuple[Segment, ...]
    modules: Mapping[str, str]  # path -> class name, in the model's order; the root's path is ""
    parameters: tuple[Parameter, ...]
    notes: tuple[str, ...] = ()  # whatever was assumed, guessed or extrapolated
    measured: Measured | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    max_context: int | None = None  # the most tokens that the model takes in one request
    windows: Mapping[str, Window] = field(default_factory=dict)  # by module; other attention sees the whole context
    loop: Loop | None = None
    # A batch of 1 can hide its axis. These are then the segments at `PROBE_BATCH`, or none if that could not be traced.
    probe: tuple[Segment, ...] | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    # Optimizers that ran and that `options.optimizer` cannot name: their classes, or "hand" for an update without one.
    other_optimizers: tuple[str, ...] = ()
    cuda_graphs: bool = False  # the script replays some, or asks torch.compile to
    # A script may leave its replicas to an engine, such as DeepSpeed's, whose work is not recorded. The ops are then
    # one replica's, and these options of `predict` add the rest.
    job_options: Mapping[str, bool | int | str] = field(default_factory=dict)
    unpriced_bytes: int = 0  # the most that such an engine holds in buffers of its own, which no prediction counts

    def share(self, segment: Segment) -> float:
        """How much of the segment's time goes into one step."""
        if segment.aside:
            return 0.0
        return 1 / self.loop.steps if self.loop else 1.0

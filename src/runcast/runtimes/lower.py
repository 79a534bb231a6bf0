"""Lower a whole trace: every segment, through every pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from threading import Lock

from cachetools import LRUCache

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Facts, Graph, facts_of, graph_of
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.layout import LATE, Layout
from runcast.runtimes.parallel.pipeline_parallel import split_layers
from runcast.runtimes.pass_order import pass_order
from runcast.runtimes.peak import Lifetimes, Memory, lifetimes_of, peak_of
from runcast.runtimes.schedule import KernelIndex, Schedule, schedules_of
from runcast.runtimes.target import USUAL_NODE_DEVICES, Target
from runcast.trace.rescaling import scale_call
from runcast.trace.steps import call_at
from runcast.trace.trace import Call, Segment, Trace

_LONG_DECODE_SAMPLES = 4
# Training steps before they are divided into stages. A search tries many layouts on each.
_WHOLE_GRAPHS: LRUCache[object, Graph] = LRUCache(maxsize=16)
_WHOLE_GRAPHS_LOCK = Lock()


@dataclass(frozen=True, eq=False)
class Lowered:
    """What one device launches and holds. It is the same for most GPUs, so lower once and price many times."""

    target: Target
    kernels: tuple[Kernel, ...]
    schedules: tuple[Schedule, ...]
    lifetimes: tuple[Lifetimes, ...]  # for each segment of the trace, and in a pipeline for each kind of rank
    notes: tuple[str, ...]
    host_kernels: tuple[int, ...] = ()  # those of `kernels` that the job's second device runs
    host_lifetimes: tuple[Lifetimes, ...] = ()  # of what lies in the host's memory, where anything does

    @cached_property
    def memory(self) -> Memory:
        return peak_of(self.lifetimes)


def lower(trace: Trace, target: Target) -> Lowered:
    return _lower(trace, narrowed(target, trace), ends_only=False)


def lower_ends(trace: Trace, target: Target) -> Lowered:
    """Only a generation's prompt and its last step. One of the two has its peak of memory."""
    return _lower(trace, narrowed(target, trace), ends_only=True)


def narrowed(target: Target, trace: Trace) -> Target:
    """Without what sets devices apart, unless the trace depends on it."""
    return replace(
        target,
        lacks=target.lacks if trace.options.quantize else frozenset(),
        node_devices=target.node_devices if target.layout.ep > 1 else USUAL_NODE_DEVICES,
        tf32=trace.options.compute_dtype == "tf32",
    )


@lru_cache(maxsize=8)
def _lower(trace: Trace, target: Target, *, ends_only: bool) -> Lowered:
    lowering, index = _Lowering(trace, target), KernelIndex(trace.modules)
    prompt_tokens = max(trace.options.lengths, default=0)
    schedules, lifetimes, host_lifetimes, notes = [], [], [], []
    generated = 0
    for number, segment in enumerate(trace.segments):
        decodes = bool(segment.ops) and segment.ops[0].phase == "decode"
        phase = trace.options.mode
        if phase == "generate":
            phase = "decode" if decodes else "prefill"
        generated_at_end = generated + segment.steps if decodes else generated
        samples = list(sampled_steps(segment.steps, prompt_tokens + generated)) if decodes else [(0, segment.steps)]
        if ends_only and decodes:
            samples = [(segment.steps - 1, 1)] if segment is trace.segments[-1] else []
        graphs: list[Graph] = []
        for step, repeats in samples:
            graphs = lowering.graphs(segment, step, generated + step + 1 if decodes else 0, generated_at_end)
            for graph in graphs:
                times = repeats * trace.share(segment)
                schedules += schedules_of(graph, index, phase, times, number, staged=target.layout.pp > 1)
                notes += graph.notes
        generated = generated_at_end
        context = prompt_tokens + generated if prompt_tokens else 0
        for graph in graphs:
            lifetimes.append(lifetimes_of(graph, context, decodes=decodes))
            if any(buffer.on_host for buffer in graph.buffers):
                host_lifetimes.append(lifetimes_of(graph, context, decodes=decodes, on_host=True))
    return Lowered(
        target=target,
        kernels=tuple(index.kernels),
        schedules=tuple(schedules),
        lifetimes=tuple(lifetimes),
        notes=tuple(dict.fromkeys(notes)),
        host_kernels=tuple(index.on_host.values()),
        host_lifetimes=tuple(host_lifetimes),
    )


def last_step(trace: Trace, target: Target) -> list[Graph]:
    """The last decode step of a generation, on each kind of pipeline stage."""
    generated = sum(segment.steps for segment in trace.segments[1:])
    last = trace.segments[-1]
    return _Lowering(trace, narrowed(target, trace)).graphs(last, last.steps - 1, generated, generated)


def sampled_steps(steps: int, context: int) -> Iterator[tuple[int, float]]:
    """(step, how many steps it stands for). Time is close to linear in the context, so midpoints give the sum."""
    count = 1 if steps <= max(context, 64) else _LONG_DECODE_SAMPLES
    for part in range(count):
        yield (2 * part + 1) * steps // (2 * count), steps / count


class _Lowering:
    """What the segments of one trace share."""

    def __init__(self, trace: Trace, target: Target) -> None:
        self.trace, self.target = trace, target
        self.passes = pass_order(target.runtime.passes)
        self.memo: dict[str, object] = {}
        lengths = trace.options.lengths
        self.unpadded = Fraction(1)  # the share of the padded tokens that are run
        if target.runtime.server and len(set(lengths)) > 1:
            self.unpadded = Fraction(sum(lengths), max(lengths) * len(lengths))
        self.facts_of = cache(self._facts_of)

    def _facts_of(self, call: Call) -> Facts:
        return facts_of(call if self.unpadded == 1 else scale_call(call, Fraction(1), self.unpadded), self.target)

    def graphs(self, segment: Segment, step: int, generated: int, generated_at_end: int) -> list[Graph]:
        """One for each kind of pipeline stage."""
        context = Context(self.trace, self.target, generated, generated_at_end, self.memo)
        if self.trace.options.mode == "train" and self.target.layout.devices > 1:
            whole = self._shared_whole(segment, step, context)
        else:
            whole = self._whole(segment, step, context)
        graphs = split_layers(whole, context)
        for run in self.passes.each_stage:
            for graph in graphs:
                run(graph, context)
        return graphs

    def _shared_whole(self, segment: Segment, step: int, context: Context) -> Graph:
        layout = self.target.layout
        early = tuple(value for name, value in vars(layout).items() if name not in LATE)
        key = (segment, early, replace(self.target, layout=Layout()))
        with _WHOLE_GRAPHS_LOCK:
            whole = _WHOLE_GRAPHS.get(key)
            if whole is None:
                whole = _WHOLE_GRAPHS[key] = self._whole(segment, step, context)
        return whole.copy() if layout.pp == 1 else whole  # a pipeline's stages are copies

    def _whole(self, segment: Segment, step: int, context: Context) -> Graph:
        @cache
        def facts(first: Call | None, last: Call) -> Facts:
            return self.facts_of(call_at(first, last, step, segment.steps) if first else last)

        graph = graph_of(segment, facts)
        if self.unpadded != 1:
            for buffer in graph.buffers:
                buffer.size_bytes *= float(self.unpadded) ** buffer.token_power
        for run in self.passes.whole_model:
            run(graph, context)
        return graph

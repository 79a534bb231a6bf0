"""Lower a whole trace: every segment, through every pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from importlib import import_module
from pkgutil import iter_modules

from runcast.runtimes import parallel, passes
from runcast.runtimes.context import PASSES, Context, When
from runcast.runtimes.eager import Target
from runcast.runtimes.graph import Facts, Graph, facts_of, graph_of
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.layout import LATE, Layout
from runcast.runtimes.peak import Lifetimes, Memory, lifetimes_of, peak_of
from runcast.runtimes.schedule import KernelIndex, Schedule, schedules_of
from runcast.runtimes.setup import Setup
from runcast.trace.rescaling import scale_call
from runcast.trace.steps import call_at
from runcast.trace.trace import Call, Segment, Trace

_LONG_DECODE_SAMPLES = 4
# Training steps before they are divided into stages, most recent last. A search tries many layouts on each.
_WHOLE_GRAPHS: dict[object, Graph] = {}
_GRAPHS_KEPT = 16

for _package in (passes, parallel):
    for _file in iter_modules(_package.__path__):
        import_module(f"{_package.__name__}.{_file.name}")


@dataclass(frozen=True, eq=False)
class Lowered:
    """What one device launches and holds. It is the same for most GPUs, so lower once and price many times."""

    setup: Setup
    kernels: tuple[Kernel, ...]
    schedules: tuple[Schedule, ...]
    lifetimes: tuple[Lifetimes, ...]  # for each stage of the trace, and in a pipeline for each kind of rank
    notes: tuple[str, ...]

    @cached_property
    def memory(self) -> Memory:
        return peak_of(self.lifetimes)


def lower(trace: Trace, setup: Setup) -> Lowered:
    """Devices share one result, unless the job depends on what sets them apart."""
    lacks = setup.lacks if trace.options.quantize else frozenset()
    node_devices = setup.node_devices if setup.layout.ep > 1 else Setup.node_devices
    return _lower(trace, replace(setup, lacks=lacks, node_devices=node_devices))


@lru_cache(maxsize=8)
def _lower(trace: Trace, setup: Setup) -> Lowered:
    setup.check(trace.options)
    lowering, index = _Lowering(trace, setup), KernelIndex(trace.modules)
    mode, lengths = trace.options.mode, trace.options.lengths
    schedules, lifetimes, notes = [], [], []
    generated = 0
    for number, segment in enumerate(trace.segments):
        decodes = bool(segment.ops) and segment.ops[0].phase == "decode"
        phase = mode if mode != "generate" else "decode" if decodes else "prefill"
        at_end = generated + segment.steps * decodes
        for step, repeats in _samples(segment, max(lengths, default=0) + generated):
            graphs = lowering.graphs(segment, step, generated + step + 1 if decodes else 0, at_end)
            for graph in graphs:
                times = repeats * trace.share(segment)
                schedules += schedules_of(graph, index, phase, times, number, staged=setup.layout.pp > 1)
                notes += graph.notes
        generated = at_end
        context = max(lengths) + generated if lengths else 0
        lifetimes += [lifetimes_of(graph, context, decodes=decodes) for graph in graphs]
    return Lowered(setup, tuple(index.kernels), tuple(schedules), tuple(lifetimes), tuple(dict.fromkeys(notes)))


def last_step(trace: Trace, setup: Setup) -> list[Graph]:
    """Of a generation."""
    generated = sum(segment.steps for segment in trace.segments[1:])
    return _Lowering(trace, setup).graphs(trace.segments[-1], trace.segments[-1].steps - 1, generated, generated)


def _samples(segment: Segment, context: int) -> Iterator[tuple[int, float]]:
    """(step, how many steps it stands for). Time is close to linear in the context, so midpoints give the sum."""
    count = 1 if segment.steps <= max(context, 64) else _LONG_DECODE_SAMPLES
    for part in range(count):
        yield (2 * part + 1) * segment.steps // (2 * count), segment.steps / count


class _Lowering:
    """What the segments of one trace share."""

    def __init__(self, trace: Trace, setup: Setup) -> None:
        self.trace, self.setup = trace, setup
        tf32 = trace.options.compute_dtype == "tf32"
        self.target = Target(setup.cpu, tf32, setup.engine != "eager", setup.threads, setup.avx512)
        self.framework = setup.recipe.settled(setup.layout.shard)
        self.memo: dict[str, object] = {}
        lengths = trace.options.lengths
        ragged = setup.engine == "serving" and len(set(lengths)) > 1
        self.unpadded = Fraction(sum(lengths), max(lengths) * len(lengths)) if ragged else Fraction(1)
        self.facts_of = cache(self._facts_of)

    def _facts_of(self, call: Call) -> Facts:
        return facts_of(call if self.unpadded == 1 else scale_call(call, Fraction(1), self.unpadded), self.target)

    def graphs(self, segment: Segment, step: int, generated: int, generated_at_end: int) -> list[Graph]:
        setup = self.setup
        context = Context(self.trace, setup, self.target, self.framework, generated, generated_at_end, self.memo)
        if self.trace.options.mode != "train" or setup.layout.devices == 1:
            graph = self._whole(segment, step, context)
        else:
            early = tuple(value for name, value in vars(setup.layout).items() if name not in LATE)
            key = (segment, early, replace(setup, layout=Layout()), self.framework)
            kept = _WHOLE_GRAPHS.pop(key, None)
            graph = _WHOLE_GRAPHS[key] = kept or self._whole(segment, step, context)
            if len(_WHOLE_GRAPHS) > _GRAPHS_KEPT:
                _WHOLE_GRAPHS.pop(next(iter(_WHOLE_GRAPHS)), None)
            graph = graph.copy() if setup.layout.pp == 1 else graph  # a pipeline's stages are copies
        graphs = [graph]
        for run in (run for when, run in PASSES if when >= When.STAGES):
            graphs = [each for graph in graphs for each in run(graph, context) or (graph,)]
        return graphs

    def _whole(self, segment: Segment, step: int, context: Context) -> Graph:
        @cache
        def facts(first: Call | None, last: Call) -> Facts:
            return self.facts_of(call_at(first, last, step, segment.steps) if first else last)

        graph = graph_of(segment, facts)
        if self.unpadded != 1:
            for buffer in graph.buffers:
                buffer.size_bytes *= float(self.unpadded) ** buffer.token_power
        for run in (run for when, run in PASSES if when < When.STAGES):
            run(graph, context)
        return graph

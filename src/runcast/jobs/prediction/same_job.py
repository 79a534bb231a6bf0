"""Whether a profiler's trace is of the job that was predicted. It is if both multiply the same matrices."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.units import format_count, format_seconds
from runcast.runtimes.kernels import Attention, Convolution, Kernel, Matmul, MemoryBoundKernel
from runcast.sources.profiler.priced.carrying import Carrier
from runcast.sources.profiler.priced.exchanges import trains
from runcast.sources.profiler.priced.stand_ins import ARITHMETIC_FAMILIES
from runcast.step.job import Terms
from runcast.step.pricing import price
from runcast.step.step import Step

_SAME_SHARE = 0.97  # of the multiply-adds, on both sides
_SAME_SHARE_REPEATED = 0.995  # a deeper model also has a multiple of most products
_MOST_SHAPELESS_SHARE = 0.5  # of the time in products
_MOST_APART = 4  # a factor between measured and predicted kernel times
_COMPILED_SHARE = 0.05  # of the kernel time, in Inductor's kernels
_WIDTHS = {"tf32": "fp32", "fp16": "16 bits", "bf16": "16 bits"}


class _Shape(NamedTuple):
    """The same for a product and for those of its gradients, and for attention whether it is fused or not."""

    kind: str
    sizes: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.kind} of {' x '.join(map(str, self.sizes))}"


def steps_in_traced_step(step: Step, carrier: Carrier) -> int:
    """How many of the job's steps one of the trace's holds. That is several where the trace marks no steps.

    Raises RuncastError if the trace is of another job. One without its products' shapes is taken at the user's word.
    """
    _check_compiled_alike(step, carrier)
    if not has_product_shapes(carrier):
        _check_without_shapes(step, carrier)
        return 1
    steps, line = len(carrier.trace.steps), step.timeline
    runs = [(kernel, len(each.runs) / steps) for each in carrier.operators for kernel in each.kernels]
    launches = [(line.kernels[number], count) for number, count in zip(line.kernel, step.launch_counts(), strict=True)]
    # A trace does not record the lengths of packed sequences, and a generation is lowered at a few of its lengths.
    has_unseen_attention = any("attention" in each.family and not each.kernels for each in carrier.operators)
    with_attention = step.trace.options.mode != "generate" and not has_unseen_attention
    measured, predicted = _work(runs, with_attention), _work(launches, with_attention)
    if not measured and not predicted:
        measured, predicted = _elements(runs), _elements(launches)
    if _shared(measured, predicted) >= _SAME_SHARE:
        return 1
    repeats = round(measured.total() / predicted.total()) if predicted else 0
    if repeats > 1 and _shared(measured, _times(predicted, repeats)) >= _SAME_SHARE_REPEATED:
        return repeats
    raise _other_job(carrier, _difference(measured, predicted))


def _other_job(carrier: Carrier, reason: str) -> RuncastError:
    return RuncastError(f"{carrier.trace.path} is a trace of another job, so it cannot correct this one: {reason}.")


def has_product_shapes(carrier: Carrier) -> bool:
    products = [each for each in carrier.operators if each.family in ARITHMETIC_FAMILIES]
    products = [each for each in products if "attention" not in each.family]
    shapeless = sum(each.seconds for each in products if not each.kernels)
    return carrier.trace.has_shapes and shapeless <= _MOST_SHAPELESS_SHARE * sum(each.seconds for each in products)


def _check_without_shapes(step: Step, carrier: Carrier) -> None:
    """What can still be told: whether it trains, and whether its kernels take anything like the predicted time."""
    trace = carrier.trace
    if not trace.steps_found_by:
        raise RuncastError(
            f"{trace.path} has neither the shapes of its products nor marks of its steps, so runcast cannot tell how "
            "many steps it holds. Record it with record_shapes=True, or give the time of a step as DEVICE=TIME."
        )
    has_operators = all(kernel.operator and not kernel.from_graph for kernel in trace.step_kernels())
    if has_operators and trains(trace) != (step.trace.options.mode == "train"):
        raise _other_job(carrier, f"only {'the trace' if trains(trace) else 'the job'} has a backward pass")
    if carrier.device:
        there = price(replace(step.job, device=carrier.device, terms=Terms(), measured_trace=None))
        predicted = float(there.launch_seconds().sum())
        if not 1 / _MOST_APART < trace.kernel_seconds / predicted < _MOST_APART:
            times = f"{format_seconds(trace.kernel_seconds)}, and the job's {format_seconds(predicted)}"
            raise _other_job(carrier, f"on {carrier.device.name} its kernels take {times}")


def _check_compiled_alike(step: Step, carrier: Carrier) -> None:
    if carrier.trace.platform == "cpu":
        return
    generated = sum(each.seconds for each in carrier.operators if each.runs[0][0].name.startswith("triton_"))
    compiles = step.job.runtime.compiled or any(op.compiled for each in step.trace.segments for op in each.ops)
    if not compiles and generated > _COMPILED_SHARE * sum(each.seconds for each in carrier.operators):
        raise _other_job(carrier, "it ran under torch.compile, and the job is eager")
    if compiles and not generated:
        raise _other_job(carrier, "it has no kernel of torch.compile's, and the job is compiled")


def _work(launches: Iterable[tuple[Kernel, float]], with_attention: bool) -> Counter[_Shape]:
    """Multiply-adds in a step."""
    work: Counter[_Shape] = Counter()
    for kernel, count in launches:
        is_attention = isinstance(kernel, Attention) or (isinstance(kernel, Matmul) and kernel.batch > 1)
        if with_attention or not is_attention:
            for shape, macs in _products(kernel):
                work[shape] += round(count * macs)
    return +work


def _products(kernel: Kernel) -> Iterator[tuple[_Shape, int]]:
    if isinstance(kernel, Matmul):
        yield _product(kernel.batch, (kernel.m, kernel.n, kernel.k), kernel.dtype), kernel.macs
    elif isinstance(kernel, Attention):
        for count, queries, keys in kernel.requests:
            batch, sizes = count * kernel.heads, (queries, keys, kernel.head_dim)
            yield _product(batch, sizes, kernel.dtype), (4 if kernel.backward else 2) * batch * prod(sizes)
    elif isinstance(kernel, Convolution):
        extent = (kernel.batch, kernel.in_channels, kernel.out_channels, *kernel.out_size)
        macs = prod(extent) * prod(kernel.window) // kernel.groups
        yield _Shape("convolution", extent, _WIDTHS.get(kernel.dtype, kernel.dtype)), macs


def _product(batch: int, sizes: tuple[int, int, int], dtype: str) -> _Shape:
    return _Shape("product", (*([batch] if batch > 1 else []), *sorted(sizes)), _WIDTHS.get(dtype, dtype))


def _elements(launches: Iterable[tuple[Kernel, float]]) -> Counter[_Shape]:
    """For a job without any product."""
    work: Counter[_Shape] = Counter()
    for kernel, count in launches:
        if isinstance(kernel, MemoryBoundKernel):
            work[_Shape("tensor", (kernel.elements,), "")] += round(count * kernel.elements)
    return +work


def _times(work: Counter[_Shape], repeats: int) -> Counter[_Shape]:
    return Counter({shape: repeats * macs for shape, macs in work.items()})


def _shared(one: Counter[_Shape], other: Counter[_Shape]) -> float:
    return (one & other).total() / max(one.total(), other.total(), 1)


def _in_any_type(work: Counter[_Shape]) -> Counter[_Shape]:
    merged: Counter[_Shape] = Counter()
    for shape, macs in work.items():
        merged[shape._replace(dtype="")] += macs
    return merged


def _difference(measured: Counter[_Shape], predicted: Counter[_Shape]) -> str:
    if not measured or not predicted:
        return f"only {'the trace' if measured else 'the job'} has products or convolutions"
    traced, own = _in_any_type(measured), _in_any_type(predicted)
    if _shared(traced, own) >= _SAME_SHARE and measured - predicted and predicted - measured:
        ((theirs, _),), ((ours, _),) = (measured - predicted).most_common(1), (predicted - measured).most_common(1)
        return f"it multiplies in {theirs.dtype}, and the job in {ours.dtype}"
    totals = f"its step has {format_count(traced.total())} MACs, and the job's {format_count(own.total())}"
    for work, other, who, lacker in ((traced, own, "it", "the job"), (own, traced, "the job", "it")):
        largest = max(work, key=lambda shape: work[shape] - other[shape])
        if largest not in other:
            return f"{totals}; {who} has a {largest}, which {lacker} lacks. Check the model, the batch and the length"
    return f"{totals}, in the same shapes. Check the mode, the layers, accumulation and checkpointing"

"""Findings about matrix products and convolutions that miss the GPU's matrix cores, or their fast kernels."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from runcast.jobs.explaining.finding import Finding, costliest, place_of
from runcast.jobs.explaining.savings import NewSeconds, kernel_finding
from runcast.runtimes.kernels import DTYPE_BYTES, Convolution, Kernel, Matmul
from runcast.sources.profiler.priced.expected import seconds_of
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, ProfilerTrace
from runcast.step.costs.cost_model import CostModel

_PLAIN_FP32 = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32|^Cijk_\w{4}_\w{4}_S_?B_")
_ON_MATRIX_CORES = re.compile(r"tf32|xf32|tensorop|nvjet|wmma|bf16x\d|_S_MX")
# For a product whose shape is not recorded: a middling one, and the least time that one takes.
_STAND_IN = Matmul(1, 1024, 1024, 1024, "fp32")
_LEAST_SECONDS = 10e-6
_VECTOR_BYTES = 16
_LEAST_GAIN = 1.15  # two runs of one product differ by half as much


def fp32_products(trace: ProfilerTrace, operators: Sequence[MeasuredOperator], model: CostModel) -> Iterator[Finding]:
    device = model.device
    peaks = device.flops_per_second
    has_tf32 = device.vendor == "nvidia" and "tf32" in peaks
    dtype = "tf32" if has_tf32 else "bf16" if "bf16" in peaks else "fp16"
    fp32_peak = max(peaks.get("fp32", 0), peaks.get("fp32_matrix", 0))
    if not fp32_peak or peaks.get(dtype, 0) < fp32_peak:
        return
    # cuDNN may use TF32 already, and where it does not, it has found nothing faster.
    families = ("matmul",) if has_tf32 else ("matmul", "convolution")
    products = [each for each in operators if each.family in families and _runs_in_fp32(each, fp32_peak)]
    before = [_in_dtype(each.kernels or (_STAND_IN,), "fp32") for each in products]
    changed = _faster(products, before, [_in_dtype(kernels, dtype) for kernels in before], model)
    if not changed:
        return
    advice = {
        "tf32": 'Allow TF32 with torch.set_float32_matmul_precision("high")',
        "bf16": "Run them under torch.autocast with bfloat16",
        "fp16": "Run them under torch.autocast with float16, and with a GradScaler if it trains",
    }
    share = sum(each.seconds for each in products) / len(trace.steps) / trace.kernel_seconds
    yield kernel_finding(
        trace,
        changed,
        kind="fp32_products",
        title=f"Products in fp32 take {share:.0%} of the kernels' time, and this GPU is faster in {dtype}.",
        advice=f"{advice[dtype]}. That keeps fewer digits, so check the results.",
        places=_places(changed),
    )


def _runs_in_fp32(operator: MeasuredOperator, fp32_peak: float) -> bool:
    names = [kernel.name for kernel in operator.runs[0]]
    if operator.dtype not in ("fp32", "") or any(_ON_MATRIX_CORES.search(name) for name in names):
        return False
    if operator.flops is None:
        return _takes_fp32(operator.operator) or any(_PLAIN_FP32.search(name) for name in names)
    # A convolution can pass the peak, by Winograd's method. A matrix product that does is not in fp32.
    return operator.family != "matmul" or operator.flops * len(operator.runs) <= fp32_peak * operator.seconds


def _takes_fp32(operator: ProfiledOperator | None) -> bool:
    if operator is None or not operator.name.startswith("aten::"):
        return False
    return {each.dtype for each in operator.inputs or () if len(each.shape) > 1} == {"fp32"}


def _in_dtype(kernels: Sequence[Kernel], dtype: str) -> list[Kernel]:
    return [replace(each, dtype=dtype) if isinstance(each, Matmul | Convolution) else each for each in kernels]


def unaligned_shapes(
    trace: ProfilerTrace, operators: Sequence[MeasuredOperator], model: CostModel, taken: Container[ProfiledKernel]
) -> Iterator[Finding]:
    """`taken` are the kernels of attention, which is better fused than padded."""
    products = [each for each in operators if _unaligned_sizes(each) and each.runs[0][0] not in taken]
    padded = [[_padded(kernel) for kernel in each.kernels] for each in products]
    changed = _faster(products, [each.kernels for each in products], padded, model)
    if not changed:
        return
    worst = max(products, key=lambda each: sum(k.seconds - changed.get(k, k.seconds) for run in each.runs for k in run))
    sizes = _unaligned_sizes(worst)
    multiple = _multiple(worst.dtype)
    listed = " and ".join(f"{size:,}" for size in sizes)
    rounded = " and ".join(f"{_rounded_up(size, multiple):,}" for size in sizes)
    yield kernel_finding(
        trace,
        changed,
        kind="unaligned_shapes",
        title=f"Products whose rows are no multiple of {multiple} long, such as {listed}, get slow kernels.",
        advice=f"Pad {listed} to {rounded} with zeros, and slice the padding off the result.",
        places=_places(changed),
    )


def _multiple(dtype: str) -> int:
    return int(_VECTOR_BYTES / DTYPE_BYTES[dtype])


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _unaligned_sizes(operator: MeasuredOperator) -> list[int]:
    """The lengths of rows in memory that matrix cores cannot load in whole vectors."""
    if operator.dtype not in ("fp16", "bf16", "tf32"):
        return []
    sizes: set[int] = set()
    for kernel in operator.kernels:
        if isinstance(kernel, Matmul) and min(kernel.m, kernel.n, kernel.k) > 1:
            left, right = kernel.layout[0], kernel.layout[1]
            sizes |= {kernel.n, kernel.k if left == "n" else kernel.m, kernel.n if right == "n" else kernel.k}
    return sorted(size for size in sizes if size % _multiple(operator.dtype))


def _padded(kernel: Kernel) -> Kernel:
    if not isinstance(kernel, Matmul):
        return kernel
    m, n, k = (_rounded_up(size, _multiple(kernel.dtype)) for size in (kernel.m, kernel.n, kernel.k))
    return replace(kernel, m=m, n=n, k=k)


def _faster(
    operators: Sequence[MeasuredOperator],
    before: Sequence[Sequence[Kernel]],
    after: Sequence[Sequence[Kernel]],
    model: CostModel,
) -> NewSeconds:
    """A run gains no more than the model says that the change gains, and never beats what it expects afterwards."""
    changed: NewSeconds = {}
    prices = zip(operators, seconds_of(before, model).tolist(), seconds_of(after, model).tolist(), strict=True)
    for operator, old, new in prices:
        for run in operator.runs:
            measured = sum(kernel.seconds for kernel in run)
            seconds = max(measured * new / old, new if operator.kernels else _LEAST_SECONDS)
            if measured > _LEAST_GAIN * seconds:
                changed |= {kernel: kernel.seconds * seconds / measured for kernel in run}
    return changed


def _places(changed: NewSeconds) -> tuple[str, ...]:
    gains: dict[object, tuple[ProfiledKernel, float]] = {}
    for kernel, seconds in changed.items():
        key = (kernel.operator.name, kernel.operator.source) if kernel.operator else None
        gains[key] = (kernel, gains.get(key, (kernel, 0.0))[1] + kernel.seconds - seconds)
    return costliest((place_of(kernel.operator), gain) for kernel, gain in gains.values() if kernel.operator)

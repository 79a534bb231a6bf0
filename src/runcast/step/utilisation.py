"""MFU: the model's own FLOPs against the devices' peak."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from runcast.hardware.device import Device
from runcast.runtimes.eager import eager_kernels
from runcast.runtimes.kernels import Attention, Convolution, Matmul, Recurrent, Scan
from runcast.step.step import Step
from runcast.trace.counting import work_of
from runcast.trace.trace import Call, Trace

_MULTIPLYING = (Matmul, Convolution, Attention, Recurrent, Scan)


def mfu_of(step: Step) -> float | None:
    """The half of causal attention that is never computed is left out where it would take the MFU past 100%."""
    trace, device, layout = step.trace, step.job.device, step.job.layout
    dtype = trace.options.compute_dtype
    ideal = seconds_at_peak(flops_by_dtype(trace), dtype, device)
    if ideal is None or not step.seconds():
        return None
    available = step.seconds() * layout.devices / (layout.accumulate * layout.dp)
    if ideal > available:
        ideal = seconds_at_peak(flops_by_dtype(trace, halve_causal=True), dtype, device) or ideal
    return ideal / available


@lru_cache(maxsize=8)
def flops_by_dtype(trace: Trace, *, halve_causal: bool = False) -> dict[str, float]:
    """Of the products, convolutions and attention in one pass, by the type that their kernels compute in."""
    totals: dict[str, float] = {}
    for segment in trace.segments:
        for call, count in Counter(op.call for op in segment.ops if not op.recomputed).items():
            if macs := work_of(call).macs * _share_attended(call, halve_causal):
                kernels = eager_kernels(call, tf32=trace.options.compute_dtype == "tf32")
                dtypes = (each.dtype for each in kernels if isinstance(each, _MULTIPLYING))
                dtype = next(dtypes, trace.options.compute_dtype)
                totals[dtype] = totals.get(dtype, 0.0) + 2 * macs * count * segment.steps * trace.share(segment)
    return totals


def _share_attended(call: Call, halve_causal: bool) -> float:
    """Profiles count attention as dense. Published MFUs count a sliding window's keys only, but all of causal ones."""
    if call.name not in ("attention", "attention_backward"):
        return 1.0
    keys = call.args["key"].shape[-2]
    share = min(1.0, call.args["window"] / keys) if call.args.get("window") else 1.0
    return share - share**2 / 2 if halve_causal and call.args.get("causal") else share


def seconds_at_peak(flops: Mapping[str, float], job_dtype: str, device: Device) -> float | None:
    """At the peak of the job's type, or at a kernel's own where that is higher: cuDNN runs fp32 in TF32."""
    peaks = device.flops_per_second
    if not (least := max(peaks.get(job_dtype, 0), peaks.get("fp32_matrix", 0), peaks.get("fp32", 0))):
        return None
    return sum(amount / max(least, peaks.get(dtype, 0)) for dtype, amount in flops.items())

"""A measured step as a `Trace`, whose work can be counted and priced like any other's."""

from collections.abc import Sequence
from pathlib import Path

from runcast.sources.profiler.priced.exchanges import traced_ranks
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.sources.profiler.recorded import ProfiledKernel, ProfilerTrace
from runcast.trace.trace import Call, Op, Segment, Storage, Trace
from runcast.trace.workload_options import PRECISIONS, Options

_NOT_RECORDED = "A profiler's trace has no parameters and no tensors' lifetimes, so those are not counted."


def trace_of_steps(profiled: ProfilerTrace, operators: Sequence[MeasuredOperator]) -> Trace:
    """Its last step. A kernel without shapes is an operator without a formula."""
    last = set(profiled.steps[-1].kernels)
    timed: list[tuple[float, Op]] = []
    for operator in operators:
        calls = operator.calls or (Call(f"kernel::{operator.name}", {}, ()),)
        timed += [(run[0].start, _op(call, run)) for run in operator.runs if run[0] in last for call in calls]
    ops = tuple(op for _, op in sorted(timed, key=lambda each: each[0]))
    # One block stands for all the memory, as the trace has only the allocator's peak.
    memory = Storage(profiled.memory.allocated_bytes if profiled.memory else 0, "uint8", "activation", -1, len(ops))
    products = [each for each in operators if each.dtype in PRECISIONS and each.family in ("matmul", "convolution")]
    options = Options(
        mode="train" if any(op.phase == "backward" for op in ops) else "forward",
        dtype=max(products, key=lambda each: each.seconds).dtype if products else "fp32",
    )
    modules = {"": "Step"} | {op.module: op.module.rpartition("_")[0] for op in ops if op.module}
    return Trace(
        name=Path(profiled.path).name,
        options=options,
        segments=(Segment(ops, (memory,)),),
        modules=modules,
        parameters=(),
        notes=(_NOT_RECORDED, *profiled.notes),
        job_options={"dp": ranks} if (ranks := traced_ranks(profiled)) > 1 else {},
    )


def _op(call: Call, run: Sequence[ProfiledKernel]) -> Op:
    operator = run[0].operator
    return Op(
        call,
        module=operator.module.replace(".", "_") if operator else "",
        phase="backward" if operator and operator.is_backward else "forward",
        reads=(0,) * len(call.inputs),
        writes=(0,) * len(call.outputs),
        line=operator.source if operator else "",
    )

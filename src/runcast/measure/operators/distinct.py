"""The distinct operators of a trace, as campaign tasks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from runcast.runtimes.eager import eager_kernels
from runcast.runtimes.kernels import Kernel
from runcast.step.costs.calibrated.features import features_of
from runcast.trace.counting import work_of
from runcast.trace.steps import call_at
from runcast.trace.trace import Call, Op, Segment, Trace
from runcast.trace.trace_file import call_from
from runcast.trace.trace_writing import call_document

# On a CPU an optimizer loops over its parameters. Small ones are timed in a group, so that they share the cost of
# entering `step()` as they do in a model.
_GROUP_BYTES, _MOST_IN_GROUP = 2**20, 16
_VISITS, _HEAVY_SHARE = 3, 0.03
_FLOPS_PER_BYTE = 5  # a rough rate of exchange, only to rank operators


class Distinct:
    """Remembers the kernels that it has made tasks for."""

    def __init__(self, *, cpu: bool, tf32: bool = False) -> None:
        self._cpu, self._tf32 = cpu, tf32
        self._seen: set[tuple[Kernel, ...]] = set()

    def calls(self, segment: Segment, wanted: Callable[[Op], bool] = lambda op: True) -> Iterator[dict[str, Any]]:
        visited = set()
        for op in filter(wanted, segment.ops):
            # A scan is no operator of torch's, and its kernels may not be installed.
            if (op.first_call, op.call) not in visited and work_of(op.call).family != "scan":
                visited.add((op.first_call, op.call))
                for call in self._parts(op, segment):
                    kernels = eager_kernels(call, cpu=self._cpu, tf32=self._tf32)
                    if kernels and kernels not in self._seen:
                        self._seen.add(kernels)
                        yield {
                            "call": call_document(call),
                            "cold": _cold(op, segment),
                            "phase": op.phase,
                            "tf32": self._tf32,
                        }

    def _parts(self, op: Op, segment: Segment) -> Iterator[Call]:
        if op.call.name == "optimizer_step" and self._cpu:
            for tensor in dict.fromkeys(op.call.args["params"]):
                copies = min(_MOST_IN_GROUP, max(1, _GROUP_BYTES // max(1, tensor.stored_bytes)))
                yield replace(op.call, args={**op.call.args, "params": (tensor,) * copies}, outputs=())
        elif op.first_call is not None:  # decode steps between these are interpolated
            for step in dict.fromkeys((0, segment.steps // 2, segment.steps - 1)):
                yield call_at(op.first_call, op.call, step, segment.steps)
        else:
            yield op.call


def describe_call(call: Call, phase: str, **parameters: object) -> dict[str, Any]:
    """The leading columns of its row in a recording."""
    operands = call.inputs or call.outputs
    dtype = max(operands, key=lambda tensor: tensor.elements).dtype if operands else ""
    inputs = " ".join(f"{tensor.dtype}[{'x'.join(map(str, tensor.shape))}]" for tensor in call.inputs[:8])
    if len(call.inputs) > 8:
        inputs += " ..."
    parameters = {"inputs": inputs, **parameters}
    return {"operator": call.name, "pass": phase, "dtype": dtype, "parameters": parameters}


def model_tasks(traces: Iterable[Trace], *, cpu: bool) -> list[dict[str, Any]]:
    """Makes tasks of the traces' distinct operators.

    Those that matter most come round again, since a single timing is at the mercy of its moment.
    """
    distinct = {tf32: Distinct(cpu=cpu, tf32=tf32) for tf32 in (False, True)}
    tasks, heavy = [], []
    for trace in traces:
        tf32 = trace.options.dtype == "tf32" and not cpu
        counts: Counter[Kernel] = Counter()
        for segment in trace.segments:
            for call, count in Counter(op.call for op in segment.ops).items():
                for kernel in eager_kernels(call, cpu=cpu, tf32=tf32):
                    counts[kernel] += count * segment.steps
        least = _HEAVY_SHARE * sum(count * _effort(kernel) for kernel, count in counts.items())
        for task in (task for segment in trace.segments for task in distinct[tf32].calls(segment)):
            tasks.append(task)
            kernels = set(eager_kernels(call_from(task["call"]), cpu=cpu, tf32=tf32))
            if sum(counts[kernel] * _effort(kernel) for kernel in kernels) >= least:
                heavy.append(task)
    return tasks + [{**task, "visit": visit} for visit in range(2, _VISITS + 1) for task in heavy]


def _effort(kernel: Kernel) -> float:
    features = features_of(kernel)
    return features.flops + _FLOPS_PER_BYTE * features.moved_bytes


def _cold(op: Op, segment: Segment) -> list[int]:
    """Weights, earlier steps' caches and what the forward pass saved were last touched long ago."""
    return [
        position
        for position, storage in enumerate(segment.storages[index] for index in op.reads)
        if (
            storage.role != "input"
            if storage.born < 0
            else op.phase == "backward" and segment.ops[storage.born].phase == "forward"
        )
    ]

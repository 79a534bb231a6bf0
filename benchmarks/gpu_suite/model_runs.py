"""Time whole models with their peak memory and, if asked, the kernels of each operator.

Each line of the first file names a workload: `model`, `options`, and whether to let cuDNN `autotune`. The output has
the same lines with their measurements.
"""

import argparse
import gc
import json
import multiprocessing
import re
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from runcast.base.errors import describe
from runcast.base.files.documents import read_text
from runcast.base.timing.sampling import Budget, time_call
from runcast.measure.device_clocks import wall_clock_for
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.stepping import running
from runcast.sources.workloads.workload import Workload
from runcast.trace.trace_writing import call_document
from runcast.trace.workload_options import Options

_BUDGET = Budget(seconds=0.4, min_samples=3, warmup_calls=2, warmup_seconds=0.1)
_MARK = "spin_kernel"


class KernelClock:
    """The GPU's own time between two marks, without the host's. A mark is an empty kernel in the profiler's list."""

    def __init__(self) -> None:
        self._profiler = profile(activities=[ProfilerActivity.CUDA])
        self._marks = 0
        self._between: list[list[Any]] = []
        self.names: list[list[str]] = []

    def __enter__(self) -> "KernelClock":
        self._profiler.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._between:
            self._profiler.stop()

    def mark(self) -> int:
        torch.cuda._sleep(1)
        self._marks += 1
        return self._marks

    def seconds(self, start: int, end: int) -> float:
        kernels = [kernel for gap in self._read()[start:end] for kernel in gap]
        self.names.append(list(dict.fromkeys(_short(kernel.name()) for kernel in kernels)))
        busy = reached = 0
        for kernel in kernels:  # cuDNN may run several at once
            busy += max(0, kernel.end_ns() - max(reached, kernel.start_ns()))
            reached = max(reached, kernel.end_ns())
        return busy / 1e9

    def _read(self) -> list[list[Any]]:
        if not self._between:
            torch.cuda.synchronize()
            self._profiler.stop()
            self._between.append([])
            events = self._profiler.profiler.kineto_results.events()
            on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
            for event in sorted(on_gpu, key=lambda event: event.start_ns()):
                if _MARK in event.name():
                    self._between.append([])
                else:
                    self._between[-1].append(event)
            if len(self._between) != self._marks + 1:
                raise RuntimeError(f"the profiler saw {len(self._between) - 1} of {self._marks} marks")
        return self._between


def _short(name: str) -> str:
    return re.sub(r"^void |\(anonymous namespace\)::|at::native::|cudnn::", "", name)[:70]


def time_operators(workload: Workload) -> list[dict[str, Any]]:
    with KernelClock() as clock:
        (segment,) = trace_workload(workload, clock=clock).segments
    timed: dict[Any, tuple[list[float], list[str]]] = {}
    for op, names in zip((op for op in segment.ops if op.seconds is not None), clock.names, strict=True):
        timed.setdefault(op.call, ([], names))[0].append(op.seconds)
    return [
        {"call": call_document(call), "count": len(times), "seconds": statistics.median(times), "kernels": names}
        for call, (times, names) in timed.items()
        if names
    ]


def measure(asked: dict[str, Any]) -> dict[str, Any]:
    """Models are built side by side, and take turns on the GPU."""
    result: dict[str, Any] = {}
    try:
        options = Options.from_dict(asked["options"])
        # Billions of random weights take minutes on a CPU.
        large = not asked["model"].startswith("timm:")
        workload = load_workload(asked["model"], options=options, weights=not large)
        with _turn:
            start = time.monotonic()
            try:
                with torch.device(asked["on"]) if large else nullcontext():
                    workload = load_workload(asked["model"], options=options, weights=True) if large else workload
                _run(workload, asked, result)
            finally:
                del workload
                gc.collect()
                torch.cuda.empty_cache()
                result["spent_seconds"] = round(time.monotonic() - start, 1)
    except Exception as error:  # one model's failure should not cost the others' turns
        result["error"] = describe(error)
    return {
        **asked,
        "device": torch.cuda.get_device_name() if asked["on"] == "cuda" else "cpu",
        "torch": torch.__version__,
        **result,
    }


def _run(workload: Workload, asked: dict[str, Any], result: dict[str, Any]) -> None:
    torch.backends.cudnn.benchmark = asked["autotune"]
    with running(workload, asked["on"]) as step:
        step()
        if on_gpu := asked["on"] == "cuda":
            torch.cuda.reset_peak_memory_stats()
        result["samples_seconds"] = time_call(step, budget=_BUDGET, clock=wall_clock_for(asked["on"])).seconds[:20]
        if on_gpu:
            result["peak_bytes"] = torch.cuda.max_memory_allocated()
            result["reserved_bytes"] = torch.cuda.max_memory_reserved()
        if asked["operators"]:
            result["timed"] = time_operators(step.workload)


def _share(turn: Any) -> None:
    global _turn
    _turn = turn
    torch.set_num_threads(2)
    gc.freeze()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--operators", action="store_true", help="the profiler then slows later launches")
    arguments = parser.parse_args()
    rows = map(json.loads, read_text(arguments.workloads).splitlines())
    asked = [row | {"on": arguments.device, "operators": arguments.operators} for row in rows]
    context = multiprocessing.get_context("spawn")
    with (
        context.Pool(min(arguments.workers, len(asked)), _share, (context.Lock(),)) as pool,
        arguments.output.open("x") as output,
    ):
        for row in pool.imap_unordered(measure, asked):
            print(json.dumps(row), file=output, flush=True)
            outcome = row.get("error") or f"{statistics.median(row['samples_seconds']) * 1e3:.1f} ms"
            print(row["model"], *row["options"].values(), outcome, f"({row.get('spent_seconds')} s)", flush=True)


if __name__ == "__main__":
    main()

"""Changes to a script that may make it fit or make it faster. Each is priced on the trace that was recorded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.planning.advice_search import AdviceSearch, ChangedOptions, Tried, change_of
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.runtimes.passes.what_if.attention_fusing import lines_of_unfused_attention, with_fused_attention
from runcast.runtimes.passes.what_if.autocasting import with_autocast
from runcast.runtimes.passes.what_if.dividing import as_one_replica, with_more_micro_batches, with_more_shards
from runcast.runtimes.passes.what_if.editing import without_growth, without_ops
from runcast.runtimes.peak import peak_of
from runcast.step.job import Job
from runcast.step.step import Step
from runcast.step.timeline import critical_path
from runcast.trace.blocks import block_of
from runcast.trace.counting import work_of
from runcast.trace.rescaling import at_batch
from runcast.trace.source import OneTrace
from runcast.trace.trace import Op, Trace

# By the title of the change that removes them, the operators at which the host waits.
WAITS = {
    "no syncs": ("_local_scalar_dense", "read_on_host", "is_nonzero", "equal", "allclose"),
    "no empty_cache()": ("empty_cache",),
    "copies that overlap": ("copy_from_host",),
}
_MANY_SYNCS = 8  # in a micro-batch
_NOTICEABLE_SHARE = 0.01
_MOSTLY_FP32 = 0.1  # of the MACs
_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_TRIES = 3
_HUGE_BATCH = 2**20  # memory is then no limit worth naming


class ScriptAdviceSearch(AdviceSearch):
    """Its changes have the keywords of `predict`, and `without`, which names waits or growth."""

    def __init__(self, step: Step, prediction: Prediction) -> None:
        super().__init__(step, prediction, may_trace=False)
        self.trace = step.trace
        self.timed = [each for each in self.trace.segments if not each.aside]
        self.replicas = prediction.dp
        self.growth_line = self.trace.loop.memory_outlook.growth_line if self.trace.loop else ""
        self._with_kernels = cache(self._rewritten)

    def count(self, is_wanted: Callable[[Op], object]) -> dict[str, float]:
        """By line, the commonest first, how many such ops one step runs."""
        counts: dict[str, float] = defaultdict(float)
        for segment in self.timed:
            for line, count in Counter(op.line for op in segment.ops if is_wanted(op)).items():
                counts[line] += count * segment.steps * self.trace.share(segment)
        return dict(sorted(counts.items(), key=lambda pair: -pair[1]))

    def waits(self, title: str) -> dict[str, float]:
        return self.count(lambda op: op.call.name in WAITS[title] and not op.compiled)

    @cached_property
    def _macs(self) -> Counter[tuple[bool, str]]:
        """By whether they are in fp32, and by line. The backward pass has no lines of its own."""
        work, macs = cache(work_of), Counter[tuple[bool, str]]()
        for segment in self.timed:
            for (call, line), count in Counter(
                (op.call, op.line) for op in segment.ops if op.phase == "forward"
            ).items():
                if own := work(call).macs:
                    macs[call.inputs[0].dtype == "fp32", line] += own * count * segment.steps
        return macs

    @property
    def costliest_lines(self) -> list[str]:
        return [line for (_, line), _ in self._macs.most_common(1)]

    @cached_property
    def fp32_lines(self) -> list[str]:
        """Those with products in fp32, the costliest first, if they matter."""
        wide = Counter({line: macs for (is_wide, line), macs in self._macs.items() if is_wide})
        return [line for line, _ in wide.most_common()] if wide.total() >= _MOSTLY_FP32 * self._macs.total() else []

    @cached_property
    def attention_lines(self) -> list[str]:
        return lines_of_unfused_attention(self.trace)

    def speedups(self) -> list[Tried]:
        changes = list(self._leaner_kernels())
        if self.fp32_lines and self.options.dtype == "fp32" and "tf32" in self.device.flops_per_second:
            changes.append(change_of("TF32", dtype="tf32"))
        if not any(op.compiled for segment in self.timed for op in segment.ops):
            changes.append(change_of("compiling", engine="compiled"))
        found = [self._first_to_fit([change]) for change in changes]
        return [each for each in (*found, self._at_larger_batch()) if each]

    def without_waits(self) -> Iterator[tuple[Tried, bool]]:
        """Each comes with whether it deserves a word even if it gains little."""
        step, prediction = self.unchanged.step, self.unchanged.prediction
        may_gain = _most_lost_to_waits(step) > _NOTICEABLE_SHARE * (prediction.seconds or 0)
        for title in WAITS:
            count = sum(self.waits(title).values())
            is_notable = {"no syncs": count >= _MANY_SYNCS * prediction.accumulate, "no empty_cache()": count > 0}
            if count and (may_gain or is_notable.get(title)) and (tried := self._try(change_of(title, without=title))):
                gains = (tried.prediction.seconds or 0) < (prediction.seconds or 0) or title == "no empty_cache()"
                yield tried, gains and is_notable.get(title, False)

    def largest_batch(self) -> int | None:
        """That fits as the script is, if its trace tells."""
        if not self.varies_batch or not 0 < (largest := self._largest_batch(self.unchanged)) < _HUGE_BATCH:
            return None
        with suppress(RuncastError):
            at_batch(self.trace, largest)
            return largest
        self.untried["another batch"] = None
        return None

    def _leaner_kernels(self) -> Iterator[ChangedOptions]:
        fused = change_of("fused attention", attention="sdpa") if self.attention_lines else None
        half = next((name for name in ("bf16", "fp16") if name in self.device.flops_per_second), None)
        if half and self.fp32_lines and self.options.dtype in ("fp32", "tf32") and not self.options.quantize:
            yield (autocast := change_of("autocast", dtype=f"amp-{half}"))
            if fused:
                yield autocast.plus("fused attention", **fused.options)
        if fused:
            yield fused

    def ways_to_fit(self) -> list[Tried]:
        found = super().ways_to_fit()
        if self.growth_line and (freed := self._first_to_fit([change_of("freeing what is kept", without="growth")])):
            found.append(freed)
        if any(each.change.options.keys() - {"on", "dp", "shard"} for each in found):
            return found
        # No mild change does alone. The one that saves most may with the help of the others.
        leaner = max(self._leaner_kernels(), key=lambda change: len(change.titles), default=None)
        combined = self._first_workable([leaner], may_combine=True) if leaner else None
        return [*found, combined] if combined else found

    def _drastic_changes(self) -> Iterator[list[ChangedOptions]]:
        prediction = self.unchanged.prediction
        if not self.trains or prediction.tp > 1 or prediction.shard_group or prediction.memory is None:
            return
        if self.trace.job_options:
            yield [change_of("ZeRO 3", shard="zero3")] if prediction.shard != "zero3" and self.replicas > 1 else []
            offloads = prediction.recipe.offload != "none" or prediction.shard == "none"
            yield [] if offloads else [change_of("offloading", offload="optimizer")]
        elif prediction.shard not in ("none", "fsdp"):
            return
        dividing = self.replicas if prediction.shard in ("fsdp", "zero3") else 1
        state = prediction.memory.weights_bytes + prediction.memory.gradients_bytes + prediction.memory.optimizer_bytes
        too_few = max(dividing, dividing * state / self.device.memory_bytes)
        counts = [count for count in sorted({self.replicas, *_DEVICE_COUNTS}) if too_few < count >= self.replicas]
        shard = "zero3" if self.trace.job_options else "fsdp"
        if self.trace.job_options:
            counts = [count for count in counts if count > self.replicas]
        title, options = ("more GPUs", {}) if dividing > 1 else ("sharding", {"shard": shard})
        yield [change_of(title, dp=count, **options) for count in counts[:_TRIES]]

    def _job_with(self, options: Mapping[str, Any]) -> Job:
        rest = dict(options)
        trace = self._with_kernels(rest.pop("dtype", None), rest.pop("attention", None))
        if (dropped := rest.pop("without", "")) == "growth":
            trace = without_growth(trace)
        elif names := WAITS.get(dropped):
            trace = without_ops(trace, lambda op: op.call.name in names)
        if "recompute" in rest:
            trace = self._without_setting_up(trace)
        if batch := rest.pop("batch", None):
            trace = at_batch(trace, batch)
        if not trace.job_options:
            if factor := rest.pop("accumulate", None):
                trace = with_more_micro_batches(trace, factor)
            if "dp" in rest and "shard" not in rest:
                trace = with_more_shards(trace, rest.pop("dp"))
            elif "dp" in rest:
                trace = as_one_replica(trace)
        job = replace(self.job, source=OneTrace(trace, self.job.workload))
        return job.changed(**rest)

    def _rewritten(self, dtype: str | None, attention: str | None) -> Trace:
        if dtype is None:
            return with_fused_attention(self.trace) if attention else self.trace
        trace = self._with_kernels(None, attention)
        if dtype == "tf32":
            return replace(trace, options=replace(trace.options, dtype=dtype))
        return with_autocast(trace, dtype.removeprefix("amp-"))

    def _without_setting_up(self, trace: Trace) -> Trace:
        """It has no blocks to run again, and checkpointing is no help if it does not fit by itself."""
        segments = []
        for segment, lifetimes in zip(trace.segments, self.unchanged.step.lowered.lifetimes, strict=False):
            if not segment.aside or any(block_of(op.module) for op in segment.ops):
                segments.append(segment)
            elif ALLOCATOR.needed_bytes(peak_of([lifetimes])) > self.device.memory_bytes:
                raise RuncastError("the setting up does not fit.")
        return replace(trace, segments=tuple(segments))


def _most_lost_to_waits(step: Step) -> float:
    """The time that a step would save without any wait or copy, at most. It needs no new lowering."""
    path, timeline = step.path, step.timeline
    ends = timeline.starts[1:][np.diff(timeline.starts) > 0] - 1  # of the schedules that launch anything
    on_device, on_host = critical_path(path.launch, path.device, ends)
    now = path.on_device * path.device + path.on_host * path.launch
    lost = (now - on_device * path.device - on_host * path.launch) @ path.repeats[timeline.schedule_of]
    return float(lost) + (step.by_limit()["link"] - step.by_phase()["communication"])

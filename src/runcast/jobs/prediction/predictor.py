"""From a trace and a question to a `Prediction` for each device."""

import math
import re
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.jobs.prediction.question import Question
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.prediction.scaling import OperatorScaling, TotalScaling, scale_from_operators, scale_from_totals
from runcast.runtimes import peak
from runcast.runtimes.caching_allocator import ALLOCATOR, cache_causes
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import Lowered, lower
from runcast.step.caveats import caveats
from runcast.step.estimate import Estimate, estimate
from runcast.step.utilisation import flops_by_dtype, seconds_at_peak
from runcast.trace.trace import Loop, Trace

MODULES_LISTED = 10

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")
_cache_causes = lru_cache(maxsize=2)(cache_causes)


class Predictor:
    """Holds what the devices share, so that the whole catalogue costs little more than one of them."""

    def __init__(self, trace: Trace, question: Question) -> None:
        self.trace, self.question, self.setup = trace, question, question.setup
        self.setup.check(trace.options)
        if trace.loop and trace.loop.devices > 1 and self.setup.layout != Layout():
            raise RuncastError(
                f"{trace.name} was recorded on {trace.loop.devices} devices, and its work is divided already. "
                "Leave the layout out, or run the script again with other --gpus."
            )
        if trace.loop and self.setup.layout == Layout():
            # That layout chooses the cost model and sizes the job, and takes no part in the lowering.
            self.question = replace(question, setup=replace(self.setup, layout=_layout_of(trace, trace.loop)))
        if trace.loop and self.setup.recipe.framework == "pytorch":
            # The trainer's kernels are in the trace already, so only its measured overheads are added.
            recipe = replace(self.setup.recipe, framework=trace.loop.framework)
            self.question = replace(self.question, setup=replace(self.question.setup, recipe=recipe))
        options, passes = trace.options, self.setup.layout.accumulate
        tokens = (
            (options.batch or 1) * (options.new_tokens or 0) if options.mode == "generate" else sum(options.lengths)
        )
        per_step = (trace.loop.tokens, trace.loop.samples) if trace.loop else (tokens, options.batch or 0)
        self.tokens, self.samples = (count * passes for count in per_step)
        if question.tokens and not self.tokens:
            raise RuncastError(f"{trace.name} takes no tokens that runcast can count. Size the job in samples.")
        if question.samples and not self.samples:
            raise RuncastError(f"{trace.name} has no known batch size, so a job cannot be sized in samples.")
        self.notes: list[str] = []
        self.totals: TotalScaling | None = None
        self.operators: OperatorScaling | None = None
        if question.measured_seconds:
            self.totals = scale_from_totals(trace, question)
            self.notes += self.totals.notes
        elif question.measured_seconds is None and trace.measured:
            try:
                self.operators = scale_from_operators(trace, question)
            except RuncastError as error:
                self.notes.append(f"The profile's measurements are not used: {error}")

    def estimate(self, device: Device) -> tuple[Estimate, float, str]:
        """Also the ratio that a measurement applies to its times, and what it all rests on."""
        question, scaling = self.question, self.operators and self.operators.for_device(device)
        result = estimate(
            self.trace,
            self.setup,
            question.cost_model(device, self.trace.options),
            scaling.factors if scaling else None,
        )
        if self.totals:
            return result, self.totals.ratio_for(device), f"{self.totals.basis} {result.model.basis()}"
        if self.operators and scaling:
            return result, scaling.remainder, f"{self.operators.basis_for(device)} {result.model.basis()}"
        return result, 1.0, result.model.basis()

    def predict(self, device: Device) -> Prediction:
        setup = self.question.setup
        blank = Prediction(
            device=device.name,
            engine=setup.engine,
            batch=self.trace.options.batch,
            layout=setup.layout,
            recipe=setup.recipe,
        )
        try:
            result, ratio, basis = self.estimate(device)
        except RuncastError as error:
            return replace(blank, error=str(error))
        seconds = ratio * result.seconds()
        return replace(
            blank,
            **self._times(result, ratio),
            **self._fit(result),
            **self._rates(seconds, device, setup.layout),
            basis=basis,
            notes=tuple(dict.fromkeys((*self.notes, *caveats(result)))),
        )

    def lowered(self, device: Device) -> Lowered:
        return lower(self.trace, self.question.cost_model(device).targeting(self.setup))

    def with_replicas(self, prediction: Prediction, device: Device, replicas: int) -> Prediction:
        """The prediction of a single inference replica, for several."""
        layout = replace(prediction.layout, dp=replicas)
        return replace(prediction, layout=layout, **self._rates(prediction.seconds or 0.0, device, layout))

    def _times(self, result: Estimate, ratio: float) -> dict[str, Any]:
        seconds = ratio * result.seconds()
        alike = self.operators is not None and self.operators.for_device(result.model.device) is self.operators
        low, high = result.model.interval("scaled" if self.totals or alike else result.situation(self.question.setup))
        limits = {name: ratio * value for name, value in result.by_limit().items()}
        steps = sum(schedule.repeats for schedule in result.lowered.schedules if schedule.phase == "decode")
        training = self.trace.options.mode == "train"
        names, group_of = self._module_groups
        grouped = ratio * np.bincount(group_of, result.by_module(), len(names))
        costliest = np.argsort(-grouped, kind="stable")[:MODULES_LISTED]
        return {
            "seconds": seconds,
            "low_seconds": seconds * min(low, 1),
            "high_seconds": seconds * max(high, 1),
            "prefill_seconds": ratio * result.seconds("prefill") if self.trace.options.mode == "generate" else None,
            "decode_step_seconds": ratio * result.seconds("decode") / steps if steps else None,
            "bound": max(limits, key=limits.__getitem__),
            "bound_seconds": limits,
            "phase_seconds": {name: ratio * value for name, value in result.by_phase().items()} if training else {},
            "mfu": self._mfu(result.model.device, seconds) if training else None,
            "module_seconds": {names[group]: float(grouped[group]) for group in costliest if grouped[group]},
        }

    def _mfu(self, device: Device, seconds: float) -> float | None:
        """The half of causal attention that is never computed is left out where it would take the MFU past 100%."""
        layout, dtype = self.setup.layout, self.trace.options.compute_dtype
        ideal = seconds_at_peak(self._flops, dtype, device)
        if ideal is None or not seconds:
            return None
        available = seconds * layout.devices / (layout.accumulate * layout.dp)
        if ideal > available:
            ideal = seconds_at_peak(flops_by_dtype(self.trace, halve_causal=True), dtype, device) or ideal
        return ideal / available

    @cached_property
    def _flops(self) -> dict[str, float]:
        return flops_by_dtype(self.trace)

    @cached_property
    def _module_groups(self) -> tuple[list[str], list[int]]:
        groups: dict[str, int] = {}
        group_of = [groups.setdefault(_INDEX.sub("*", path), len(groups)) for path in self.trace.modules]
        return list(groups), group_of

    def _fit(self, result: Estimate) -> dict[str, Any]:
        memory, device, reserved = result.lowered.memory, result.model.device, None
        if self.trace.options.mode == "train" and not result.lowered.setup.cpu:
            causes = _cache_causes(result.lowered.lifetimes)
            reserved = ALLOCATOR.reserved_bytes(memory, causes, self.setup.recipe.family, device.memory_bytes)
        return {
            "memory": memory,
            "peak_memory_bytes": peak.total_bytes(memory),
            "reserved_memory_bytes": reserved,
            "headroom_bytes": ALLOCATOR.headroom_bytes(memory),
            "device_memory_bytes": device.memory_bytes,
            "fits": ALLOCATOR.needed_bytes(memory) <= device.memory_bytes,
        }

    def _rates(self, seconds: float, device: Device, layout: Layout) -> dict[str, Any]:
        question, price = self.question, self.question.known_prices.get(device.name)
        rates: dict[str, Any] = {"price_per_hour": price.per_hour, "price_basis": price.basis} if price else {}
        per_second = price.per_hour * layout.devices / 3600 if price else None
        units = {"tokens": (self.tokens, question.tokens), "samples": (self.samples, question.samples)}
        for unit, (per_replica, job) in units.items():
            per_step = per_replica * layout.dp
            if not per_step or not seconds:
                continue
            rates[f"{unit}_per_second"] = per_step / seconds
            if per_second:
                rates[f"cost_per_million_{unit}"] = per_second * seconds * 1e6 / per_step
            if job:
                job_seconds = math.ceil(job / per_step) * seconds
                rates["job_hours"] = job_seconds / 3600
                if per_second:
                    rates["job_cost"] = per_second * job_seconds
        if (
            self.trace.loop
            and self.trace.loop.total_steps
            and self.setup.layout == Layout()
            and "job_hours" not in rates
        ):
            job_seconds = self.trace.loop.total_steps * seconds
            rates |= {"job_hours": job_seconds / 3600, "job_cost": per_second and per_second * job_seconds}
        return rates


def _layout_of(trace: Trace, loop: Loop) -> Layout:
    """That with which a recorded loop ran."""
    calls = {op.call for segment in trace.segments for op in segment.ops if op.call.name == "collective"}
    sharded = {each.args["kind"] for each in calls if len(each.inputs[0].shape if each.inputs else ()) == 1}
    shard = "fsdp" if {"all_gather", "reduce_scatter"} <= sharded and loop.replicas > 1 else "none"
    return Layout(dp=loop.replicas, tp=loop.devices // loop.replicas, accumulate=loop.passes, shard=shard)

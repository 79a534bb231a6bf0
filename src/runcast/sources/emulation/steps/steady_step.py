"""From all that a script ran to the trace of its steady step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from statistics import fmean, median

import torch

from runcast.base.errors import RuncastError
from runcast.sources.emulation.ahead.rollouts import Rollout
from runcast.sources.emulation.steps.later_steps import kind_of_step, shares_of_job
from runcast.sources.emulation.steps.memory_beside import beside_first_steps, idle_calls, later_peak, peak_bytes
from runcast.sources.emulation.steps.models import whole_parameters
from runcast.sources.emulation.steps.precision import options_as_run, without_cudnn_tf32
from runcast.sources.emulation.steps.step_parts import (
    micro_batch_segments,
    with_packed_tokens,
    with_skipped_batches,
    with_trained_tokens,
)
from runcast.sources.emulation.steps.step_rollouts import ACTS, GENERATES, rollout_note, with_acting, with_generation
from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.tracing.live import loop_of
from runcast.sources.tracing.step_finding import (
    FoundStep,
    ModelCall,
    Update,
    cycle_ends,
    find_steps,
    step_in,
    updates_by_hand,
)
from runcast.trace.optimizer_kinds import BY_HAND, update_note
from runcast.trace.selecting import selected
from runcast.trace.trace import Parameter, Segment, Trace

_MOST_CALLS = 24
_FINEST_SHARE = 20  # a rollout's iterations are counted over so many steps that they come to this many
_NOTICEABLE = 1.01  # times the step's peak


class SteadyStep:
    """The step that stands for a script's job, from its first steps. `add_later_steps` brings in the rest."""

    def __init__(self, watch: Watch, why: str) -> None:
        """`why` is "ended" if the script ran to its end, "enough" if it was stopped, or "timeout"."""
        self._watch, self._notes = watch, list[str]()
        self.trains = bool(watch.pass_ends)
        self.parameters: list[Parameter] = []
        watch.live.claim_weights()
        segment = watch.recorder.segment()
        self._steps = steps = _steps(watch, segment, self._notes, why)
        self.steps_seen, self.end_position = len(steps), len(segment.ops)
        logged = watch.rest.log.run_by(steps[-1].positions[-1] + 1)
        self.logged_per_step = 1.0 if watch.live.updates else max(1.0, logged / len(steps))
        self._variation = ""
        chosen, varying = self._timed_steps(segment, why)
        self._idle = idle_calls(watch, steps) if self.trains else []
        self._beside = list(
            beside_first_steps(watch, segment, self._idle, steps[0] if varying and chosen[0] is not steps[0] else None)
        )
        loading = watch.loading_seconds[1:-1]
        self._loading_seconds = median(loading) if loading else None
        self._rollouts: list[Rollout] = []
        self._choose(segment, [(step, 1) for step in chosen])
        self._trace = self._assembled()

    def _timed_steps(self, segment: Segment, why: str) -> tuple[list[FoundStep], bool]:
        """The steps whose mean is the job's, and whether the steps differ. The first of a training is a warm-up."""
        steps = self._steps
        kinds = [kind_of_step(segment, step) for step in steps]
        first = 1 if self.trains and len(steps) > 1 else 0
        varying = len({shapes for shapes, _ in kinds}) > 1 or len(set(kinds[first:])) > 1
        if not varying:  # the usual one, without whatever the script does now and then
            usual = Counter(len(step.positions) for step in reversed(steps[first:])).most_common(1)[0][0]
            return [step for step in steps[first:] if len(step.positions) == usual][-1:], False
        saw_all = why == "ended" and self._watch.repeats.first_skip is None
        chosen = steps[:] if saw_all else steps[first:]
        if len(chosen) > 1:
            self._variation = f"The steps differ. The time is the mean of {len(chosen)}"
        return chosen, True

    @property
    def evaluated(self) -> bool:
        return bool(self._evaluation())

    @property
    def micro_batches(self) -> float:
        """In the mean step."""
        return fmean(step.num_micro_batches for step in self._chosen)

    def _evaluation(self) -> list[ModelCall]:
        spans = self._watch.rest.ahead.rollouts.spans_of(self._rollouts)
        return [call for call in self._idle if not any(call.start in span for span in spans)]

    def trace(self, total_steps: int | None) -> Trace:
        trace, notes = self._trace, []
        assert trace.loop is not None
        watch, evaluation = self._watch, self._evaluation()
        if evaluation and all(step.evaluations for step in self._steps):
            notes.append("Each step also calls a model whose result no gradient depends on. That is not in its time.")
        elif evaluation:
            line = watch.recorder.line_at(evaluation[0].start)
            where = f" ({line})" if line else ""
            notes.append(f"Not in the time: evaluation or rollouts, whose model calls feed no gradient{where}.")
        notes += (rollout_note(each, watch.recorder.line_at(each.sample.start)) for each in self._rollouts)
        if self.trains and len(self._steps) == 1 and watch.repeats.first_skip is not None:
            notes.append("The script takes one step only. Model calls that it repeats many times may be left out.")
        if watch.library and watch.framework == "pytorch" and not (watch.rest.ahead.nest or trace.job_options):
            notes.append(
                f"Not counted: the time that {watch.library} spends in its own Python. "
                "It matters for steps under about 0.2 s."
            )
        if any(step.repeats for step in self._chosen) and self._watch.rest.ahead.passes.vary:
            notes.append("The micro-batches differ. The first few of each step stand for the rest.")
        notes = list(dict.fromkeys((*trace.notes, *notes, *self._watch.recorder.notes)))
        return replace(
            trace,
            loop=replace(trace.loop, total_steps=total_steps),
            notes=tuple(notes),
            other_optimizers=tuple(self._watch.live.other_optimizers),
        )

    def add_later_steps(self) -> None:
        watch, log, start = self._watch, self._watch.rest.log, self._steps[-1].positions[-1] + 1
        watch.live.claim_weights()
        segment = watch.recorder.segment()
        later = self._later_steps(segment, start) if self.trains else []
        self.steps_seen, self.end_position = len(self._steps) + len(later), len(segment.ops)
        if self.trains:
            self._idle = idle_calls(watch, [*self._steps, *later])
        timed = self._segments
        usual = [step for step in later if step.positions[-1] not in watch.rest.largest_span]
        if usual and (shares := shares_of_job(segment, self._steps[1:], usual, log.skips, self.logged_per_step)):
            self._beside.append(("the first steps", replace(max(timed, key=peak_bytes), steps=1, aside=True)))
            self._variation = "The steps change during the job. The time is their mean over all of it"
            self._choose(segment, shares)
        elif self.trains and (self._rollouts or watch.rest.ahead.rollouts.found(None)):
            self._choose(segment, self._shares)
        held_bytes = max(map(peak_bytes, (*self._segments, *(each for _, each in self._beside))))
        peak = later_peak(watch, segment, later, start, _NOTICEABLE * held_bytes)
        self._beside += peak
        if peak or self._segments is not timed:
            self._trace = self._assembled()

    def _later_steps(self, segment: Segment, start: int) -> list[FoundStep]:
        watch, live = self._watch, self._watch.live
        ends = cycle_ends(live.updates) or updates_by_hand(segment, unfinished=True) or watch.pass_ends
        spans = pairwise([start, *(end for end in ends if end > start)])
        steps = [step_in(segment, range(*span), live.calls, live.updates) for span in spans]
        if steps and GENERATES in self._notes:
            steps = with_generation([self._steps[-1], *steps], watch.generations, [])[1:]
        elif steps and ACTS in self._notes:
            steps = with_acting([self._steps[-1], *steps])[1:]
        kept = (step._replace(positions=[at for at in step.positions if not _saves(segment, at)]) for step in steps)
        trained = (step for step in kept if any(segment.ops[at].phase == "backward" for at in step.positions))
        return [_with_repeats(watch, step) for step in trained]

    def _choose(self, segment: Segment, shares: Sequence[tuple[FoundStep, int]]) -> None:
        """Each step comes with how many times it counts."""
        self._shares = shares
        shares, collecting = self._with_rollout_loops(segment, shares)
        parts = ((each, share) for step, share in shares for each in micro_batch_segments(segment, step))
        self._segments = [*collecting, *(replace(each, steps=each.steps * share) for each, share in parts)]
        steps = ((with_trained_tokens(segment, with_packed_tokens(segment, step)), share) for step, share in shares)
        self._chosen = [each for step, share in steps for each in [with_skipped_batches(step)] * share]

    def _with_rollout_loops(
        self, segment: Segment, shares: Sequence[tuple[FoundStep, int]]
    ) -> tuple[Sequence[tuple[FoundStep, int]], list[Segment]]:
        """The steps without the rollouts, and a segment for each of those, with its part of as many steps."""
        watch, steps = self._watch, sum(share for _, share in shares)
        is_whole = ACTS in self._notes or GENERATES in self._notes
        self._rollouts = watch.rest.ahead.rollouts.found(watch.repeats.first_skip) if not is_whole else []
        if not self._rollouts:
            return shares, []
        scale = ceil(_FINEST_SHARE / (steps * min(each.iterations_per_step for each in self._rollouts)))
        collected = {at for span in watch.rest.ahead.rollouts.spans_of(self._rollouts) for at in span}
        without = [
            (step._replace(positions=[at for at in step.positions if at not in collected]), share * scale)
            for step, share in shares
        ]
        return without, [
            replace(selected(segment, each.sample), steps=round(each.iterations_per_step * steps * scale))
            for each in self._rollouts
        ]

    def _assembled(self) -> Trace:
        watch, segments, chosen, notes = self._watch, list(self._segments), self._chosen, list(self._notes)
        if self._variation:
            notes.append(f"{self._variation}, and the memory the most of any.")
        worst = max(self._beside, key=lambda each: peak_bytes(each[1]), default=None)
        if watch.recorder.job_options:  # an engine's partitions decide later which of them has the peak
            segments += [each for _, each in self._beside]
        elif worst is not None and peak_bytes(worst[1]) > _NOTICEABLE * max(map(peak_bytes, segments)):
            segments.append(worst[1])
            notes.append(f"The memory peak is in {worst[0]}.")
        self.parameters = list(whole_parameters(watch.live)) or self.parameters
        if torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
            segments = without_cudnn_tf32(segments)
        trace = watch.live.trace_of(segments, chosen, self.parameters)
        devices = watch.gpu.world_size
        if devices < watch.gpu.job.gpus:
            notes.append(f"The script uses {devices:,} of the {watch.gpu.job.gpus:,} GPUs, and is priced so.")
        loop = loop_of(chosen)
        loop = replace(
            loop,
            summed=False,
            layout=watch.sharding.layout(devices, segments, loop.layout.accumulate),
            loading_seconds=self._loading_seconds,
            framework=watch.framework,
        )
        if not self.trains and (calls := _calls_per_step(watch, chosen)) > 1:
            made = " Each counts as one new token." if loop.tokens else ""
            notes.append(f"A step calls the model {calls:,.0f} times, each on what it gave before.{made}")
            loop = replace(loop, tokens=loop.samples * calls if loop.tokens else 0)
        options = options_as_run(trace.options, segments, self.parameters)
        return replace(trace, options=options, loop=loop, notes=(*notes, *trace.notes), probe=None)


def _steps(watch: Watch, segment: Segment, notes: list[str], why: str) -> list[FoundStep]:
    live, end, ended = watch.live, len(segment.ops), why == "ended"
    updates = live.updates
    if watch.pass_ends and not updates:
        ends = updates_by_hand(segment, unfinished=not ended)
        if not ends and watch.optimizers:
            raise RuncastError(f"its optimizer never stepped, in {len(watch.pass_ends):,} backward passes")
        if ends:
            live.other_optimizers[BY_HAND] = None
            notes.append(update_note(BY_HAND))
        else:
            notes.append("No update to the weights was seen, so each backward pass is taken as a step.")
        updates = [Update(at, None) for at in ends or [*watch.pass_ends[:-1], end if ended else watch.pass_ends[-1]]]
    if updates:
        end = cycle_ends(updates)[-1]
    steps = find_steps(segment, live.calls, updates)
    if not updates:
        end = watch.repeats.first_skip or end
        if why == "timeout" and len(live.calls) > 1 and not (steps := steps[:-1]):
            raise RuncastError("it never finished its first batch")
        steps = [step for step in steps if step.positions[-1] < end] or steps[:1]
        steps = steps[: watch.gpu.job.steps or _MOST_CALLS]
        notes.append("The script trains nothing, so a step is what it runs on one batch.")
    elif len(steps) > 2 and watch.generations:
        steps = with_generation(steps, watch.generations, notes)
    elif len(steps) > 1 and any(site.simulates for site in watch.rest.ahead.nest[-1:]):
        steps = with_acting(steps)
        notes.append(ACTS)
    kept = [step._replace(positions=[at for at in step.positions if watch.start <= at < end]) for step in steps]
    kept = [step._replace(positions=[at for at in step.positions if not _saves(segment, at)]) for step in kept]
    return [_with_repeats(watch, step) for step in kept if step.positions]


def _with_repeats(watch: Watch, step: FoundStep) -> FoundStep:
    return step._replace(repeats=watch.rest.ahead.passes.repeats(step.positions[0], step.positions[-1]))


def _calls_per_step(watch: Watch, steps: Sequence[FoundStep]) -> float:
    """How often a step calls the model that takes its batch."""
    spans = [(step.batches[0].path, range(step.positions[0], step.positions[-1])) for step in steps if step.batches]
    calls = (call.path == path and call.start in span for path, span in spans for call in watch.live.calls)
    return sum(calls) / len(steps)


def _saves(segment: Segment, at: int) -> bool:
    """Whether the op at this position copies a weight out for a checkpoint."""
    op = segment.ops[at]
    leaves = op.call.name == "read_on_host" or op.call.args.get("kind") == "offload"
    lasting = any(segment.storages[index].role in ("weight", "buffer", "optimizer") for index in op.reads)
    return leaves and lasting and not op.module and op.phase == "forward"

"""From all that a script ran to the trace of its steady step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import ceil
from statistics import fmean, median, median_low

import torch

from runcast.base.errors import RuncastError
from runcast.sources.emulation.ahead.rollouts import Rollout
from runcast.sources.emulation.steps.data_axes import with_batched_data
from runcast.sources.emulation.steps.later_steps import kind_of_step, shares_of_job
from runcast.sources.emulation.steps.memory_beside import beside_first_steps, idle_calls, later_peak, peak_bytes
from runcast.sources.emulation.steps.models import whole_parameters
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
from runcast.trace.counting import work_of
from runcast.trace.optimizer_kinds import BY_HAND, update_note
from runcast.trace.selecting import selected
from runcast.trace.trace import Parameter, Segment, Trace
from runcast.trace.workload_options import Options

_MOST_CALLS = 24
_ROLLOUTS = "Every step calls generate(), so that is in its time. It is taken to run to its limit."
_ACTING = "The script steps an environment, so all its model calls are in the time. The environment's own time is not."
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
        notes += (_rollout_note(each, watch.recorder.line_at(each.sample.start)) for each in self._rollouts)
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
        if steps and _ROLLOUTS in self._notes:
            steps = _with_rollouts([self._steps[-1], *steps], watch.generations, [])[1:]
        elif steps and _ACTING in self._notes:
            steps = _with_acting([self._steps[-1], *steps])[1:]
        kept = (step._replace(positions=[at for at in step.positions if not _saves(segment, at)]) for step in steps)
        trained = (step for step in kept if any(segment.ops[at].phase == "backward" for at in step.positions))
        return [_with_repeats(watch, step) for step in trained]

    def _choose(self, segment: Segment, shares: Sequence[tuple[FoundStep, int]]) -> None:
        """Each step comes with how many times it counts."""
        self._shares = shares
        shares, collecting = self._with_rollout_loops(segment, shares)
        parts = ((each, share) for step, share in shares for each in _micro_batches(segment, step))
        self._segments = [*collecting, *(replace(each, steps=each.steps * share) for each, share in parts)]
        steps = ((_with_trained_tokens(segment, _with_packed_tokens(segment, step)), share) for step, share in shares)
        self._chosen = [each for step, share in steps for each in [_with_skipped_batches(step)] * share]

    def _with_rollout_loops(
        self, segment: Segment, shares: Sequence[tuple[FoundStep, int]]
    ) -> tuple[Sequence[tuple[FoundStep, int]], list[Segment]]:
        """The steps without the rollouts, and a segment for each of those, with its part of as many steps."""
        watch, steps = self._watch, sum(share for _, share in shares)
        is_whole = _ACTING in self._notes or _ROLLOUTS in self._notes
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
            segments = _without_cudnn_tf32(segments)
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
        options = _options(trace.options, segments, self.parameters)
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
        steps = _with_rollouts(steps, watch.generations, notes)
    elif len(steps) > 1 and any(site.simulates for site in watch.rest.ahead.nest[-1:]):
        steps = _with_acting(steps)
        notes.append(_ACTING)
    kept = [step._replace(positions=[at for at in step.positions if watch.start <= at < end]) for step in steps]
    kept = [step._replace(positions=[at for at in step.positions if not _saves(segment, at)]) for step in kept]
    return [_with_repeats(watch, step) for step in kept if step.positions]


def _with_repeats(watch: Watch, step: FoundStep) -> FoundStep:
    return step._replace(repeats=watch.rest.ahead.passes.repeats(step.positions[0], step.positions[-1]))


def _with_skipped_batches(step: FoundStep) -> FoundStep:
    if not step.repeats or not step.batches:
        return step
    batches = [call for call in step.batches for _ in range(step.times(call.start))]
    other_tokens = step.other_tokens * len(batches) // len(step.batches)
    return step._replace(batches=batches, num_micro_batches=len(batches), other_tokens=other_tokens)


def _calls_per_step(watch: Watch, steps: Sequence[FoundStep]) -> float:
    """How often a step calls the model that takes its batch."""
    spans = [(step.batches[0].path, range(step.positions[0], step.positions[-1])) for step in steps if step.batches]
    calls = (call.path == path and call.start in span for path, span in spans for call in watch.live.calls)
    return sum(calls) / len(steps)


def _with_rollouts(steps: list[FoundStep], generations: Sequence[range], notes: list[str]) -> list[FoundStep]:
    """Adds generation to the steps, if every one of them generates.

    Generated text reaches the loss by way of the host, where the flow of data cannot be followed.
    """
    spans = [range(before.positions[-1], step.positions[-1]) for before, step in pairwise(steps)]
    rollouts = [[at for each in generations if each.start in span for at in each] for span in spans]
    if not all(rollouts):
        return steps
    notes.append(_ROLLOUTS)
    joined = (
        step._replace(positions=sorted({*step.positions, *own}), evaluations=0)
        for step, own in zip(steps[1:], rollouts, strict=True)
    )
    return [steps[0], *joined]


def _with_acting(steps: Sequence[FoundStep]) -> list[FoundStep]:
    """Where the loop that trains also acts, the calls of a policy between two updates belong to the step.

    Far more of them than usual are an evaluation, or fill a buffer before the training.
    """
    usual = median_low(step.evaluations for step in steps[1:])
    return [
        step._replace(positions=list(range(before.positions[-1] + 1, step.positions[-1] + 1)), evaluations=0)
        if before is not step and step.evaluations <= 4 * max(usual, 4)
        else step
        for before, step in pairwise([steps[0], *steps])
    ]


def _rollout_note(rollout: Rollout, line: str) -> str:
    return (
        f"The time includes the rollouts at {line}: {rollout.iterations_per_step:,.3g} of their iterations for each "
        "step. An environment's own time is not counted."
    )


def _saves(segment: Segment, at: int) -> bool:
    """Whether the op at this position copies a weight out for a checkpoint."""
    op = segment.ops[at]
    leaves = op.call.name == "read_on_host" or op.call.args.get("kind") == "offload"
    lasting = any(segment.storages[index].role in ("weight", "buffer", "optimizer") for index in op.reads)
    return leaves and lasting and not op.module and op.phase == "forward"


def _micro_batches(whole: Segment, step: FoundStep) -> Iterator[Segment]:
    """A segment for each micro-batch, as the lowering expects. Equal ones share it."""
    segment = selected(whole, step.positions)
    last = max((at for at, op in enumerate(segment.ops) if op.phase == "backward"), default=len(segment.ops))
    # Clipping and the like belong to the update, and so does all of one that was written by hand.
    ops = (*segment.ops[: last + 1], *(op._replace(phase="optimizer") for op in segment.ops[last + 1 :]))
    lasting = (-1, len(ops), "activation")  # such as an averaged copy of the model
    storages = [
        each._replace(role="buffer") if (each.born, each.freed, each.role) == lasting and not each.batch_power else each
        for each in segment.storages
    ]
    segment = with_batched_data(Segment(ops, tuple(storages)), step.batches[0].batch if step.batches else None)
    ops = segment.ops
    starts = [at for at in range(1, last) if ops[at - 1].phase == "backward" and ops[at].phase == "forward"]
    has_a_pass_each = len(starts) == step.num_micro_batches - 1
    cuts = starts if last < len(ops) and (has_a_pass_each or step.repeats) else []
    spans = [range(start, end) for start, end in pairwise([0, *cuts, len(ops)])]
    for _, equal in groupby(spans, lambda span: [op.call for op in ops[span.start : span.stop]]):
        same = list(equal)
        times = sum(step.times(step.positions[min(span[-1], last)]) for span in same)
        yield replace(selected(segment, same[-1]), steps=times) if cuts else segment


def _with_packed_tokens(segment: Segment, step: FoundStep) -> FoundStep:
    """An input without a batch axis is one sequence, if attention runs over its whole length."""
    queries = {call.inputs[0].shape for at in step.positions if (call := segment.ops[at].call).name == "attention"}
    lengths = {shape[-2] for shape in queries if shape[0] == 1}
    packed = (
        replace(call, batch=1, seq=call.batch) if not call.seq and call.batch in lengths - {1} else call
        for call in step.batches
    )
    return step._replace(batches=list(packed))


def _with_trained_tokens(segment: Segment, step: FoundStep) -> FoundStep:
    """The tokens of a frozen text encoder are not what a diffusion model is trained on."""
    learning = {
        segment.ops[at].module.partition(".")[0] for at in step.positions if segment.ops[at].phase == "backward"
    }
    if not learning or all(call.path.partition(".")[0] in learning for call in step.batches):
        return step
    return step._replace(batches=[replace(call, seq=None) for call in step.batches])


def _without_cudnn_tf32(segments: Sequence[Segment]) -> list[Segment]:
    """`allow_tf32` is what torch's own convolution operators call that switch."""
    calls = {
        op.call for segment in segments for op in segment.ops if op.call.name in ("convolution", "convolution_backward")
    }
    exact = {call: replace(call, args={**call.args, "allow_tf32": False}) for call in calls}
    return [
        replace(each, ops=tuple(op._replace(call=exact.get(op.call, op.call)) for op in each.ops)) for each in segments
    ]


def _options(options: Options, segments: Sequence[Segment], parameters: Sequence[Parameter]) -> Options:
    macs: Counter[str] = Counter()
    for call, count in Counter(op.call for segment in segments for op in segment.ops).items():
        work = work_of(call)  # cuDNN's use of TF32 does not depend on the script's switch for products
        if work.macs and (work.family != "convolution" or call.inputs[0].dtype != "fp32"):
            macs[call.inputs[0].dtype] += count * work.macs
    main = max(macs, key=macs.__getitem__, default="fp32")
    if options.storage_dtype == "fp32":
        matmul = torch.backends.cuda.matmul
        tf32 = matmul.fp32_precision == "tf32" and macs["fp32"] >= 0.02 * macs.total()
        if tf32:
            options = replace(options, dtype="tf32")
        elif main in ("fp16", "bf16"):
            options = replace(options, dtype=f"amp-{main}")
    if formats := Counter(each.quantized for each in parameters if each.quantized):
        rank = min((min(each.shape) for each in parameters if each.trainable and len(each.shape) == 2), default=1)
        options = replace(
            options, quantize=formats.most_common(1)[0][0], lora_rank=rank if options.mode == "train" else None
        )
    return replace(options, checkpointing=any(op.recomputed for segment in segments for op in segment.ops))

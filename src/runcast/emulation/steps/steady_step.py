"""From all that a script ran to the trace of its steady step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

import torch

from runcast.emulation.steps.models import whole_parameters
from runcast.emulation.steps.watch import Watch
from runcast.errors import RuncastError
from runcast.ops.counting import work_of
from runcast.ops.lifetimes import live_bytes
from runcast.ops.optimizer_kinds import BY_HAND, update_note
from runcast.ops.options import Options
from runcast.ops.selecting import selected
from runcast.ops.trace import Call, Op, Parameter, Stage, Storage, Trace
from runcast.tracing.live import loop_of
from runcast.tracing.step_finding import FoundStep, Update, cycle_ends, find_steps, updates_by_hand

_MOST_CALLS = 24
_NOTICEABLE = 1.01  # times the step's peak


def steady_trace(watch: Watch, why: str) -> Trace:
    """`why` is "ended" if the script ran to its end, "enough" if it was stopped, or "timeout"."""
    live, notes, ended = watch.live, list[str](), why == "ended"
    live.claim_weights()
    stage = watch.recorder.stage()
    steps = _steps(watch, stage, notes, why)
    kinds = [_kind(stage, step) for step in steps]
    first = 1 if watch.pass_ends and len(steps) > 1 else 0
    if varying := len({shapes for shapes, _ in kinds}) > 1 or len(set(kinds[first:])) > 1:
        chosen = steps[0 if ended and watch.repeats.first_skip is None else first :]
        if len(chosen) > 1:
            notes.append(f"The steps differ. The time is the mean of {len(chosen)}, and the memory the most of any.")
    else:  # the usual one, without whatever the script does now and then
        usual = Counter(len(step.positions) for step in reversed(steps[first:])).most_common(1)[0][0]
        chosen = [step for step in steps[first:] if len(step.positions) == usual][-1:]
    stages = [each for step in chosen for each in _passes(stage, step)]
    beside = _beside(watch, stage, steps, steps[0] if varying and chosen[0] is not steps[0] else None)
    peak = max(map(_peak_bytes, stages))
    worst = max(beside, key=lambda each: _peak_bytes(each[1]), default=None)
    if worst is not None and _peak_bytes(worst[1]) > _NOTICEABLE * peak:
        stages.append(worst[1])
        notes.append(f"The memory peak is in {worst[0]}.")

    chosen = [_with_trained_tokens(stage, _with_packed_tokens(stage, step)) for step in chosen]
    parameters = list(whole_parameters(live))
    trace = live.trace_of(stages, chosen, parameters)
    devices = watch.runtime.world_size
    if devices < watch.runtime.job.gpus:
        notes.append(f"The script uses {devices:,} of the {watch.runtime.job.gpus:,} GPUs, and is priced so.")
    length = watch.length.count(loop_of(chosen).passes)
    if all(step.evaluations for step in steps):
        notes.append("Each step also calls a model whose result no gradient depends on. That is not in its time.")
    loading = watch.loading_seconds[1:-1]
    loop = replace(
        loop_of(chosen),
        summed=False,
        framework=watch.framework,
        devices=devices,
        replicas=max(1, devices // _sharing_layers(stages)),
        total_steps=length.steps if length else None,
        loading_seconds=median(loading) if loading else None,
    )
    if not watch.pass_ends and (turns := _turns(watch, chosen)) > 1:
        made = " Each counts as one new token." * bool(loop.tokens)
        notes.append(f"A step calls the model {turns:,.0f} times, each on what it gave before.{made}")
        loop = replace(loop, tokens=loop.samples * turns if loop.tokens else 0)
    convolves = any(op.call.name == "convolution" and op.call.inputs[0].dtype == "fp32" for op in stages[0].ops)
    if convolves and torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        notes.append("The script turns cuDNN's TF32 off, and its convolutions are priced with it. They will be slower.")
    options = _options(trace.options, stages, parameters)
    return replace(trace, options=options, loop=loop, notes=(*notes, *trace.notes), probe=None)


def _steps(watch: Watch, stage: Stage, notes: list[str], why: str) -> list[FoundStep]:
    live, end, ended = watch.live, len(stage.ops), why == "ended"
    updates = live.updates
    if watch.pass_ends and not updates:
        ends = updates_by_hand(stage, unfinished=not ended)
        if not ends and watch.optimizers:
            raise RuncastError(f"its optimizer never stepped, in {len(watch.pass_ends):,} backward passes")
        if ends:
            notes.append(update_note(BY_HAND))
        else:
            notes.append("No update to the weights was seen, so each backward pass is taken as a step.")
        updates = [Update(at, None) for at in ends or [*watch.pass_ends[:-1], end if ended else watch.pass_ends[-1]]]
    if updates:
        end = cycle_ends(updates)[-1]
    steps = find_steps(stage, live.calls, updates)
    if not updates:
        end = watch.repeats.first_skip or end
        if why == "timeout" and len(live.calls) > 1 and not (steps := steps[:-1]):
            raise RuncastError("it never finished its first batch")
        steps = [step for step in steps if step.positions[-1] < end] or steps[:1]
        steps = steps[: watch.runtime.job.steps or _MOST_CALLS]
        notes.append("The script trains nothing, so a step is what it runs on one batch.")
    elif len(steps) > 2 and watch.generations:
        steps = _with_rollouts(steps, watch.generations, notes)
    kept = [step._replace(positions=[at for at in step.positions if watch.start <= at < end]) for step in steps]
    kept = [step._replace(positions=[at for at in step.positions if not _saves(stage, at)]) for step in kept]
    return [step for step in kept if step.positions]


def _turns(watch: Watch, steps: Sequence[FoundStep]) -> float:
    """How often a step calls the model that takes its batch."""
    spans = [(step.batches[0].path, range(step.positions[0], step.positions[-1])) for step in steps if step.batches]
    calls = (call.path == path and call.start in span for path, span in spans for call in watch.live.calls)
    return sum(calls) / len(steps)


def _with_rollouts(steps: list[FoundStep], generations: Sequence[range], notes: list[str]) -> list[FoundStep]:
    """Generated text reaches the loss by way of the host, where the flow of data cannot be followed."""
    spans = [range(before.positions[-1], step.positions[-1]) for before, step in pairwise(steps)]
    rollouts = [[at for each in generations if each.start in span for at in each] for span in spans]
    if not all(rollouts):
        return steps
    notes.append("Every step calls generate(), so that is in its time. It is taken to run to its limit.")
    joined = (
        step._replace(positions=sorted({*step.positions, *own}), evaluations=0)
        for step, own in zip(steps[1:], rollouts, strict=True)
    )
    return [steps[0], *joined]


def _saves(stage: Stage, at: int) -> bool:
    """Whether it copies a weight out for a checkpoint."""
    op = stage.ops[at]
    leaves = op.call.name == "read_on_host" or op.call.args.get("kind") == "offload"
    lasting = any(stage.storages[index].role in ("weight", "buffer", "optimizer") for index in op.reads)
    return leaves and lasting and not op.module and op.phase == "forward"


def _kind(stage: Stage, step: FoundStep) -> tuple[frozenset[tuple[int, ...]], int]:
    ops = [stage.ops[at] for at in step.positions]
    calls = [op.call for op in ops if op.phase == "backward"] or [op.call for op in ops if op.module]
    return frozenset(each.shape for call in set(calls) for each in call.outputs), len(calls)


def _passes(whole: Stage, step: FoundStep) -> Iterator[Stage]:
    """A stage for each accumulated pass, as the lowering expects. Equal ones share it."""
    stage = selected(whole, step.positions)
    last = max((at for at, op in enumerate(stage.ops) if op.phase == "backward"), default=len(stage.ops))
    # Clipping and the like belong to the update, and so does all of one that was written by hand.
    ops = (*stage.ops[: last + 1], *(op._replace(phase="optimizer") for op in stage.ops[last + 1 :]))
    lasting = (-1, len(ops), "activation")  # such as an averaged copy of the model
    storages = [
        each._replace(role="buffer") if (each.born, each.freed, each.role) == lasting and not each.batch_power else each
        for each in stage.storages
    ]
    stage = Stage(ops, tuple(storages))
    turns = [at for at in range(1, last) if ops[at - 1].phase == "backward" and ops[at].phase == "forward"]
    cuts = turns if last < len(ops) and len(turns) == step.passes - 1 else []
    spans = [range(start, end) for start, end in pairwise([0, *cuts, len(ops)])]
    for _, equal in groupby(spans, lambda span: [op.call for op in ops[span.start : span.stop]]):
        same = list(equal)
        yield replace(selected(stage, same[-1]), steps=len(same)) if cuts else stage


def _beside(
    watch: Watch, stage: Stage, steps: Sequence[FoundStep], first: FoundStep | None
) -> Iterator[tuple[str, Stage]]:
    """What needs memory, but is no part of the steps that are timed."""
    if watch.setup_highs:
        size_bytes, line = watch.setup_highs[-1]
        op = Op(Call("empty", {}, ()), "", "forward", (), (), line=line)
        yield f"the setting up, at {line}", Stage((op,), (Storage(size_bytes, "uint8", "weight", 0, 1),), aside=True)
    if first is not None:
        yield "the first step", selected(stage, first.positions, aside=True)
    taken = {at for step in steps for at in step.positions}
    idle = [range(call.start, call.end) for call in watch.live.calls if call.start not in taken and call.end]
    distinct = {tuple(op.call for op in stage.ops[span.start : span.stop]): span for span in idle if span}
    if distinct and watch.pass_ends:
        yield "evaluation", selected(stage, sorted({at for span in distinct.values() for at in span}), aside=True)


def _peak_bytes(stage: Stage) -> int:
    return max(map(sum, zip(*live_bytes(stage).values(), strict=True)))


def _with_packed_tokens(stage: Stage, step: FoundStep) -> FoundStep:
    """An input without a batch axis is one sequence, if attention runs over its whole length."""
    queries = {call.inputs[0].shape for at in step.positions if (call := stage.ops[at].call).name == "attention"}
    lengths = {shape[-2] for shape in queries if shape[0] == 1}
    packed = (
        replace(call, batch=1, seq=call.batch) if not call.seq and call.batch in lengths - {1} else call
        for call in step.batches
    )
    return step._replace(batches=list(packed))


def _with_trained_tokens(stage: Stage, step: FoundStep) -> FoundStep:
    """The tokens of a frozen text encoder are not what a diffusion model is trained on."""
    learning = {stage.ops[at].module.partition(".")[0] for at in step.positions if stage.ops[at].phase == "backward"}
    if not learning or all(call.path.partition(".")[0] in learning for call in step.batches):
        return step
    return step._replace(batches=[replace(call, seq=None) for call in step.batches])


def _sharing_layers(stages: Sequence[Stage]) -> int:
    """The ranks that sum their parts of a layer's output, and so work on the same samples."""
    calls = {op.call for stage in stages for op in stage.ops if op.module and op.phase == "forward"}
    sums = (call for call in calls if call.name == "collective" and "reduce" in call.args["kind"])
    return max((call.args["ranks"] for call in sums if len(call.inputs[0].shape) > 1), default=1)


def _options(options: Options, stages: Sequence[Stage], parameters: Sequence[Parameter]) -> Options:
    macs: Counter[str] = Counter()
    for call, count in Counter(op.call for stage in stages for op in stage.ops).items():
        work = work_of(call)  # cuDNN's use of TF32 does not depend on the script's switch for products
        if work.macs and (work.family != "convolution" or call.inputs[0].dtype != "fp32"):
            macs[call.inputs[0].dtype] += count * work.macs
    main = max(macs, key=macs.__getitem__, default="fp32")
    if options.storage_dtype == "fp32":
        matmul = torch.backends.cuda.matmul
        tf32 = matmul.fp32_precision == "tf32" and macs["fp32"] >= 0.02 * macs.total()
        options = replace(
            options, dtype="tf32" if tf32 else f"amp-{main}" if main in ("fp16", "bf16") else options.dtype
        )
    if formats := Counter(each.quantized for each in parameters if each.quantized):
        rank = min((min(each.shape) for each in parameters if each.trainable and len(each.shape) == 2), default=1)
        options = replace(
            options, quantize=formats.most_common(1)[0][0], lora_rank=rank if options.mode == "train" else None
        )
    return replace(options, checkpointing=any(op.recomputed for stage in stages for op in stage.ops))

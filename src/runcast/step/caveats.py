"""What a prediction assumed, and what no measurement backs."""

from collections.abc import Iterator
from functools import lru_cache

from runcast.runtimes.kernels import Attention, Kernel
from runcast.runtimes.lower import Lowered
from runcast.runtimes.peak import PARTS, PREFILL_CHUNK_TOKENS
from runcast.step.serving import engine_notes
from runcast.step.step import Step
from runcast.trace.choosers import unknown_indexers
from runcast.trace.counting import work_of
from runcast.trace.spelled_out import spelled_out_layers
from runcast.trace.trace import Trace


def caveats(step: Step) -> tuple[str, ...]:
    notes = (*_of_workload(step.trace, step.lowered, models_routing=step.serving is not None), *step.costs.notes)
    if step.serving:
        return (*notes, *engine_notes(step.job, step.serving.model))
    return notes


@lru_cache(maxsize=8)
def _of_workload(trace: Trace, lowered: Lowered, *, models_routing: bool) -> tuple[str, ...]:
    return (*trace.notes, *_of_operators(trace, models_routing), *lowered.notes, *_of_target(trace, lowered))


def _of_operators(trace: Trace, models_routing: bool) -> Iterator[str]:
    calls = {op.call for segment in trace.segments for op in segment.ops}
    families = {call.name: work_of(call).family for call in calls}
    if unknown := sorted(name for name, family in families.items() if family == "unknown"):
        yield f"Priced by their memory traffic alone, for lack of a formula: {', '.join(unknown)}."
    if sampled := sorted({call.name for call in calls if "read_shares" in call.args}):
        yield f"Priced by what a sample of their programs loads, stores and multiplies: {', '.join(sampled)}."
    if custom := sorted({call.name for call in calls if call.declared}):
        yield f"Priced as if their MACs were one matrix product: {', '.join(custom)}."
    if any("grouped_mm" in name for name in families) and not models_routing:
        yield "Tokens are taken to spread evenly over the experts."


def _is_sparse(kernel: Kernel) -> bool:
    return isinstance(kernel, Attention) and (kernel.selected > 0 or kernel.compression > 1)


def _has_scans(trace: Trace) -> bool:
    return any(op.call.name == "scan" for segment in trace.segments for op in segment.ops)


def _of_target(trace: Trace, lowered: Lowered) -> Iterator[str]:
    target, options = lowered.target, trace.options
    if options.quantize and not any(each.quantized == options.quantize for each in trace.parameters):
        yield f"{options.quantize} is a what-if for the linear layers' weights, and not how the checkpoint is stored."
    if target.cpu and target.runtime.compiled:
        yield f"No measurement backs the {target.runtime.name} engine on a CPU: only the fusion is modelled."
    if _has_scans(trace) and target.cpu:
        yield "Linear attention and state-space layers are priced roughly, as the plain torch code that a CPU runs."
    elif _has_scans(trace) and not target.runtime.server:
        yield (
            "Linear attention and state-space layers are priced as the kernels of flash-linear-attention, mamba-ssm "
            "and causal-conv1d. Without those, transformers runs plain torch code that is slower and needs more memory."
        )
    if (layers := spelled_out_layers(trace)) and not target.cpu and not target.runtime.server:
        yield (
            f"No fused kernel is known for {', '.join(layers)}, so it is priced as the model's own code, and the "
            "interval is twice as wide. With such a kernel it would be faster and need less memory."
        )
    is_sparse = any(window.sparsity for window in trace.windows.values()) or unknown_indexers(trace)
    if is_sparse and not target.runtime.server and not any(map(_is_sparse, lowered.kernels)):
        yield (
            "Sparse attention is priced as transformers runs it: over all keys, under a mask. Serving engines, and "
            "frameworks with attention kernels of their own, read only the chosen keys of a long sequence."
        )
    if any(segment.chunked_tokens > PREFILL_CHUNK_TOKENS for segment in lowered.lifetimes):
        yield f"Peak memory assumes that the engine prefills {PREFILL_CHUNK_TOKENS:,} tokens at a time."
    first = lowered.lifetimes[0]
    step = first.live_bytes().sum(axis=0).argmax() if options.mode == "train" and first.phases else None
    in_update = step is not None and first.phases[step] == "optimizer" and options.optimizer in ("adam", "adamw")
    if in_update and not target.cpu and ((first.born == step) & (first.part == PARTS.index("activations"))).any():
        yield "The peak is in Adam's step, whose scratch memory is shown under activations. adamw-fused needs none."
    if target.layout.devices > 1 and target.runtime.framework == "pytorch" and options.mode == "train":
        yield "This is a bare training loop. Set framework for its defaults and its measured overheads."

"""What to change in a script for each piece of advice, and at which of its lines."""

from collections.abc import Iterator
from typing import NamedTuple

from runcast.jobs.planning.advice_for_scripts import WAITS, ScriptAdviceSearch
from runcast.jobs.planning.advice_search import Tried
from runcast.trace.blocks import block_of

_MOST_LINES = 3


class ScriptEdit(NamedTuple):
    title: str
    how: str
    lines: tuple[str, ...] = ()  # such as "train.py:12", the most important first


def edits_of(tried: Tried, search: ScriptAdviceSearch) -> tuple[ScriptEdit, ...]:
    """One for each part of the change."""
    return tuple(
        ScriptEdit(title[0].upper() + title[1:], how, tuple(filter(None, lines))[:_MOST_LINES])
        for title, (how, lines) in zip(tried.change.titles, _edits(tried, search), strict=True)
    )


def _edits(tried: Tried, search: ScriptAdviceSearch) -> Iterator[tuple[str, list[str]]]:
    options = tried.change.options
    for title in tried.change.titles:
        if title in WAITS:
            counts = search.waits(title)
            yield _without_waits(title, sum(counts.values())), list(counts)
        elif title in ("a smaller batch", "a larger batch"):
            yield _at_batch(tried), _data_line(search)
        elif title in ("autocast", "TF32"):
            yield _PRECISIONS[options["dtype"]], search.fp32_lines
        elif title == "fused attention":
            yield _FUSED_ATTENTION, search.attention_lines
        elif title == "checkpointing":
            yield _CHECKPOINTING, _block_line(search)
        elif title == "compiling":
            yield "Wrap the model in torch.compile.", search.costliest_lines
        elif title == "freeing what is kept":
            yield "Keep only numbers from it, with .item(), or detach it and move it to the CPU.", [search.growth_line]
        elif title == "offloading":
            yield 'Set "offload_optimizer" in DeepSpeed\'s config.', []
        elif title == "a larger GPU":
            yield f"Run with --on {options['on']}.", []
        else:
            yield _on_more_gpus(tried), []


_PRECISIONS = {
    "tf32": 'Call torch.set_float32_matmul_precision("high").',
    "amp-bf16": 'Run the forward pass under torch.autocast("cuda", torch.bfloat16).',
    "amp-fp16": 'Run the forward pass under torch.autocast("cuda", torch.float16), with a GradScaler.',
}
_FUSED_ATTENTION = "Call scaled_dot_product_attention. A square mask is taken to become is_causal=True."
_CHECKPOINTING = "Run each block through torch.utils.checkpoint."


def _without_waits(title: str, count: float) -> str:
    times = "once a step" if round(count) == 1 else f"{count:,.3g} times a step"
    if title == "no syncs":
        return f"The host waits for the GPU {times}, as at .item(). Keep the values there, and read them seldom."
    if title == "no empty_cache()":
        return f"It runs {times}. Drop it. That also saves allocating again, which is not counted."
    return "Pin the data, copy it with non_blocking=True, and do so a step ahead on a stream of its own."


def _at_batch(tried: Tried) -> str:
    batch = f"Take a batch of {tried.change.options['batch']:,}"
    if "accumulate" in tried.change.options:
        return f"{batch}, and accumulate {num_micro_batches(tried):,} micro-batches for each update."
    return f"{batch}."


def num_micro_batches(tried: Tried) -> int:
    """Of each update. Those in the trace count too, which a prediction with another layout does not state."""
    loop = tried.step.trace.loop
    return tried.step.job.layout.accumulate * (loop.layout.accumulate if loop else 1)


def _on_more_gpus(tried: Tried) -> str:
    options = tried.change.options
    gpus = f"--gpus {options['dp']}" if "dp" in options else ""
    if "shard" not in options:
        return f"Run with {gpus}."
    how = "Use ZeRO stage 3" if options["shard"] == "zero3" else "Shard each block with FSDP"
    if options["shard"] == "fsdp" and tried.step.trace.options.autocast:
        how += " under a 16-bit MixedPrecisionPolicy"
    return f"{how}, and run with {gpus}." if gpus else f"{how}."


def _block_line(search: ScriptAdviceSearch) -> list[str]:
    ops = (op for segment in search.timed for op in segment.ops)
    return next(([op.line] for op in ops if block_of(op.module)), [])


def _data_line(search: ScriptAdviceSearch) -> list[str]:
    ops = (op for segment in search.timed for op in segment.ops)
    return next(([op.line] for op in ops if any(each.batch_axes for each in op.call.outputs)), [])

"""Tracing `generate()`: its phases, and long generations from a few of their steps.

A decode step depends on the context's length and not on how it got there. So a late step is reached by running
`generate()` again on a longer prompt. Steps between two that were traced are derived only if all sizes at the later
one lie on the line that the earlier ones set; if not, more steps between them are traced.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from runcast.sources.tracing.attempt import Attempt, lacks_values, ordinary_tokens
from runcast.sources.tracing.recorder.axes import BATCH, Stamp
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.switching import caches_in, mark_cache
from runcast.sources.tracing.weightless.meta_execution import Weightless
from runcast.sources.workloads.windows import attention_windows
from runcast.sources.workloads.workload import Inputs
from runcast.trace.steps import extended
from runcast.trace.trace import Segment

_WHOLE_TOKENS = 8  # up to here, deriving steps would trace as many as it saves
_FIRST_STEPS = 3
_MOST_PROBES = 16
# With these, what a step does may depend on more than the context's length.
_STATEFUL = (
    *("stopping_criteria", "logits_processor", "assistant_model", "past_key_values", "streamer", "max_time"),
    *("prompt_lookup_num_tokens", "inputs_embeds", "generation_config", "custom_generate", "position_ids"),
)


class _Enough(BaseException):
    """Ends `generate()` early. Not an `Exception`, so that no handler in the model can catch it."""


@dataclass(slots=True)
class _GenerationSteps:
    """Cuts a recording into one segment for each pass through the model."""

    recorder: Recorder
    batch: int
    limit: int | None
    merge: bool
    segments: list[Segment] = field(default_factory=list)
    count: int = 0
    prompt_tokens: int = 0  # of the decoder
    _entered: set[int] = field(default_factory=set)
    _caches: list[Any] = field(default_factory=list)
    _awaits_input: bool = False

    def on_enter(self, module: nn.Module, path: str, args: tuple[Any, ...]) -> None:
        recorder = self.recorder
        if not recorder.modules.stack:
            self._awaits_input = True
            if path.rpartition(".")[2] == "encoder":
                recorder.phase = "encode"
                return
            if id(module) in self._entered:
                self.cut()
                if self.count == self.limit:
                    raise _Enough
            self._entered.add(id(module))
            recorder.phase = "decode" if self.count else "prefill"
        if self._awaits_input and isinstance(module, nn.Embedding | nn.Conv1d) and args:
            self._awaits_input = False
            self._stamp(args[0])

    def _stamp(self, first: torch.Tensor) -> None:
        """`generate()` makes a decoder's first tokens from nothing, and gathers audio request by request."""
        if first.ndim > 1 and len(first) % self.batch == 0:
            if self.recorder.phase == "prefill":
                self.prompt_tokens = self.prompt_tokens or first.shape[1]
            block = self.recorder.storages.find(first)
            block.stamps = block.stamps or (Stamp(BATCH, first.stride(0) * len(first) // self.batch, self.batch),)

    def on_return(self, output: Any) -> None:
        self._caches = caches_in(output)
        mark_cache(self.recorder, self._caches)
        self.recorder.phase = "decode" if self.count else "prefill"

    def cut(self) -> None:
        mark_cache(self.recorder, self._caches)  # beam search has reordered them since
        segment = self.recorder.segment()
        longer = extended(self.segments[-1], segment) if self.merge and self.count > 1 else None
        if longer:
            self.segments[-1] = longer
        else:
            self.segments.append(segment)
        self.count += 1
        self._entered.clear()
        self.recorder.start_segment()


def _run(attempt: Attempt, inputs: Inputs, *, limit: int | None = None, merge: bool = False) -> _GenerationSteps:
    with attempt.running(inputs) as (recorder, (args, kwargs)):
        steps = _GenerationSteps(recorder, attempt.workload.options.batch or 1, limit, merge)
        recorder.phase = "prefill"
        recorder.modules.on_enter, recorder.modules.on_return = steps.on_enter, steps.on_return
        if isinstance(recorder.execute, Weightless):
            recorder.execute.tokens = ordinary_tokens(attempt.module, inputs[1])
        with suppress(_Enough), attempt.precision():
            result = attempt.module.generate(*args, **kwargs)  # type: ignore[operator]
            steps.cut()
            del result
    steps._caches = []
    return steps


def trace_generation(attempt: Attempt) -> tuple[Recorder, list[Segment]]:
    workload = attempt.workload
    inputs, tokens = (workload.args, dict(workload.kwargs)), workload.options.new_tokens or 0
    is_transformers = hasattr(attempt.module, "generation_config") and "max_new_tokens" in inputs[1]
    stateful = any(inputs[1].get(name) is not None for name in _STATEFUL)
    if attempt.weight_free and tokens > _WHOLE_TOKENS and is_transformers and not stateful:
        compresses = _compresses_cache(attempt.module)
        head = _run(attempt, inputs, limit=1 if compresses else 1 + _FIRST_STEPS)
        # A model may refuse the longer prompt in any way. Then every step is traced, and a real fault shows again.
        with suppress(Exception):
            if segments := (_sampled if compresses else _derived)(attempt, inputs, head, tokens):
                return head.recorder, segments
    whole = _run(attempt, inputs, merge=True)
    return whole.recorder, whole.segments


def _compresses_cache(module: nn.Module) -> bool:
    sparse = (window.sparsity for window in attention_windows(module).values() if window.sparsity)
    return any(max(each.compression, each.index_compression) > 1 for each in sparse)


def _sampled(attempt: Attempt, inputs: Inputs, head: _GenerationSteps, tokens: int) -> list[Segment]:
    """A compressed cache grows every few tokens, so no line goes through the steps. The middle one is their mean."""

    def traced(step: int, limit: int | None) -> Segment:
        batch, skipped = attempt.workload.options.batch, step - 2  # the step after a prefill is unlike the others
        longer = _with_longer_prompt(attempt.module, inputs, skipped, head.prompt_tokens, batch)
        return _run(attempt, longer, limit=limit).segments[2]

    segments = [head.segments[0], replace(traced(tokens // 2, 3), steps=tokens - 2), traced(tokens - 1, None)]
    attempt.notes[f"2 of {tokens - 1} decode steps were traced. The middle one stands for all but the last."] = None
    return segments


def _derived(attempt: Attempt, inputs: Inputs, head: _GenerationSteps, tokens: int) -> list[Segment] | None:
    traced = dict(enumerate(head.segments))  # by step; step 0 is the prefill
    if len(traced) <= _FIRST_STEPS or any(op.phase == "encode" for segment in head.segments[1:] for op in segment.ops):
        return None
    warm_up = 0 if extended(traced[1], traced[2]) else 1  # the steps after a prefill that are unlike the others

    def probe(first: int, last: int) -> None:
        skipped = first - 1 - warm_up
        longer = _with_longer_prompt(
            attempt.module, inputs, skipped, head.prompt_tokens, attempt.workload.options.batch
        )
        ends = last == tokens - 1
        segments = _run(attempt, longer, limit=None if ends else last - skipped + 1).segments[1 + warm_up :]
        traced.update(zip(range(first, last + 1), segments, strict=True))

    probe(tokens - 2, tokens - 1)
    bends = [window - head.prompt_tokens for window in _windows(attempt.module)]
    segments, step, probes = [traced[0], traced[1]], 1, 1
    while step < tokens - 1:
        following = min(later for later in traced if later > step)
        longer = extended(segments[-1], traced[following], following - step)
        if longer or following == step + 1:
            if longer:
                segments[-1] = longer
            else:
                segments.append(traced[following])
            step = following
            continue
        if (probes := probes + 1) > _MOST_PROBES:
            return None
        middle = next((bend for bend in bends if step - 1 <= bend <= following), (step + following) // 2)
        middle = step if segments[-1].steps == 1 else middle
        probe(max(middle - 1, step + 1), min(max(middle + 2, step + 1), following - 1))
    note = f"{len(traced) - 1} of {tokens - 1} decode steps were traced. The others lie in line with them."
    attempt.notes[note] = None
    return segments


def _windows(module: nn.Module) -> list[int]:
    config = getattr(module, "config", None)
    parts = (config, getattr(config, "text_config", None), getattr(config, "decoder", None))
    places = [getattr(part, "__dict__", {}) for part in parts]
    sizes = (place.get(name) for place in places for name in ("sliding_window", "attention_chunk_size"))
    return sorted({size for size in sizes if isinstance(size, int)})


def _with_longer_prompt(module: nn.Module, inputs: Inputs, more: int, prompt_tokens: int, batch: int | None) -> Inputs:
    """The inputs under which `generate()` starts where it would be after `more` tokens."""
    args, kwargs = inputs[0], dict(inputs[1])
    token = ordinary_tokens(module, kwargs)[0]

    def longer(tensor: torch.Tensor, value: int) -> torch.Tensor:
        if lacks_values(tensor):
            return torch.empty(len(tensor), tensor.shape[1] + more, dtype=tensor.dtype, device="meta")
        return torch.cat([tensor, tensor.new_full((len(tensor), more), value)], 1)

    fills = {"input_ids": token, "inputs": token, "attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}
    if getattr(module.config, "is_encoder_decoder", False):
        fills = {"decoder_input_ids": token, "decoder_attention_mask": 1}
        settings: Any = module.generation_config
        starts = (kwargs.get("decoder_start_token_id"), settings.decoder_start_token_id, settings.bos_token_id)
        start = next(each for each in starts if each is not None)
        kwargs.setdefault("decoder_input_ids", torch.full((batch or 1, prompt_tokens), start))
    elif args:
        args = (longer(args[0], token), *args[1:])
    kwargs |= {name: longer(kwargs[name], value) for name, value in fills.items() if kwargs.get(name) is not None}
    kwargs["max_new_tokens"] -= more
    if kwargs.get("min_new_tokens"):
        kwargs["min_new_tokens"] = max(kwargs["min_new_tokens"] - more, 0)
    return args, kwargs

"""transformers' `generate()` before any training: it returns at once, and is traced only if no training follows."""

from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from runcast.sources.emulation.cuda.places import GPU, place_of
from runcast.sources.emulation.patching import around, on_import
from runcast.sources.emulation.steps.models import formats_of
from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.tracing.attempt import ordinary_tokens
from runcast.sources.workloads.tensors import map_tensors
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

_MOST_CALLS = 24
_DEFAULT_NEW_TOKENS = 20


class _GenerateCall(NamedTuple):
    tokens: int  # in all of its sequences, when it ends
    new_tokens: int
    model: Any
    kwargs: dict[str, Any]
    dtype: str | None


class Generations:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.requests: list[_GenerateCall] = []

        @on_import("transformers.generation.utils")
        def divert(module: Any) -> None:
            around(module.GenerationMixin, "generate")(self._generate)

    def _generate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        watch, given = self._watch, kwargs.get("generation_config") or model.generation_config

        def setting(name: str) -> Any:
            return kwargs.get(name) or getattr(given, name, None)

        prompt: Any = args[0] if len(args) == 1 else kwargs.get("input_ids", kwargs.get("inputs"))
        plain = isinstance(prompt, torch.Tensor) and not prompt.is_floating_point() and place_of(prompt) == GPU
        if watch.pass_ends or watch.closed or not plain or setting("return_dict_in_generate"):
            start = watch.recorder.position()
            with patch.object(watch.recorder.execute, "tokens", ordinary_tokens(model, kwargs)):
                result = original(model, *args, **kwargs)
            watch.generations.append(range(start, watch.recorder.position()))
            return result
        kept = prompt[:, :1] if model.config.is_encoder_decoder else prompt
        new = setting("max_new_tokens") or max((setting("max_length") or 0) - kept.shape[1], 0) or _DEFAULT_NEW_TOKENS
        inputs = {key: value for key, value in kwargs.items() if key not in ("inputs", "streamer", "max_length")}
        inputs |= {"input_ids": prompt, "max_new_tokens": new, "min_new_tokens": new}
        inputs = map_tensors(lambda each: each.cpu(), inputs)
        casts = torch.is_autocast_enabled("cpu") and model.dtype == torch.float32
        dtype = f"amp-{'bf16' if torch.get_autocast_dtype('cpu') == torch.bfloat16 else 'fp16'}" if casts else None
        self.requests.append(_GenerateCall(len(prompt) * (prompt.shape[1] + new), new, model, inputs, dtype))
        if len(self.requests) == _MOST_CALLS and not watch.optimizers and not watch.may_train():
            watch.finish("enough")
        kept = kept.repeat_interleave(setting("num_return_sequences") or 1, dim=0)
        tokens = kept.new_full((len(kept), new), ordinary_tokens(model, kwargs)[0])
        if (streamer := kwargs.get("streamer")) is not None:
            streamer.put(kept.cpu())
            streamer.put(tokens.cpu())
            streamer.end()
        return torch.cat([kept, tokens], dim=1)

    def trace(self) -> Trace:
        """The trace of the largest call of generate(). The script's own recording must have been closed."""
        from runcast.sources.tracing.workload_trace import trace_workload
        from runcast.sources.workloads.loading import load_workload

        request = max(self.requests, key=lambda each: each.tokens)
        if "flash" in str(getattr(request.model.config, "_attn_implementation", "")):
            request.model.set_attn_implementation("sdpa")  # whose shapes grow evenly, so most steps need no tracing
            self._watch.gpu.note("In generate(), flash-attn is priced as torch's fused attention, padding included.")
        options = Options(mode="generate", new_tokens=request.new_tokens, dtype=request.dtype)
        workload = load_workload(request.model, (), request.kwargs, options=options)
        if formats := formats_of(request.model, ""):
            options = replace(workload.options, quantize=next(iter(formats.values())))
            workload = replace(workload, formats=formats, options=options, checkpoint=self._watch.recorder.checkpoint)
        trace = trace_workload(workload, weight_free=True)
        which = f"the largest of its {len(self.requests)} calls" if len(self.requests) > 1 else "its call"
        note = f"The script trains nothing, so a step is {which} of generate(), run to its limit."
        return replace(trace, notes=tuple(dict.fromkeys((note, *trace.notes, *self._watch.recorder.notes))))

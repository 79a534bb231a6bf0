"""The answers about a local engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.local.memory_use import MemoryUse


@dataclass(frozen=True, kw_only=True)
class LocalPrediction(Prediction):
    """A generation under llama.cpp or MLX. Speeds are those of all the sequences together, as llama-bench gives them.

    Where it does not fit, they are those of a machine with enough memory.
    """

    model: str = ""
    quantize: str | None = None
    file_bytes: int | None = None
    params: int | None = None  # in its file
    depth: int = 0  # the tokens of each sequence: cached before the prompt, in the prompt, and generated
    prompt_tokens: int = 0
    new_tokens: int = 0

    prompt_tokens_per_second: float | None = None
    low_prompt_tokens_per_second: float | None = None  # the 80% interval
    high_prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None
    low_output_tokens_per_second: float | None = None
    high_output_tokens_per_second: float | None = None
    token_seconds: Mapping[str, float] = field(default_factory=dict)  # of a generated token, by the model's parts

    buffers: tuple[MemoryUse, ...] = ()  # of each GPU, and then of the host
    backend: str | None = None
    host: str | None = None  # the CPU, where a separate GPU leaves work to it
    layers: int | None = None  # with the output layer, as llama.cpp counts them
    n_gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    gpus: int | None = None
    threads: int | None = None
    ctx_size: int | None = None  # of each sequence
    ubatch_size: int | None = None
    cache_type: str | None = None
    command: str | None = None  # that starts it so
    command_notes: tuple[str, ...] = ()

    misses: tuple[str, ...] = ()  # in a plan: the limits that it does not meet
    full_output_tokens_per_second: float | None = None  # of a plan's choice, at the end of its context


@dataclass(frozen=True, kw_only=True)
class LocalPlan:
    """The best way to run one model on each machine or, without a model, to run each preset."""

    best: LocalPrediction | None  # the first of `choices`; None if nothing fits and meets the limits
    choices: tuple[LocalPrediction, ...]  # one for each machine and model that has any, the best first
    candidates: tuple[LocalPrediction, ...]  # each quantisation that was tried, in its best setup
    limits: tuple[str, ...]  # in words
    reason: str = ""  # why nothing meets them
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        return {
            "best": self.best and self.best.to_dict(),
            "choices": [each.to_dict() for each in self.choices],
            "candidates": [each.to_dict() for each in self.candidates],
            "limits": list(self.limits),
            "reason": self.reason,
            "notes": list(self.notes),
        }

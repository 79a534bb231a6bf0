"""The limits of a plan for a local engine. Speeds are judged by the slow end of their interval."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import take
from runcast.base.units import format_apart, format_bytes, format_count, format_seconds
from runcast.jobs.local.result import LocalPrediction
from runcast.jobs.planning.limits import Limits

LOCAL_LIMITS = (
    *("min_throughput", "max_decode_step_seconds", "max_prefill_seconds"),
    *("max_latency_seconds", "max_memory_bytes"),
)
READING_TOKENS_PER_SECOND = 10  # a little faster than people read


@dataclass(frozen=True)
class LocalLimits:
    asked: Limits
    wants_reading_speed: bool = False  # no speed was asked for, and a choice should still not be needlessly slow

    @staticmethod
    def of(given: Mapping[str, Any], *, usual_speed: bool = True) -> "LocalLimits":
        if others := [name for name in given if name not in LOCAL_LIMITS]:
            raise RuncastError(f"a plan for llama.cpp or MLX takes no {others[0]}. Leave it out.")
        asked = take(Limits, dict(given))
        has_speed = bool(asked.min_throughput or asked.max_decode_step_seconds or asked.max_latency_seconds)
        return LocalLimits(asked, usual_speed and not has_speed)

    def as_asked(self) -> "LocalLimits":
        return LocalLimits(self.asked)

    def for_generation(self) -> "LocalLimits":
        """Without the limits that a prompt's time counts in."""
        return replace(self, asked=replace(self.asked, max_prefill_seconds=None, max_latency_seconds=None))

    def words(self) -> list[str]:
        stated = [words.replace("throughput", "tokens/s") for words in self.asked.words()[:-1]]
        return [*stated, *([f"{READING_TOKENS_PER_SECOND} tokens/s if possible"] if self.wants_reading_speed else [])]

    def misses(self, prediction: LocalPrediction) -> tuple[str, ...]:
        if prediction.error:
            return ("does not run",)
        if not prediction.fits:
            return ("does not fit",)
        return tuple(self._misses(prediction))

    def _misses(self, prediction: LocalPrediction) -> Iterator[str]:
        asked, sequences = self.asked, prediction.batch or 1
        least_rate = max(
            asked.min_throughput or 0,
            sequences / asked.max_decode_step_seconds if asked.max_decode_step_seconds else 0,
            sequences * READING_TOKENS_PER_SECOND if self.wants_reading_speed else 0,
        )
        if (prediction.low_output_tokens_per_second or 0) < least_rate:
            yield "may be too slow"
        if asked.max_prefill_seconds and _latest_first_token(prediction) > asked.max_prefill_seconds:
            yield "late first token"
        if asked.max_latency_seconds and (prediction.high_seconds or 0) > asked.max_latency_seconds:
            yield "late answer"
        if asked.max_memory_bytes and (prediction.peak_memory_bytes or 0) > asked.max_memory_bytes:
            yield "too large"

    def why_none(self, candidates: Sequence[LocalPrediction]) -> str:
        ran = [each for each in candidates if not each.error]
        if fitting := [each for each in ran if each.fits]:
            fastest = max(fitting, key=lambda each: each.output_tokens_per_second or 0)
            rate = _against(format_count, fastest.low_output_tokens_per_second or 0, self.asked.min_throughput)
            first_token = _against(format_seconds, _latest_first_token(fastest), self.asked.max_prefill_seconds)
            memory = _against(format_bytes, fastest.peak_memory_bytes or 0, self.asked.max_memory_bytes)
            return (
                f"Nothing meets the limits: the fastest that fits is {fastest.model} in {fastest.quantize} on "
                f"{fastest.device}, which takes {memory}, may generate as few as {rate} tokens/s, and may need "
                f"{first_token} for the first."
            )
        smallest = min(ran, key=lambda each: sum(use.total_bytes - use.available_bytes for use in each.buffers))
        full = next(use for use in smallest.buffers if not use.fits)
        needed, free = format_apart(format_bytes, full.total_bytes, full.available_bytes)
        return (
            f"Nothing fits: even {smallest.model} in {smallest.quantize} needs {needed} of the {full.memory}'s memory "
            f"on {smallest.device}, where {free} is free."
        )

    def notes_on(self, choices: Sequence[LocalPrediction]) -> Iterator[str]:
        for choice in choices:
            if self.misses(choice):
                yield f"On {choice.device}, no quantisation is sure to reach {READING_TOKENS_PER_SECOND} tokens/s."


def _against(show: Callable[..., str], value: float, limit: float | None) -> str:
    """The value, with enough digits to differ from its limit."""
    return format_apart(show, value, limit or value)[0]


def _latest_first_token(prediction: LocalPrediction) -> float:
    return (prediction.batch or 1) * prediction.prompt_tokens / (prediction.low_prompt_tokens_per_second or 1)

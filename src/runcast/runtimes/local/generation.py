"""The steps of a local engine's generation."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from runcast.runtimes.step_shape import MODEL_PARTS, Decodes, Prefills, StepShape

USUAL_PROMPT_TOKENS, USUAL_NEW_TOKENS = 512, 128  # llama-bench's

_SAMPLES = 4  # of a phase's steps. Their time grows in a line with the context, but for the edge of a window
_WITHOUT_LOGITS = tuple(part for part in MODEL_PARTS if part != "logits")


class Generation(NamedTuple):
    """The lengths are those of each sequence."""

    sequences: int
    depth: int  # cached before the prompt
    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.depth + self.prompt_tokens + self.new_tokens

    @property
    def decode_steps(self) -> int:
        """The prompt's last step gives the first token. A single token is still timed as one step."""
        return max(self.new_tokens - 1, 1)


def generation_shapes(generation: Generation, ubatch_size: int, stages: int) -> tuple[StepShape, ...]:
    """With several `stages`, each GPU works on another step of a prompt at the same time."""
    sequences, depth, prompt_tokens, _ = generation
    chunk = max(ubatch_size // sequences, 1)
    steps = ceil(prompt_tokens / chunk)
    overlapped = (steps + stages - 1) / (steps * stages)
    shapes = [
        StepShape(
            prefills=(Prefills(sequences, chunk, depth + round(step * chunk)),),
            parts=_WITHOUT_LOGITS,
            repeats=repeats * overlapped,
        )
        for step, repeats in _samples(steps - 1)
    ]
    done = (steps - 1) * chunk
    shapes.append(StepShape(prefills=(Prefills(sequences, prompt_tokens - done, depth + done),), repeats=overlapped))
    shapes += (
        StepShape(decodes=(Decodes(sequences, depth + prompt_tokens + 1 + round(step)),), repeats=repeats)
        for step, repeats in _samples(generation.decode_steps)
    )
    return tuple(shapes)


def _samples(steps: int) -> Iterator[tuple[float, float]]:
    """The middles of equal stretches of the steps, each with the number that it stands for."""
    count = min(steps, _SAMPLES)
    for number in range(count):
        yield (number + 0.5) * steps / count - 0.5, steps / count

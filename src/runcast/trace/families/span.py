"""The sizes for which a template holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from runcast.trace.families.sizes import Size
from runcast.trace.workload_options import Options


class SizeSpan(NamedTuple):
    """Both ends were traced. A model changes course at a threshold of its lengths or of its tokens, if at all, so
    one that runs the same ops at both ends runs them in between.
    """

    least: Size
    most: Size

    @staticmethod
    def of(ends: Sequence[Sequence[int]]) -> "SizeSpan":
        return SizeSpan(Size(*ends[0]), Size(*ends[1]))

    def covers(self, size: Size) -> bool:
        """A batch may pass the largest that was traced, as long as its tokens do not."""
        least, most = self
        if not (least.seq <= size.seq <= most.seq and least.new_tokens <= size.new_tokens <= most.new_tokens):
            return False
        if least.batch == most.batch:
            return size.batch == least.batch
        within_tokens = all(own <= limit for own, limit in zip(_tokens(size), _tokens(most), strict=True))
        return size.batch >= least.batch and within_tokens


def _tokens(size: Size) -> tuple[int, int]:
    """In all the prompts, and in all the contexts."""
    return size.batch * max(size.seq, 1), size.batch * max(size.seq + size.new_tokens, 1)


def without_size(workload: Options) -> Options:
    """What the members of a family have in common."""
    return replace(workload, batch=None, seq=None, new_tokens=None)


def size_of(workload: Options, default: Size = Size(1)) -> Size | None:  # noqa: B008
    """None for a list of lengths."""
    if isinstance(workload.seq, tuple):
        return None
    return Size(workload.batch or default.batch, workload.seq or default.seq, workload.new_tokens or default.new_tokens)


def with_size(workload: Options, size: Size) -> Options:
    return replace(workload, batch=size.batch, seq=size.seq or None, new_tokens=size.new_tokens or None)

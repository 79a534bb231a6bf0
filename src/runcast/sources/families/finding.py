"""Finding the spans of sizes over which a model runs the same ops, by tracing their ends and one size between."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from math import isqrt
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.trace.experts import idle_parameters
from runcast.trace.families.sizes import Size
from runcast.trace.families.span import SizeSpan, size_of, with_size
from runcast.trace.families.template import Document, NoTemplate, Template, have_same_structure, template_of
from runcast.trace.trace import Trace
from runcast.trace.trace_writing import trace_document
from runcast.trace.workload_options import Options

# A prime, while the longest is round. So a model that pads to a multiple runs other ops at one of the two.
_SHORTEST = 17
_COMMON_LENGTHS = (512, 1024, 2048, 4096, 8192)
_FEWEST_NEW_TOKENS = 9  # up to 8, every step is traced
_SHORT = 128  # a stretch of lengths that ends below this is seldom asked for
_FEW_SAMPLES = 4
_MOST_SAMPLES = 1031  # a prime, since the tracer could take 1,024 channels for a batch of that size


class _Reach(NamedTuple):
    """The largest size that is traced."""

    seq: int
    tokens: int


_DENSE = _Reach(2**17, 2**20)
_WITH_EXPERTS = _Reach(2**15, 2**18)  # a router's choices are real values, so tracing them takes time for each token


class Member(NamedTuple):
    span: SizeSpan
    template: Template


def may_have_family(resolved: Options) -> bool:
    """Whether a span could hold it."""
    if (size := size_of(resolved)) is None:
        return False
    return not (0 < size.seq < _SHORTEST or 0 < size.new_tokens < _FEWEST_NEW_TOKENS)


class FamilyFinder:
    def __init__(self, trace: Callable[[Options], Trace], workload: Options, known: Trace) -> None:
        """`known` is the trace of `workload`."""
        self._trace, self._workload = trace, workload
        self._size = size = size_of(known.options) or Size(1)
        self._limit = known.max_context or max(size.seq + size.new_tokens, _COMMON_LENGTHS[0])
        self._bends = _bends(known)
        self._reach = _WITH_EXPERTS if idle_parameters(known) else _DENSE
        self._documents: dict[Size, Document | None] = {size: trace_document(known)}

    def known_member(self) -> Member:
        """It spans the known size alone."""
        document = self._documents[self._size]
        assert document is not None
        return Member(SizeSpan(self._size, self._size), template_of([document], [self._size]))

    def near_known(self) -> list[Member]:
        """At most two spans, of one sample and of more, with the lengths that no window parts from the known one."""
        lengths = next(each for each in self._stretches() if each[-1] >= self._size.seq)
        members = []
        for is_batch in sorted((False, True), key=lambda each: each != (self._size.batch > 1)):
            span = self._span(lengths[0], lengths[-1], self._reach.tokens if is_batch else 0)
            if (member := self._member(span)) is None:
                break
            members.append(member)
        return members

    def every_member(self) -> list[Member]:
        """Where a model changes course more often than its windows tell, this takes many traces."""
        members: list[Member] = []
        for lengths in self._stretches():
            if lengths[-1] < _SHORT and self._size.seq not in lengths:
                continue
            singles = list(self._members(lengths, 0))
            members += singles
            if not singles:
                continue
            # Where it changes course with its tokens, a large batch would only find that again, and slowly.
            batched = None if _differ_in_ops(singles) else next(self._members(lengths, self._reach.tokens), None)
            shorter = [each for each in lengths if each <= singles[0].span.most.seq]
            if batched := batched or next(self._members(shorter, _FEW_SAMPLES), None):
                members.append(batched)
        return members

    def _stretches(self) -> list[list[int]]:
        """The lengths that a span may end at, in a list for each stretch between two windows."""
        if not self._size.seq:
            return [[0]]
        longest = min(self._limit, self._reach.seq)
        lengths = {_SHORTEST, *_COMMON_LENGTHS, longest}
        lengths |= {length for bend in self._bends for length in (bend // 2, bend - 1, bend, bend + 1)}
        lengths = {each for each in lengths if _SHORTEST <= each <= longest} | {self._size.seq}
        stretches: dict[tuple[int, bool, bool], list[int]] = {}
        for length in sorted(lengths):
            place = bisect_left(self._bends, length), length in self._bends, length < _SHORTEST
            stretches.setdefault(place, []).append(length)
        return list(stretches.values())

    def _members(self, lengths: Sequence[int], most_tokens: int) -> Iterator[Member]:
        while lengths:
            count, member = self._longest(lengths, most_tokens)
            if member is None:
                return
            yield member
            lengths = lengths[count:]
            if lengths and lengths[0] > _COMMON_LENGTHS[-1]:
                return

    def _longest(self, lengths: Sequence[int], most_tokens: int) -> tuple[int, Member | None]:
        """The member that starts at the first of the lengths and spans the most of them, and how many it spans."""
        enough, too_many, found = 0, len(lengths) + 1, None
        count = len(lengths)
        while too_many - enough > 1:
            if member := self._member(self._span(lengths[0], lengths[count - 1], most_tokens)):
                enough, found = count, member
            else:
                too_many = count
            count = (enough + too_many) // 2
        return enough, found

    def _span(self, shortest: int, longest: int, most_tokens: int) -> SizeSpan:
        """With no `most_tokens`, it is of one sample."""
        new_tokens = (0, 0)
        if self._size.new_tokens:
            # Its contexts stay on their side of each window, and within the model's limit.
            room = min([self._limit, *(bend - 1 for bend in self._bends if bend > longest)])
            new_tokens = _FEWEST_NEW_TOKENS, min(max(longest // 4, 256), room // 4)
            longest = min(longest, room - new_tokens[1])
            shortest = min(shortest, longest)
        batches = (2, max(_FEW_SAMPLES, min(most_tokens // max(longest, 1), _MOST_SAMPLES))) if most_tokens else (1, 1)
        return SizeSpan(Size(batches[0], shortest, new_tokens[0]), Size(batches[1], longest, new_tokens[1]))

    def _member(self, span: SizeSpan) -> Member | None:
        # The largest comes last. A model that loops over its tokens shows that before, and would take hours there.
        sizes = list(dict.fromkeys((span.least, self._between(span), span.most)))
        documents: list[Document] = []
        for size in sizes:
            document = self._document(size)
            if document is None or (documents and not have_same_structure(documents[0], document)):
                return None
            documents.append(document)
        try:
            return Member(span, template_of(documents, sizes))
        except NoTemplate:
            return None

    def _between(self, span: SizeSpan) -> Size:
        """It is unlike both ends in each of its parts, and far enough from the smaller to show a loop over chunks."""
        middle = Size(*(min(high, isqrt(low * high) | 1) for low, high in zip(*span, strict=True)))
        parts = zip(self._size, middle, span.most, strict=True)
        is_known_as_good = all(least <= own < most or least == own == most for own, least, most in parts)
        return self._size if is_known_as_good else middle

    def _document(self, size: Size) -> Document | None:
        if size not in self._documents:
            try:
                self._documents[size] = trace_document(self._trace(with_size(self._workload, size)))
            except RuncastError:
                self._documents[size] = None
        return self._documents[size]


def _differ_in_ops(members: Sequence[Member]) -> bool:
    """In their number. That one has the segments of a larger batch too, and another has not, is no difference."""
    for part in ("segments", "probe"):
        if len({len(each.template[part][0]["ops"]["call"]) for each in members if each.template[part]}) > 1:
            return True
    return False


def _bends(trace: Trace) -> list[int]:
    """The lengths at which an attention layer stops reading every key."""
    windows = trace.windows.values()
    lengths = {each.tokens for each in windows} | {each.sparsity.selected for each in windows if each.sparsity}
    return sorted(each for each in lengths if _SHORTEST < each < (trace.max_context or each + 1))

"""Cutting the recording of a loop into its steps, and setting evaluation aside."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from runcast.sources.tracing.recorder.storages import Allocation
from runcast.trace.counting import work_of
from runcast.trace.selecting import downstream, upstream
from runcast.trace.trace import Segment

_LEARNING = ("backward", "optimizer")


class TokenIds(NamedTuple):
    """A tensor of token ids."""

    block: Allocation | None
    offset: int
    tokens: int


@dataclass(slots=True)
class ModelCall:
    """A call of a module that no other module made."""

    path: str
    start: int
    end: int = 0
    input: Allocation | None = None  # the first tensor that it or a module inside it was given
    offset: int = 0  # of that tensor in its memory
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None  # under autocast
    outputs: list[Allocation] = field(default_factory=list)
    is_training: bool = True  # the module's mode
    has_weights: bool = True  # a metric has none, and is no evaluation
    learns: bool = False  # a gradient can flow back through its outputs
    texts: list[TokenIds] = field(default_factory=list)  # all that its embeddings looked up

    @property
    def first_text(self) -> TokenIds:
        return TokenIds(self.input, self.offset, (self.batch or 0) * (self.seq or 0))


class Update(NamedTuple):
    end: int  # the position after its last op
    optimizer: Hashable


class FoundStep(NamedTuple):
    positions: list[int]
    batches: list[ModelCall]  # one call for each batch of samples that it took
    num_micro_batches: int
    evaluations: int  # the model calls among its ops that were left out
    other_tokens: int = 0  # of its inputs beside those batches, such as a second tower's or a decoder's
    # Where micro-batches were skipped: by the last op of each backward pass, in order, how many it stands for.
    repeats: Mapping[int, int] = {}

    def times(self, position: int) -> int:
        """How often the op at this position counts, if it is a part of a backward pass or of what leads to one."""
        return next((times for end, times in self.repeats.items() if end >= position), 1)

    @property
    def tokens(self) -> int:
        return sum(call.first_text.tokens for call in self.batches) + self.other_tokens


def cycle_ends(updates: Sequence[Update]) -> list[int]:
    """Where each step ends. With several optimizers, that is after the one that runs least often, and last."""
    ends: list[int] = []
    for phase in _phases(updates):
        counts = Counter(update.optimizer for update in phase)
        rarest = min(reversed(counts), key=counts.__getitem__, default=None)
        ends += [update.end for update in phase if update.optimizer == rarest]
    return ends


def _phases(updates: Sequence[Update]) -> Iterator[Sequence[Update]]:
    """A script may put its optimizers away for new ones, after a warm-up or when it unfreezes layers."""
    last_use = {update.optimizer: at for at, update in enumerate(updates)}
    start = in_use_until = 0
    for at, update in enumerate(updates):
        if at > in_use_until:
            phase = updates[start:at]
            repeated = len({each.optimizer for each in phase}) < len(phase)
            if repeated or last_use[update.optimizer] > at:
                yield phase
                start = at
        in_use_until = max(in_use_until, last_use[update.optimizer])
    yield updates[start:]


def find_steps(segment: Segment, calls: Sequence[ModelCall], updates: Sequence[Update]) -> list[FoundStep]:
    """Steps end at optimizer calls, or else at updates that were written by hand, or else before a new batch."""
    backward = _backward_passes(segment, range(len(segment.ops)))
    ends = (cycle_ends(updates) or updates_by_hand(segment)) if updates or backward else new_batches(segment, calls)
    # What follows the last update belongs to its step, unless it begins another that was not finished.
    if not ends or not (updates or backward):
        ends.append(len(segment.ops))
    elif not backward or backward[-1].start < ends[-1]:
        ends[-1] = len(segment.ops)
    return [step_in(segment, range(start, end), calls, updates) for start, end in pairwise([0, *ends]) if end > start]


def _backward_passes(segment: Segment, span: range) -> list[range]:
    runs = (list(run) for backward, run in groupby(span, lambda at: segment.ops[at].phase == "backward") if backward)
    return [range(run[0], run[-1] + 1) for run in runs]


def updates_by_hand(segment: Segment, *, unfinished: bool = False) -> list[int]:
    """Weights have changed if a forward pass computes with what the backward pass before it yielded."""
    ends: list[int] = []
    backward = _backward_passes(segment, range(len(segment.ops)))
    for done, following in zip(backward, [*(each.start for each in backward[1:]), len(segment.ops)], strict=False):
        after = range(done.stop, following)
        changed = downstream(segment, range(done.start, following), done, through_weights=True)
        products = [at for at in after if segment.ops[at].module or work_of(segment.ops[at].call).macs]
        if changed.intersection(products) or (ends and following == len(segment.ops) and not unfinished):
            ends.append(1 + max(at for at in changed if at < min(products, default=following)))
    return ends


def new_batches(segment: Segment, calls: Sequence[ModelCall]) -> list[int]:
    ends, called = [], set[str]()
    for call in _fresh(segment, range(len(segment.ops)), calls):
        if call.path in called:
            ends.append(call.start)
            called.clear()
        called.add(call.path)
    return ends


def _fresh(segment: Segment, span: range, calls: Sequence[ModelCall]) -> list[ModelCall]:
    """The calls whose input does not come from an earlier one's output, as a generated image or token does."""
    fresh, derived, at = [], set[int](), span.start
    for call in calls:
        for op in segment.ops[at : call.start]:
            if not derived.isdisjoint(op.reads):
                derived.update(op.writes)
        if call.input is None or call.input.index not in derived:
            fresh.append(call)
        derived.update(block.index for block in call.outputs if block.role != "weight")
        at = call.end
    return fresh


def step_in(segment: Segment, span: range, every_call: Sequence[ModelCall], updates: Sequence[Update]) -> FoundStep:
    optimizers_alternate = len({update.optimizer for update in updates if update.end - 1 in span}) > 1
    calls = [call for call in every_call if call.start in span]
    backward = _backward_passes(segment, span)
    idle, left_out = [], set[int]()
    if backward:  # a call that no gradient depends on is evaluation. A teacher's or a frozen encoder's is not
        needed = upstream(segment, span, (at for at in span if segment.ops[at].phase in _LEARNING))
        idle = [call for call in calls if call.has_weights and needed.isdisjoint(range(call.start, call.end))]
        seeds = [at for call in idle for at in range(call.start, call.end)]
        left_out = upstream(segment, span, downstream(segment, span, seeds)) - needed
        calls = [call for call in calls if not needed.isdisjoint(range(call.start, call.end))]
    batches: dict[str, dict[int, ModelCall]] = {}
    texts: set[tuple[int, TokenIds]] = set()

    def micro_batch_of(call: ModelCall) -> int:
        return sum(each.start < call.start for each in backward)

    for call in _fresh(segment, span, calls):  # two views of a batch that share a backward pass are one batch
        batches.setdefault(call.path, {}).setdefault(micro_batch_of(call), call)
        if call.learns or not backward:
            texts.update((micro_batch_of(call), text) for text in _texts(segment, call))
    # Where optimizers take turns, the model that is fed most often is fed noise, as a GAN's generator is.
    fewest = min(map(len, batches.values()), default=0)
    fed = (list(each.values()) for each in batches.values() if len(each) == fewest or not optimizers_alternate)
    taken = max(fed, key=_amount, default=[])
    texts -= {(micro_batch_of(call), call.first_text) for call in taken}
    other_tokens = sum(text.tokens for _, text in texts)
    return FoundStep([at for at in span if at not in left_out], taken, max(len(taken), 1), len(idle), other_tokens)


def _texts(segment: Segment, call: ModelCall) -> list[TokenIds]:
    """Ids that the model makes from its first input, by shifting or hashing it, are no further tokens."""
    if call.input is None or not call.seq:
        return call.texts
    derived = {call.input.index}
    for op in segment.ops[call.start : call.end]:
        if not derived.isdisjoint(op.reads):
            derived.update(op.writes)
    return [call.first_text, *(text for text in call.texts if text.block and text.block.index not in derived)]


def _amount(calls: Sequence[ModelCall]) -> tuple[int, int]:
    return sum(call.batch or 0 for call in calls), sum(call.seq or 0 for call in calls)

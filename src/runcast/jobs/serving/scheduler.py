"""Continuous batching, as vLLM does it.

Each step gives every decoding request its token, spends the rest of the token budget on prompts in the order of their
arrival, and preempts the newest request when the cache is full. Steps in which nothing changes but the length of the
contexts are taken together, so the work goes by the number of requests and not by the number of tokens.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf
from typing import NamedTuple

from runcast.jobs.serving.prefix_cache import HostCache, PrefixCache
from runcast.jobs.serving.shared_text import Text
from runcast.jobs.serving.step_log import StepLog, Steps
from runcast.jobs.serving.step_table import Chunk
from runcast.step.kv_cache import CacheShape

# From a step's decoding requests, their mean context and its chunks of prompts.
StepSeconds = Callable[[int, float, Sequence[Chunk]], float]


_ROUNDING_BYTES = 0.5  # sums of sizes may be off by this


@dataclass(slots=True, eq=False)
class Request:
    arrival: float
    prompt: int
    output: int
    text: Text | None = None  # the last stretch that it shares with others
    shared_tokens: int = 0  # up to there. A later turn also shares its answer
    images: int = 0
    next_turn: "Request | None" = None
    is_follow_up: bool = False  # it is some request's next turn, so its arrival is only the earliest
    pause: float = 0.0  # from that one's answer
    target: int = 0  # of its router
    cached_tokens: int = 0  # of its prompt, that it did not compute
    loaded_tokens: int = 0  # those of them that came from the host
    first_token: float = inf
    finish: float = inf
    # While it decodes, the next three stay as they were at `decoding_since`.
    num_output_tokens: float = 0
    num_computed_tokens: float = 0  # in the cache
    held_bytes: float = 0.0  # besides its shared text
    token_bytes: float = 0.0  # that each further token takes
    decoding_since: int = 0  # a step's number

    @property
    def num_tokens(self) -> float:
        return self.prompt + self.num_output_tokens


class Policy(NamedTuple):
    """The switches mean what those of `ServingFacts` do."""

    max_tokens: int  # of a step
    max_requests: int
    chunked: bool = True
    mixed_batches: bool = True
    reserve_full_kv: bool = False
    async_scheduling: bool = False
    max_waiting_steps: int = 0
    prefix_caching: bool = True
    decode_tokens: int = 1  # that a decoding request puts into a step, with its draft's
    accepted_tokens: float = 1  # those that it keeps, on average
    dp_attention_size: int = 1  # replicas that step together, each with these limits
    prefill_only: bool = False


def shared_token_bytes(cache: CacheShape) -> float:
    """What requests share of each token of a prefix. Windows and recurrent states are each request's own."""
    return sum(size for size, window in cache.layers if not window)


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        cache: CacheShape,
        seconds: StepSeconds,
        done: Callable[[Request, float], None] = lambda request, now: None,
    ) -> None:
        """Every request must fit the cache on its own. `done` hears of each that leaves."""
        self.policy, self.cache, self.seconds, self.done = policy, cache, seconds, done
        self.now = 0.0
        self.used_bytes = 0.0
        self.steps = StepLog()
        self.preemptions = 0
        self.host_cache: HostCache | None = None
        self.encoder_seconds: Callable[[int], float] | None = None  # for that many images
        self._tickets = count()
        self._arriving: list[tuple[float, int, Request]] = []  # a heap, by when the scheduler gets each
        self._waiting: deque[Request] = deque()
        self._prefilling: deque[Request] = deque()
        self._decoding: dict[Request, int] = {}  # with its ticket, oldest first
        self._loading: set[Request] = set()  # their prefixes from the host; they arrive again after that
        self._is_blocked = False  # those that wait need room that the loading ones hold
        # A heap of each decoding request's last step and ticket. A preemption makes an entry stale.
        self._endings: list[tuple[int, int, Request]] = []
        self._prefixes = PrefixCache(shared_token_bytes(cache))
        self._images = 0  # that the next step encodes
        self._fastest_step = seconds(1, 1, ())
        self._decode_steps = 0  # so far
        self._last_prefill_step = 0
        self._context_tokens = 0.0  # of all decoding requests together
        self._growth_bytes = 0.0  # for one more token of each of them
        self._scheduled_ahead = 0.0  # how long before its start the next step was chosen

    @property
    def log(self) -> list[Steps]:
        return self.steps.entries()

    def submit(self, request: Request, ready: float) -> None:
        heappush(self._arriving, (ready, next(self._tickets), request))

    @property
    def next_time(self) -> float:
        """When its next step starts."""
        if self._decoding or self._prefilling or (self._waiting and not self._is_blocked):
            return self.now
        return max(self.now, self._arriving[0][0]) if self._arriving else inf

    def shortest_stay(self, request: Request) -> float:
        """From when it has a new request until the step starts in which that may leave."""
        if self.policy.prefill_only:
            return 0.0
        return max(int((request.output - 1) / self.policy.accepted_tokens) - 1, 0) * self._fastest_step

    def earliest_departure(self) -> float:
        """No request leaves in a step that starts before this."""
        if self._prefilling or not self._decoding:
            return self.next_time
        decoding = len(self._decoding)
        steps = self._next_ending() - self._decode_steps - 1
        if not steps or (self._waiting and self.policy.max_waiting_steps):
            return self.now
        earliest = self.now + steps * self.seconds(decoding, self._context_tokens / decoding, ())
        return min(earliest, max(self._arriving[0][0], self.now)) if self._arriving else earliest

    def run(self, until: float = inf) -> None:
        """Take every step that starts before that time."""
        policy = self.policy
        while (start := self.next_time) < until:
            if self._arriving and self._arriving[0][0] <= start:
                self._receive(start)
            preempted = not self._has_room(self._growth_bytes * policy.accepted_tokens) and self._make_room()
            prefills = []
            if self._waiting or self._prefilling:
                prefills = self._schedule_prefills(start, may_admit=not preempted)
            self._is_blocked = bool(self._loading and not prefills and not self._decoding)
            if self._is_blocked:
                self.now = start
                continue
            is_holding_prompts = policy.max_waiting_steps and self._waiting
            self._execute(start, prefills, start if preempted or is_holding_prompts else until)
            if prefills or self._endings[0][0] <= self._decode_steps:
                self._postprocess(prefills)

    def _receive(self, start: float) -> None:
        """The requests that were there when this step was scheduled."""
        scheduled = start - self._scheduled_ahead if self._decoding or self._prefilling else start
        while self._arriving and self._arriving[0][0] <= scheduled:
            request = heappop(self._arriving)[2]
            if request in self._loading:
                self._loading.remove(request)
                self._prefilling.append(request)
            else:
                self._waiting.append(request)

    def _make_room(self) -> bool:
        """The newest requests give up their cache, and later compute it again. Returns whether any had to."""
        preempted = False
        while not self._has_room(self._growth_bytes * self.policy.accepted_tokens):
            request = self._prefilling.pop() if self._prefilling else next(reversed(self._decoding))
            self._release(request)
            request.num_computed_tokens = 0
            self._waiting.appendleft(request)
            self.preemptions += 1
            preempted = True
        return preempted

    def _has_room(self, size_bytes: float) -> bool:
        return self.used_bytes + size_bytes <= self.cache.capacity_bytes + _ROUNDING_BYTES

    def _schedule_prefills(self, start: float, *, may_admit: bool) -> list[tuple[Request, Chunk]]:
        """Spend the step's budget of tokens on the prompts that have begun, and then on new ones."""
        policy, prefilling = self.policy, self._prefilling
        budget = policy.max_tokens * policy.dp_attention_size
        if policy.mixed_batches:
            budget -= len(self._decoding) * policy.decode_tokens
        may_admit = may_admit and self._has_waited_enough()
        prefills: list[tuple[Request, Chunk]] = []
        while budget > 0:
            if len(prefills) == len(prefilling):
                # A replica's first prompt in a step may be longer than its budget.
                room = inf if len(prefills) < policy.dp_attention_size else budget
                if not (may_admit and self._waiting and self._admit(self._waiting[0], room, start)):
                    break
                if len(prefills) == len(prefilling):  # it decodes at once, or waits for its prefix
                    budget -= policy.decode_tokens
                    continue
            request = prefilling[len(prefills)]
            tokens = ceil(request.num_tokens - request.num_computed_tokens)
            if policy.chunked:
                tokens = min(tokens, budget, policy.max_tokens)
            prefills.append((request, (tokens, int(request.num_computed_tokens))))
            budget -= tokens
        return prefills

    def _has_waited_enough(self) -> bool:
        """Some engines interrupt decoding only for many prompts, and for fewer the longer these have waited."""
        if not (self.policy.max_waiting_steps and self._decoding):
            return True
        waited_share = (self._decode_steps - self._last_prefill_step) / self.policy.max_waiting_steps
        return len(self._waiting) >= int(len(self._decoding) * (1 - waited_share))

    def _admit(self, request: Request, budget: float, now: float) -> bool:
        """Returns whether there was room for it."""
        policy, prefixes = self.policy, self._prefixes
        running = len(self._decoding) + len(self._prefilling) + len(self._loading)
        if running >= policy.max_requests * policy.dp_attention_size:
            return False
        own_bytes, token_bytes = self._claim(request)
        new_bytes, cached_tokens, shared_tokens = own_bytes, 0, 0
        if request.text and policy.prefix_caching:
            shared_tokens = min(request.shared_tokens, request.prompt)
            cached_tokens, unheld_tokens = prefixes.find(request.text, shared_tokens)
            cached_tokens = self._usable(request, cached_tokens)
            own_bytes -= shared_tokens * prefixes.token_bytes
            new_bytes = own_bytes + unheld_tokens * prefixes.token_bytes
        has_cache = bool(request.num_computed_tokens)
        growth_bytes = self._growth_bytes + token_bytes if has_cache else self._growth_bytes
        if running and not self._has_room(new_bytes + growth_bytes * policy.accepted_tokens):
            return False
        if not (policy.chunked or has_cache) and request.num_tokens - cached_tokens > budget:
            return False
        self._waiting.popleft()
        if shared_tokens:
            prefixes.hold(request.text, shared_tokens)
        self.used_bytes += new_bytes
        request.held_bytes, request.token_bytes = own_bytes, token_bytes
        if has_cache:  # routers stream even its first token from here
            request.first_token = max(request.first_token, now)
            self._start_decoding(request)
        else:
            self._start_prefilling(request, cached_tokens, shared_tokens, now)
        return True

    def _usable(self, request: Request, cached_tokens: int) -> int:
        """Only whole pages are found again, and a prompt's last token must be computed for its logits."""
        return min(cached_tokens - cached_tokens % self.cache.page_tokens, request.prompt - 1)

    def _claim(self, request: Request) -> tuple[float, float]:
        """The bytes that it takes from the cache now, and for each token that it decodes later."""
        policy = self.policy
        final_tokens = request.prompt + (1 if policy.prefill_only else request.output) + policy.decode_tokens - 1
        fixed_bytes, token_bytes = self.cache.charge(final_tokens)
        if policy.reserve_full_kv:
            return fixed_bytes + final_tokens * token_bytes, 0.0
        return fixed_bytes + request.num_tokens * token_bytes, token_bytes

    def _start_prefilling(self, request: Request, cached_tokens: int, shared_tokens: int, now: float) -> None:
        """Where the host has more of its prefix than the device, it waits for that while the others go on."""
        loaded_tokens = 0
        if self.host_cache and shared_tokens > cached_tokens:
            on_host = self._usable(request, self.host_cache.prefixes.find(request.text, shared_tokens)[0])
            loaded_tokens = max(on_host - cached_tokens, 0)
        request.num_computed_tokens = cached_tokens + loaded_tokens
        if not request.num_output_tokens:  # finding its own prompt after a preemption is no hit
            request.cached_tokens, request.loaded_tokens = cached_tokens + loaded_tokens, loaded_tokens
        self._images += request.images
        if self.host_cache and loaded_tokens:
            self._loading.add(request)
            self.submit(request, self.host_cache.load(self.cache.bytes_of(loaded_tokens), now))
        else:
            self._prefilling.append(request)

    def _execute(self, start: float, prefills: list[tuple[Request, Chunk]], may_repeat_until: float) -> None:
        """Run the step. One that only decodes is repeated for as long as nothing else happens."""
        policy, chunks = self.policy, tuple([chunk for _, chunk in prefills]) if prefills else ()
        decoding = len(self._decoding) if policy.mixed_batches or not chunks else 0
        context = self._context_tokens / decoding if decoding else 0.0
        steps, seconds = 1, self.seconds(decoding, context, chunks)
        if not chunks and may_repeat_until > start:
            steps = self._quiet_steps(start, seconds, may_repeat_until)
            if steps > 1:
                context += policy.accepted_tokens * (steps - 1) / 2
                seconds = self.seconds(decoding, context, ())
        if chunks and self._images and self.encoder_seconds:
            seconds += self.encoder_seconds(self._images)
            self._images = 0
        self.now = start + steps * seconds
        self._scheduled_ahead = seconds if policy.async_scheduling else 0.0
        if decoding:
            self._decode_steps += steps
            self._context_tokens += decoding * steps * policy.accepted_tokens
            self.used_bytes += self._growth_bytes * steps * policy.accepted_tokens
        waiting, running = len(self._waiting), len(self._decoding) + len(self._prefilling)
        self.steps.add(chunks, start, self.now, context, self.used_bytes, steps, decoding, waiting, running)
        if self._prefixes.idle_bytes > self.cache.capacity_bytes - self.used_bytes:
            self._prefixes.shrink(self.cache.capacity_bytes - self.used_bytes)

    def _next_ending(self) -> int:
        """The number of the step after which a decoding request next leaves."""
        while True:
            step, ticket, request = self._endings[0]
            if self._decoding.get(request) == ticket:
                return step
            heappop(self._endings)

    def _quiet_steps(self, start: float, seconds: float, until: float) -> int:
        """How many can pass before a request ends, the cache fills or another request arrives."""
        policy, steps = self.policy, float(self._next_ending() - self._decode_steps)
        if self._arriving:
            arrival = self._arriving[0][0] + seconds if policy.async_scheduling else self._arriving[0][0]
            if arrival < until:
                until = arrival
        if (in_time := (until - start) / seconds + 1 - 1e-9) < steps:
            steps = in_time
        growth_bytes = self._growth_bytes * policy.accepted_tokens
        if growth_bytes > _ROUNDING_BYTES and not self._has_room(steps * growth_bytes):
            steps = (self.cache.capacity_bytes - self.used_bytes) / growth_bytes
        return int(steps) if steps > 1 else 1

    def _postprocess(self, prefills: list[tuple[Request, Chunk]]) -> None:
        """Let the finished requests go, and start to decode those whose prompts are done."""
        while self._endings and self._endings[0][0] <= self._decode_steps:
            _, ticket, request = heappop(self._endings)
            if self._decoding.get(request) == ticket:
                self._leave(request)
        for request, (tokens, _) in prefills:
            self._last_prefill_step = self._decode_steps
            request.num_computed_tokens += tokens
            if request.num_computed_tokens < request.num_tokens:
                continue
            self._prefilling.remove(request)
            request.num_output_tokens += 1
            request.first_token = min(request.first_token, self.now)
            if request.num_output_tokens >= request.output or self.policy.prefill_only:
                self._leave(request)
            else:
                self._start_decoding(request)

    def _start_decoding(self, request: Request) -> None:
        ticket = self._decoding[request] = next(self._tickets)
        request.decoding_since = self._decode_steps
        steps = ceil((request.output - request.num_output_tokens) / self.policy.accepted_tokens - 1e-9)
        heappush(self._endings, (self._decode_steps + steps, ticket, request))
        self._context_tokens += request.num_computed_tokens + 1
        self._growth_bytes += request.token_bytes

    def _release(self, request: Request) -> None:
        if self._decoding.pop(request, None) is not None:
            decoded = (self._decode_steps - request.decoding_since) * self.policy.accepted_tokens
            request.num_output_tokens += decoded
            request.held_bytes += decoded * request.token_bytes
            self._context_tokens -= request.num_computed_tokens + 1 + decoded
            self._growth_bytes -= request.token_bytes
        self.used_bytes -= request.held_bytes
        if self.policy.prefix_caching and (request.text or self._prefixes.idle_bytes or self.host_cache):
            self._leave_in_cache(request)
        request.held_bytes = 0.0
        if not (self._decoding or self._prefilling or self._loading):  # rounding errors go no further
            self.used_bytes = self._context_tokens = self._growth_bytes = 0.0

    def _leave_in_cache(self, request: Request) -> None:
        prefixes, kept_tokens, other_bytes = self._prefixes, 0, request.held_bytes
        if request.text:
            held_tokens = min(request.shared_tokens, request.prompt)
            self.used_bytes -= prefixes.release(request.text, held_tokens) * prefixes.token_bytes
            # The last token of an answer is never fed back.
            kept_tokens = max(held_tokens, min(request.shared_tokens, int(request.num_tokens) - 1))
            other_bytes -= (kept_tokens - held_tokens) * prefixes.token_bytes
        prefixes.keep(request.text, kept_tokens, other_bytes)
        if self.host_cache:
            self.host_cache.keep(request.text, kept_tokens, other_bytes)

    def _leave(self, request: Request) -> None:
        self._release(request)
        if request.num_output_tokens >= request.output - 1e-6:
            request.finish = self.now
        self.done(request, self.now)

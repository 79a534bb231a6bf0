"""Sends requests to a deployment's schedulers, and keeps their clocks in step where one's work depends on another's."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from runcast.jobs.serving.pools import Pools
from runcast.jobs.serving.routing import InTurn, LeastLoaded, router_for
from runcast.jobs.serving.scheduler import Request, Scheduler

_SENT_AHEAD = 4096  # requests, where no scheduler's work decides where or when they go
_MOMENT_SECONDS = 1e-6  # so that a step which starts at a time is taken, whatever the rounding


class Dispatcher:
    def __init__(
        self, pools: Pools, entry: Sequence[Scheduler], decoders: Sequence[Scheduler], routing: str, seed: int
    ) -> None:
        """New requests go to those of `entry`. `decoders` is empty unless those only prefill."""
        self._pools, self._entry = pools, entry
        self._schedulers = [*entry, *decoders]
        self._front_end_seconds = pools.entry.replica.front_end_seconds
        # Replicas that step together have one scheduler, and a cache each.
        self._caches = entry[0].policy.dp_attention_size
        self._router = router_for(routing, len(entry) * self._caches, pools.entry.replica.job.layout.pp, seed)
        self._decode_router = (InTurn if routing == "random" else LeastLoaded)(len(decoders))
        self._is_in_step = self._router.reads_loads or (self._decode_router.reads_loads and len(decoders) > 1)
        self._tickets = count()
        self._follow_ups: list[tuple[float, int, Request]] = []  # a heap, by arrival
        self._unsent: deque[Request] = deque()  # that wait for a client
        self._wakes: list[tuple[float, int]] = []  # a heap of the times at which a request may leave a scheduler
        self._wake_of = [inf] * len(self._schedulers)
        for scheduler in entry:
            scheduler.done = self._left_entry
        for scheduler in decoders:
            scheduler.done = self._left_decoder

    def run(self, requests: Sequence[Request], clients: int | None) -> None:
        """Each client sends another request when its last has ended. Without any, each is sent at its own time."""
        firsts = [each for each in requests if not each.is_follow_up]
        has_follow_ups = len(firsts) < len(requests)
        if clients:
            firsts, self._unsent = firsts[:clients], deque(firsts[clients:])
        self.run_on_time(iter(firsts), has_follow_ups=has_follow_ups or bool(self._unsent))

    def run_on_time(self, firsts: Iterator[Request], *, has_follow_ups: bool) -> None:
        if has_follow_ups:
            self._run_in_step(firsts, may_run_ahead=False)
        elif self._is_in_step:
            self._run_in_step(firsts, may_run_ahead=not self._pools.prefill)
        else:
            self._run_apart(firsts)

    def _run_apart(self, requests: Iterator[Request]) -> None:
        for number, request in enumerate(requests, 1):
            if number % _SENT_AHEAD == 0:
                for scheduler in self._schedulers:
                    scheduler.run(request.arrival)
            self._send(request)
        for scheduler in self._schedulers:
            scheduler.run()

    def _run_in_step(self, requests: Iterator[Request], *, may_run_ahead: bool) -> None:
        """A scheduler runs only when a request may leave it. It may run up to the next arrival if that sends none."""
        self._is_in_step = True
        coming, follow_ups, wakes = next(requests, None), self._follow_ups, self._wakes
        while coming or follow_ups or wakes:
            listed = coming.arrival if coming else inf
            arrival = min(listed, follow_ups[0][0]) if follow_ups else listed
            if wakes and wakes[0][0] < arrival:
                time, number = heappop(wakes)
                if time == self._wake_of[number]:
                    scheduler, self._wake_of[number] = self._schedulers[number], inf
                    scheduler.run(arrival if may_run_ahead else time + _MOMENT_SECONDS)
                    self._wake(number, scheduler.earliest_departure())
            elif coming and listed == arrival:
                self._send(coming)
                coming = next(requests, None)
            else:
                self._send(heappop(follow_ups)[2])

    def _wake(self, number: int, time: float) -> None:
        if time < self._wake_of[number]:
            self._wake_of[number] = time
            heappush(self._wakes, (time, number))

    def _submit(self, number: int, request: Request, ready: float) -> None:
        scheduler = self._schedulers[number]
        scheduler.submit(request, ready)
        if self._is_in_step:
            self._wake(number, ready + scheduler.shortest_stay(request))

    def _send(self, request: Request) -> None:
        request.target = target = self._router.choose(request)
        self._router.loads[target] += 1
        cache, number = divmod(target, len(self._entry))
        if cache and request.text:
            request.text = request.text.copy(cache)
        self._submit(number, request, request.arrival + self._front_end_seconds(request.prompt))

    def _left_entry(self, request: Request, now: float) -> None:
        self._router.loads[request.target] -= 1
        if request.finish < inf:
            self._answered(request, now)
            return
        request.target = target = self._decode_router.choose(request)
        self._decode_router.loads[target] += 1
        self._submit(len(self._entry) + target, request, self._pools.hand_over(request, now))

    def _left_decoder(self, request: Request, now: float) -> None:
        self._decode_router.loads[request.target] -= 1
        self._answered(request, now)

    def _answered(self, request: Request, now: float) -> None:
        if following := request.next_turn:
            following.arrival = max(following.arrival, now + following.pause)
        elif self._unsent:
            following = self._unsent.popleft()
            following.arrival = now
        else:
            return
        heappush(self._follow_ups, (following.arrival, next(self._tickets), following))


def run_pinned(pools: Pools, schedulers: Sequence[Scheduler], requests: Sequence[Request], clients: int) -> None:
    """Clients of one pool, without prefixes. The scheduler that a request leaves is the least loaded, so they stay."""
    front_end_seconds = pools.entry.replica.front_end_seconds
    queues: list[deque[Request]] = [deque() for _ in schedulers]
    for number, request in enumerate(requests):
        queues[number % clients % len(schedulers)].append(request)

    def send(number: int, _: Request | None, now: float) -> None:
        if queues[number]:
            request = queues[number].popleft()
            request.arrival = now
            schedulers[number].submit(request, now + front_end_seconds(request.prompt))

    for client in range(clients):
        send(client % len(schedulers), None, 0.0)
    for number, scheduler in enumerate(schedulers):
        scheduler.done = partial(send, number)
        scheduler.run()

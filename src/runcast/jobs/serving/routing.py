"""How a load balancer chooses among its targets: the batches in flight, and the replicas that share their steps."""

from random import Random

from runcast.jobs.serving.scheduler import Request
from runcast.jobs.serving.shared_text import Text

# By prefix, a replica is passed over once it has this many times the mean load, and so many requests more.
_MOST_LOAD_SHARE, _SPARE_REQUESTS = 1.5, 8
# The same for the conversations that it has been given, which would crowd each other out of its cache.
_MOST_TEXTS_SHARE, _SPARE_TEXTS = 1.1, 1


class InTurn:
    reads_loads = False

    def __init__(self, targets: int) -> None:
        self.loads = [0] * targets  # the requests that each has not ended
        self._next = 0

    def choose(self, request: Request) -> int:
        target, self._next = self._next, (self._next + 1) % len(self.loads)
        return target


class AtRandom(InTurn):
    """Among replicas. Each deals its requests to its pipeline's batches in turn."""

    def __init__(self, targets: int, stages: int, seed: int) -> None:
        super().__init__(targets)
        self._stages, self._sent, self._random = stages, [0] * (targets // stages), Random(seed)

    def choose(self, request: Request) -> int:
        replica = int(self._random.random() * len(self._sent))
        self._sent[replica] += 1
        return replica * self._stages + self._sent[replica] % self._stages


class LeastLoaded(InTurn):
    """Equally loaded ones take turns."""

    reads_loads = True

    def choose(self, request: Request) -> int:
        loads = self.loads
        least = min(loads)
        target = loads.index(least, self._next if least in loads[self._next :] else 0)
        self._next = target + 1
        return target


class ByPrefix(LeastLoaded):
    """Like real routers, it goes by what it has sent where, and does not know what a replica has evicted."""

    def __init__(self, targets: int) -> None:
        super().__init__(targets)
        self._sent: dict[Text, dict[int, int]] = {}  # how far each target has been sent each text
        self._texts = [0] * targets  # that each was the first to get

    def choose(self, request: Request) -> int:
        if request.text is None:
            return super().choose(request)
        is_new = request.text not in self._sent
        target = self._with_longest_match(request)
        if target is None or self._is_busy(target) or (is_new and self._is_crowded(target)):
            target = super().choose(request)
            if is_new and self._is_crowded(target):
                target = self._texts.index(min(self._texts))
        self._texts[target] += is_new
        self._remember(request, target)
        return target

    def _with_longest_match(self, request: Request) -> int | None:
        text, end = request.text, request.shared_tokens
        while text and text not in self._sent:
            end, text = text.start, text.parent
        if text is None:
            return None
        sent, loads = self._sent[text], self.loads
        if len(sent) == 1:
            return next(iter(sent))
        return max(sent, key=lambda target: (min(sent[target], end), -loads[target]))

    def _is_busy(self, target: int) -> bool:
        beyond_spare = self.loads[target] - _SPARE_REQUESTS
        return beyond_spare > 0 and beyond_spare > _MOST_LOAD_SHARE * sum(self.loads) / len(self.loads)

    def _is_crowded(self, target: int) -> bool:
        return self._texts[target] > _MOST_TEXTS_SHARE * sum(self._texts) / len(self._texts) + _SPARE_TEXTS

    def _remember(self, request: Request, target: int) -> None:
        text, end = request.text, request.shared_tokens
        while text:
            sent = self._sent.setdefault(text, {})
            if sent.get(target, 0) < end:
                sent[target] = end
            end, text = text.start, text.parent


def router_for(routing: str, targets: int, stages: int, seed: int) -> InTurn:
    if targets == 1:
        return InTurn(targets)
    if routing == "random":
        return AtRandom(targets, stages, seed)
    return ByPrefix(targets) if routing == "prefix" else LeastLoaded(targets)

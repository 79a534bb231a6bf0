"""Loops that call a model to collect what the next steps train on, as on-policy reinforcement learning does."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from runcast.sources.emulation.ahead.followed_loop import FollowedLoop
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.step_log import StepLog
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.user_code import frames
from runcast.sources.tracing.live import LiveRecording

_COLLECTS = re.compile(r"roll_?out|self_?play|collect_(experience|traj|episode|sample)", re.IGNORECASE)
_EVALUATES = re.compile(r"(^|_)(eval|evaluate|evaluation|validate|validation|test|render|record)($|_)")


class _Run(NamedTuple):
    """One run of a loop that calls a model and trains nothing."""

    site: LoopSite
    iterations: float  # with those that were skipped
    edges: list[int]  # the positions between the iterations that ran
    is_named: bool  # its code says that it collects


@dataclass
class _Followed:
    steps_before: int  # that had been taken when its latest round began
    start: int  # the position then
    calls_before: int  # the model calls when the loop began
    edges: list[int] = field(default_factory=list)
    inner: list[_Run] = field(default_factory=list)


class _Round(NamedTuple):
    """The iterations of a loop up to one that took steps."""

    steps: int
    rollouts: list[_Run]


class Rollout(NamedTuple):
    site: LoopSite
    iterations_per_step: float
    sample: range  # the ops of a typical iteration


class Rollouts:
    def __init__(self, recorder: DeviceRecorder, live: LiveRecording, log: StepLog, pass_ends: list[int]) -> None:
        self._recorder, self._live, self._log, self._pass_ends = recorder, live, log, pass_ends
        self._running: dict[FollowedLoop, _Followed] = {}  # from the outermost inwards
        self.reset()

    def reset(self) -> None:
        self._rounds: dict[LoopSite, list[_Round]] = defaultdict(list)
        for loop in self._running:
            self.on_enter(loop)

    def on_enter(self, loop: FollowedLoop) -> None:
        now = self._recorder.position()
        self._running[loop] = _Followed(self._log.taken_by(now), now, len(self._live.calls), [now])

    def end_iteration(self, loop: FollowedLoop, *, is_whole: bool) -> None:
        """Call it between two iterations, before any are skipped."""
        own, now = self._running[loop], self._recorder.position()
        own.edges.append(now)
        if is_whole and (steps := self._log.taken_by(now) - own.steps_before):
            self._rounds[loop.site].append(_Round(steps, [run for run in own.inner if self._feeds(run, own.start)]))

    def begin_iteration(self, loop: FollowedLoop) -> None:
        """Call it after any have been skipped."""
        own, now = self._running[loop], self._recorder.position()
        if (taken := self._log.taken_by(now)) > own.steps_before:
            own.steps_before, own.start, own.inner = taken, now, []

    def on_leave(self, loop: FollowedLoop) -> None:
        own = self._running.pop(loop)
        trains = bool(self._pass_ends) and self._pass_ends[-1] > own.edges[0]
        calls = self._live.calls[own.calls_before :]
        if trains or not calls or not self._running or any(call.learns and call.is_training for call in calls[:1]):
            return
        functions = [frame.f_code.co_name for frame in frames()]
        if any(map(_EVALUATES.search, functions)):
            return
        if self._recorder.position() > own.edges[-1]:  # it was left in the middle of an iteration
            own.edges.append(self._recorder.position())
        outer = next(reversed(self._running.values()))
        if own.inner:
            ran = len(own.edges) - 1
            outer.inner += [run._replace(iterations=run.iterations * loop.iterations / ran) for run in own.inner]
        else:
            is_named = loop.site.simulates or any(map(_COLLECTS.search, functions))
            outer.inner.append(_Run(loop.site, loop.iterations, own.edges, is_named))

    def _feeds(self, run: _Run, round_start: int) -> bool:
        """Whether its code says so, or else it ran ahead of the round's steps, on fresh data that they read too."""
        if run.is_named:
            return True
        if any(round_start < end <= run.edges[0] for end in self._pass_ends):
            return False
        calls = (call for call in self._live.calls if run.edges[0] <= call.start < run.edges[-1])
        fresh = {call.input for call in calls if call.input and call.input.born >= round_start}
        for op in self._recorder.ops_since(run.edges[-1]):
            if not fresh.isdisjoint(op.reads):
                if op.phase == "backward":
                    return True
                fresh.update(op.writes)
        return False

    def found(self, first_repeat: int | None) -> list[Rollout]:
        """The loops that fed every round. From the position `first_repeat` on, the first run may be incomplete."""
        found = []
        for rounds in self._rounds.values():
            steps = sum(each.steps for each in rounds)
            for site in dict.fromkeys(run.site for run in rounds[0].rollouts):
                runs = [[run for run in each.rollouts if run.site is site] for each in rounds]
                if all(runs):
                    iterations = sum(run.iterations for each in runs for run in each)
                    found.append(Rollout(site, iterations / steps, _typical(runs[-1][0].edges, first_repeat)))
        return found

    def spans_of(self, rollouts: list[Rollout]) -> list[range]:
        """The ops of every run of these."""
        sites = {each.site for each in rollouts}
        runs = [run for rounds in self._rounds.values() for each in rounds for run in each.rollouts]
        runs += [run for own in self._running.values() for run in own.inner]
        return [range(run.edges[0], run.edges[-1]) for run in runs if run.site in sites]


def _typical(edges: list[int], first_repeat: int | None) -> range:
    spans = [range(start, end) for start, end in pairwise(edges) if end > start]
    if first_repeat is not None and spans[0].stop <= first_repeat <= edges[-1]:
        spans = [span for span in spans if span.stop <= first_repeat]
    return sorted(spans, key=len)[len(spans) // 2]

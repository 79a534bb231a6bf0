"""Following a script's loops and, once its first steps are recorded, skipping to the iterations that matter."""

import os
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from time import perf_counter
from typing import Any

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.accumulating_loops import AccumulatingLoops
from runcast.sources.emulation.ahead.conditions import read_conditions, slopes_between
from runcast.sources.emulation.ahead.counters import advance_counters, read_counters
from runcast.sources.emulation.ahead.followed_loop import Drift, FollowedLoop, Iterations, Snapshot
from runcast.sources.emulation.ahead.growth import CarriedMemory, MemoryGrowth, growths_in, may_grow
from runcast.sources.emulation.ahead.iterators import SKIPPING, skip
from runcast.sources.emulation.ahead.micro_batches import PassLog
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.projection import projected_steps
from runcast.sources.emulation.ahead.rollouts import Rollouts
from runcast.sources.emulation.ahead.source_facts import evaluates_from
from runcast.sources.emulation.ahead.step_log import Skip, StepLog, varies_by_chance
from runcast.sources.emulation.ahead.stops import Stop, Stops, intervals_of
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.places import THREAD
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.tracing.recorder.modules import in_backward

_MOST_STEPS = 200
_SAMPLES = 8  # over a whole job, where its steps change or are cheap to run
_CHEAP_OPS = 1_000
_SHORT_EVALUATION_OPS = 1_000
_LONGEST_UNROLLING = 256  # iterations with gradients before one backward pass. More are a careless evaluation
_SECONDS_OF_DATA = 0.5  # that each loop may spend on passing over its items
_FAR = 10**12  # iterations


def _is_cheap(loop: FollowedLoop) -> bool:
    return loop.snapshots[-1].position - loop.snapshots[-2].position <= _CHEAP_OPS


class LookAhead:
    def __init__(self, recorder: DeviceRecorder, live: LiveRecording, log: StepLog, pass_ends: list[int]) -> None:
        self._recorder, self._live, self._log, self._pass_ends = recorder, live, log, pass_ends
        self.memory = CarriedMemory(recorder)
        self.passes = PassLog(recorder, self.memory)
        self._accumulating = AccumulatingLoops(self.passes, log)
        self.rollouts = Rollouts(recorder, live, log, pass_ends)
        self._running: list[FollowedLoop] = []  # from the outermost inwards
        self._seconds_spent: dict[LoopSite, float] = defaultdict(float)
        self.reset()

    def reset(self) -> None:
        """Forgets all steps."""
        self.start: int | None = None  # the position at which the first steps had been recorded
        self.is_paused = False
        self.is_winding_down = False  # every loop of steps ends at its next iteration
        self.projected: int | None = None  # the job's steps, as of the latest snapshot
        self.nest: list[LoopSite] = []  # the loops round the latest step
        self.snapshot_position = 0
        self.endless: LoopSite | None = None  # a loop of steps whose end did not show
        self.left_early: LoopSite | None = None  # one that made-up values ended, and that is counted in full
        self.compounds = False  # steps that were still changing had to be skipped without what changes them
        self.carried: list[tuple[MemoryGrowth, float]] = []  # each with the steps in one of its iterations
        self._most_ops = self._step_ops = self._first_changes = 0
        self.passes.clear()
        self._accumulating.reset()
        self.rollouts.reset()
        self._stops = Stops()
        self._drifts: dict[LoopSite, Drift] = {}
        self._growing: set[LoopSite] = set()
        self._steps_with: dict[LoopSite, set[int]] = defaultdict(set)  # by a loop of model calls without a pass
        for loop in self._running:
            loop.snapshots, loop.has_steps, loop.has_skipped = [self._first_snapshot(loop.iterations)], False, False

    def install(self) -> None:
        probes.follow = self.follow
        os.register_at_fork(after_in_child=lambda: setattr(probes, "follow", probes.follow_nothing))

    def begin(self, most_ops: int, step_ops: int) -> None:
        self.start, self._most_ops, self._step_ops = self._recorder.position(), most_ops, step_ops
        steps, self._first_changes = self._log.run_by(self.start), self._log.changes
        self._steps_with = {site: seen for site, seen in self._steps_with.items() if len(seen) >= max(2, steps - 1)}

    def on_update(self) -> None:
        self._accumulating.on_update()
        self.passes.on_update()

    def progress(self) -> dict[Hashable, tuple[int, int]]:
        """For each running loop of known length, its iterations so far and in all."""
        return {loop: (loop.iterations, loop.length) for loop in self._running if loop.length is not None}

    @property
    def is_in_a_loop(self) -> bool:
        return bool(self._running)

    @property
    def is_in_a_loop_of_steps(self) -> bool:
        return any(loop.has_steps for loop in self._running)

    @property
    def has_hints(self) -> bool:
        """Whether the loops' own code suggests that later steps need more memory."""
        return any(evaluates_from(site.file, site.line) for site in self.nest)

    @property
    def effort(self) -> float:
        """The share that is spent of what looking ahead may cost, once another step has run."""
        assert self.start is not None
        now = self._recorder.position()
        steps = self._log.run_by(now) - self._log.run_by(self.start)
        return max((now - self.start + self._step_ops) / self._most_ops, steps / _MOST_STEPS)

    def follow(self, site: LoopSite, items: Iterable[Any] | None) -> Iterations | None:
        recorder = self._recorder
        is_inside_a_step = recorder.modules.stack or recorder.phase != "forward" or in_backward()
        if is_inside_a_step or THREAD.candid or SKIPPING.is_on:
            return None
        if threading.current_thread() is not threading.main_thread():
            return None
        loop = FollowedLoop.over(site, items)
        loop.snapshots.append(self._first_snapshot(0))
        loop.iteration_start, loop.progress = recorder.position(), self._progress()
        self._running.append(loop)
        self._accumulating.on_enter(loop)
        self.rollouts.on_enter(loop)
        return Iterations(loop, self._next_item, self._on_leave)

    def _first_snapshot(self, iteration: int) -> Snapshot:
        return Snapshot(iteration, self._recorder.position(), self._log.changes, {}, {}, {})

    def _progress(self) -> int:
        return len(self._live.calls) + len(self._pass_ends)

    def _next_item(self, loop: FollowedLoop) -> Any:
        if (progress := self._progress()) != loop.progress and not (loop.pulls_steps or SKIPPING.is_on):
            self.rollouts.end_iteration(loop, is_whole=not self.is_winding_down)
            self._on_iteration(loop)
            self.rollouts.begin_iteration(loop)
            self._accumulating.on_iteration(loop)
            loop.progress, loop.iteration_start = progress, self._recorder.position()
        probes.SEEN.left_on_schedule = True
        if loop.is_over or (loop.is_behind and loop.iterations == loop.length):
            loop.is_over = True
            raise StopIteration
        passes = len(self._pass_ends)
        try:
            item = next(loop.iterator)
        except StopIteration:
            loop.is_over = True
            raise
        loop.pulls_steps = loop.pulls_steps or len(self._pass_ends) != passes
        loop.iterations += 1
        return item

    def _on_leave(self, loop: FollowedLoop) -> None:
        self._running.remove(loop)
        self._accumulating.on_leave(loop)
        self.rollouts.on_leave(loop)
        if loop.is_over or probes.SEEN.left_on_schedule or self.is_winding_down:
            return
        now, first = self._recorder.position(), loop.snapshots[0]
        if not (steps := self._log.taken_by(now) - self._log.taken_by(first.position)):
            return
        if loop.length is None:
            self.endless = loop.site
        elif iterations_left := loop.length - loop.iterations:
            self._log.skips.append(
                Skip(now, round(steps * iterations_left / (loop.iterations - first.iteration)), True)
            )
            self.left_early = loop.site

    def _on_iteration(self, loop: FollowedLoop) -> None:
        log, now = self._log, self._recorder.position()
        if log.run_by(now) > log.run_by(loop.snapshots[-1].position):
            self._after_steps(loop)
        elif not self._pass_ends or self._pass_ends[-1] <= loop.snapshots[0].position:
            self._after_evaluating(loop)

    def _after_steps(self, loop: FollowedLoop) -> None:
        if not loop.has_steps:
            loop.has_steps, loop.snapshots = True, loop.snapshots[:1]
        if self.is_winding_down:
            loop.is_over = True
            return
        self._take_snapshot(loop)
        nest = [each for each in self._running[: self._running.index(loop) + 1] if not each.pulls_steps]
        self.projected = projected_steps(nest, self._drifts, self._log)
        self.snapshot_position = loop.snapshots[-1].position
        if loop.site not in self.nest:
            self.nest = [each.site for each in nest]
        if self.start is None or self.is_paused or loop.iterations == loop.length:
            return
        if self.effort > 1:
            self.is_winding_down = loop.is_over = True
        elif (drift := self._known_drift(loop)) is not None and not self._should_see_next_iteration(loop, drift):
            self._skip_to(loop, drift, self._next_stop(loop, drift))
            return
        loop.has_skipped = False

    def _after_evaluating(self, loop: FollowedLoop) -> None:
        """Loops that every step runs, and those that act in an environment, may feed the training. They run in full."""
        if self.start is None:
            self._steps_with[loop.site].add(len(self._log.sizes))
            return
        calls = [call for call in self._live.calls[-64:] if call.start >= loop.iteration_start]
        if not calls or loop.site in self._steps_with or loop.site.acts:
            return
        may_be_unrolled = (loop.length or 0) <= _LONGEST_UNROLLING
        if may_be_unrolled and any(call.learns and call.is_training for call in calls):
            return
        model, loop.model = loop.model, calls[-1].path
        if model not in (None, loop.model):  # it goes through a model's layers
            del loop.snapshots[1:]
            return
        is_long = self._recorder.position() - loop.snapshots[0].position > _SHORT_EVALUATION_OPS
        if not is_long and loop.site not in self._seconds_spent:
            return
        self._take_snapshot(loop)
        if (drift := self._known_drift(loop)) is not None:
            self._skip_to(loop, drift, self._next_stop(loop, drift))
        else:
            loop.has_skipped = False

    def _take_snapshot(self, loop: FollowedLoop) -> None:
        before, log, now = loop.snapshots[-1], self._log, self._recorder.position()
        self.memory.top_up_queues()
        kept = self.memory.since(loop.snapshots[0].position, loop)
        snapshot = Snapshot(loop.iterations, now, log.changes, read_conditions(), read_counters(), kept)
        loop.snapshots.append(snapshot)
        self._stops.observe(snapshot.conditions)
        if len(loop.snapshots) < 3 or loop.has_skipped:  # its first period may hold any setting up
            return
        shared = snapshot.counters.keys() & before.counters.keys()
        moved = {key: amount for key in shared if (amount := snapshot.counters[key].value - before.counters[key].value)}
        self._drifts[loop.site] = Drift(
            iterations=snapshot.iteration - before.iteration,
            steps=log.taken_by(now) - log.taken_by(before.position),
            slopes=slopes_between(before.conditions, snapshot.conditions),
            counters={key: amount for key, amount in moved.items() if snapshot.counters[key].is_linear},
            compounds=not all(snapshot.counters[key].is_linear for key in moved),
        )

    def _known_drift(self, loop: FollowedLoop) -> Drift | None:
        """The loop's drift, if it can be trusted. One from an earlier run of the loop will do, unless memory grew."""
        is_early = len(loop.snapshots) < 4 and loop.site in self._growing
        if is_early or may_grow(loop.history) or (drift := self._drifts.get(loop.site)) is None:
            return None
        return drift if bool(drift.steps) == loop.has_steps else None

    def _should_see_next_iteration(self, loop: FollowedLoop, drift: Drift) -> bool:
        """Whether to run the next iteration in place of skipping.

        One that has changed may be an exception, or the first of several. A change may also follow the step.
        """
        stop, loop.stop = loop.stop, None
        if stop is not None and self.effort < 0.5 and (probes.CONDITIONS[stop].accumulates or _is_cheap(loop)):
            return True
        newly_seen = loop.snapshots[-1].conditions.keys() - loop.snapshots[-2].conditions.keys()
        if loop.has_skipped and any(probes.CONDITIONS[each].may_start_late for each in newly_seen):
            return True
        optimizers = [update.optimizer for update in self._live.updates]
        if optimizers and optimizers.count(optimizers[-1]) == 1:  # is it a successor, or do they alternate?
            return True
        if loop.snapshots[-1].changes == loop.snapshots[-2].changes:
            return False
        if loop.has_skipped and not varies_by_chance(self._log.sizes):
            return True
        if self.effort < 0.5:
            return drift.compounds or drift.steps > 1
        self.compounds = self.compounds or drift.compounds
        return False

    def _next_stop(self, loop: FollowedLoop, drift: Drift) -> Stop | None:
        stops = list(self._stops.at_conditions(loop, drift))
        is_uniform = loop.is_counting and not (loop.site.reads_its_item or drift.counters or drift.slopes)
        if loop.length is not None:
            periods = (loop.length - loop.iterations) // drift.iterations
            shows_nothing = is_uniform and drift.steps == drift.iterations == 1 and not self._growths(loop, drift)
            stops.append(Stop(periods + 1 if shows_nothing and not self._log.changes else periods))
        if stops and drift.steps and self.projected and not is_uniform and self._wants_a_sample(loop):
            stops.append(self._stops.for_a_sample(loop, drift, max(2, self.projected // (_SAMPLES * drift.steps))))
        return min(stops, key=lambda stop: stop.periods, default=None)

    def _wants_a_sample(self, loop: FollowedLoop) -> bool:
        has_hardly_begun = self._log.taken_by(loop.snapshots[-1].position) < (self.projected or 0) // (2 * _SAMPLES)
        return has_hardly_begun or (
            self.effort < 0.5 and (_is_cheap(loop) or self._log.changes > min(1, self._first_changes))
        )

    def _growths(self, loop: FollowedLoop, drift: Drift) -> list[MemoryGrowth]:
        shapes_change = loop.snapshots[-1].changes > loop.snapshots[0].changes or varies_by_chance(self._log.sizes)
        intervals = [periods * drift.iterations for periods, _ in intervals_of(loop, drift)]
        return growths_in(
            self._recorder, loop.history, shapes_change=shapes_change and loop.has_steps, intervals=intervals
        )

    def _skip_to(self, loop: FollowedLoop, drift: Drift, stop: Stop | None) -> None:
        """Skips the loop's iterations up to the stop, and moves its counters and its memory on.

        Without a stop, only its items can end the loop. If they cannot all be passed, it is ended here.
        """
        loop.has_skipped = False
        if stop is not None:
            self._stops.visit(loop, stop)
            loop.stop = stop.condition if stop.is_a_change else None
        periods = _FAR if stop is None else stop.periods - 1
        if periods < 1:
            return
        growths = self._growths(loop, drift)
        found = self._pass_over(loop, periods * drift.iterations)
        if found is None and stop is None:
            loop.is_over = True
            self.endless = loop.site if drift.steps else self.endless
            return
        if found is not None:
            periods, loop.is_over = found // drift.iterations, True
        loop.iterations += periods * drift.iterations
        loop.has_skipped = loop.is_behind = True
        advance_counters({key: amount * periods for key, amount in drift.counters.items()})
        if drift.steps and periods:
            at_a_change = loop.is_over or loop.iterations == loop.length or (stop is not None and stop.is_a_change)
            self._log.skips.append(Skip(self._recorder.position(), periods * drift.steps, at_a_change))
        for growth in growths:
            self._growing.add(loop.site)
            if self.memory.carry(growth, loop.snapshots[-1].kept, loop, loop.iterations):
                self.carried.append((growth, drift.steps / drift.iterations))

    def _pass_over(self, loop: FollowedLoop, iterations: int) -> int | None:
        """How many items were left, if they ran out."""
        start = perf_counter()
        deadline = start + _SECONDS_OF_DATA - self._seconds_spent[loop.site]
        with self._recorder.discarding():
            loop.iterator, found = skip(loop.iterator, iterations, deadline)
        self._seconds_spent[loop.site] += perf_counter() - start
        return found

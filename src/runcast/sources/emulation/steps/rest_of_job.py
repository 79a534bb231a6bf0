"""What follows a script's first steps: whether to look at it, when to stop looking, and how long the job is."""

from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from runcast.sources.emulation.ahead.growth import Holding, has_just_grown
from runcast.sources.emulation.ahead.largest_batch import LargestBatch
from runcast.sources.emulation.ahead.looking_ahead import LookAhead
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.step_log import StepLog, varies_by_chance
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.patching import around
from runcast.sources.emulation.steps.trainers import (
    Epochs,
    RunningTrainer,
    StepCount,
    length_in_settings,
    running_epochs,
    running_trainer,
)
from runcast.sources.emulation.user_code import UserCode
from runcast.sources.tracing.live import LiveRecording

CHECK_SECONDS = 5  # between two checks that the script still uses its GPU

_MOST_OPS = 60_000
_MOST_OPS_WITHOUT_A_STEP = 20_000
_STEPS_TO_SERVE = 3  # the largest batch, as a trainer may have fetched others already
_STEPS_FOR_GROWTH = 4
_MOST_UNFOLLOWED_STEPS = 4  # with no iteration of a followed loop: some library runs them
_PATIENT_CHECKS = 4
_WARM_UP_STEPS = 100  # a loop of fewer may be followed by the real one


class RestOfJob:
    def __init__(
        self, recorder: DeviceRecorder, live: LiveRecording, code: UserCode, log: StepLog, pass_ends: list[int]
    ) -> None:
        self.recorder, self._code, self.log, self._pass_ends = recorder, code, log, pass_ends
        self.ahead = LookAhead(recorder, live, log, pass_ends)
        self._loaders: dict[int, LoopSite] = {}
        self.reset()

    def reset(self) -> None:
        self.log.clear()
        self.ahead.reset()
        self.trainer: RunningTrainer | None = None
        self.setting: StepCount | None = None
        self.epochs: Epochs | None = None
        self.has_an_answer = False  # so whatever goes wrong from now on is no error
        self.batches_vary = False
        self.largest_batch = LargestBatch()
        self.largest_span = range(0)  # the ops of the steps that were given it
        self.trains_on = False  # after it was made to leave its loops
        self._most_position = self._idle_ops = self._checked_position = self._idle_checks = 0
        self._deadline = 0.0

    @property
    def is_looking(self) -> bool:
        return self.ahead.start is not None

    def install(self) -> None:
        self.ahead.install()

        @around(DataLoader, "__iter__")
        def follow_loader(original: Any, loader: Any) -> Any:
            """A trainer's evaluation has no loop in the script."""
            batches = original(loader)
            if self.trainer is None or not self.ahead.is_winding_down:
                return batches
            site = self._loaders.setdefault(id(loader), LoopSite("", 0, 0))
            return self.ahead.follow(site, batches) or batches

    def add_step(self, shapes: frozenset[Any], size: int) -> None:
        log = self.log
        if self.largest_batch.is_served:
            self._after_largest_batch(size)
            return
        log.add(shapes, size)
        if self.is_looking:
            return
        log.kept.append(Holding(len(log.sizes), self.recorder.position(), self.ahead.memory.since(0, self)))
        if len(log.sizes) <= 2 or not self.ahead.nest:
            self.trainer, self.setting = running_trainer(), length_in_settings(self._code)
            self.epochs = None if self.trainer else running_epochs()

    def needs_more_steps(self) -> bool:
        """Whether more steps must run to tell a leak from a value that is kept once."""
        return len(self.log.sizes) < _STEPS_FOR_GROWTH and has_just_grown(self.log.kept)

    def can_look(self) -> bool:
        return self._trainer_can_stop() or (self.ahead.is_in_a_loop and self._follows_the_steps())

    def _trainer_can_stop(self) -> bool:
        return self.trainer is not None and self.trainer.can_stop

    def _follows_the_steps(self) -> bool:
        steps = self.log.run_by(self.recorder.position())
        return steps - self.log.run_by(self.ahead.snapshot_position) < _MOST_UNFOLLOWED_STEPS

    def begin(self, step_ops: int, seconds: float) -> None:
        most_ops = max(_MOST_OPS, 5 * step_ops // 2) if self.ahead.has_hints else _MOST_OPS
        self.ahead.begin(most_ops, step_ops)
        self._checked_position = self.recorder.position()
        self._idle_ops = max(_MOST_OPS_WITHOUT_A_STEP, 3 * step_ops)
        self._most_position = self._checked_position + most_ops + self._idle_ops
        self._deadline = perf_counter() + seconds
        self.largest_span = range(self._checked_position, self._checked_position)
        self.batches_vary = self.log.changes > 1 or varies_by_chance(self.log.sizes)
        if self.batches_vary:
            with self.recorder.discarding():
                self.largest_batch.search()
        self.ahead.is_paused = self.largest_batch.is_served
        if not self.ahead.is_paused:
            self._stop_trainer()

    def _after_largest_batch(self, size: int) -> None:
        log, span = self.log, range(self.largest_span.start, self.recorder.position())
        self.largest_span = span
        if size > max(log.sizes) or log.run_by(span.stop) - log.run_by(span.start) >= _STEPS_TO_SERVE:
            self.largest_batch.stop_serving()
            self.ahead.is_paused = False
            self._stop_trainer()

    def _stop_trainer(self) -> None:
        if self.trainer is not None and self._trainer_can_stop():
            self.trainer.stop()
            self.ahead.is_winding_down = True

    def is_over(self, *, after_a_pass: bool) -> bool:
        """Whether looking further would cost too much, or show nothing."""
        if after_a_pass and self.ahead.is_winding_down:
            self.trains_on = True
            return True
        position = self.recorder.position()
        if after_a_pass:
            return position > self._most_position or not (self.ahead.is_paused or self._follows_the_steps())
        last_pass = max([self.largest_span.start, *self._pass_ends[-1:]])
        return position > min(self._most_position, last_pass + self._idle_ops)

    def has_stalled(self) -> bool:
        """Whether to stop waiting for the script. Call it every `CHECK_SECONDS`.

        What a script does once it has trained is seldom worth waiting for.
        """
        position, self._checked_position = self._checked_position, self.recorder.position()
        self._idle_checks = self._idle_checks + 1 if position == self._checked_position else 0
        has_trained = self.ahead.is_winding_down or self.log.taken_by(position) > _WARM_UP_STEPS
        is_patient = self.ahead.is_in_a_loop or not has_trained or (self.trainer is not None and self.trainer.evaluates)
        return perf_counter() > self._deadline or self._idle_checks >= (_PATIENT_CHECKS if is_patient else 1)

"""Following a running script, and deciding when it has shown enough."""

import gc
import os
import re
import signal
import threading
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from runcast.sources.emulation.ahead.accumulating_trainers import skip_in_trainers
from runcast.sources.emulation.ahead.micro_batches import BackwardPass
from runcast.sources.emulation.ahead.rewriting import rewrite_on_load
from runcast.sources.emulation.ahead.source_facts import nodes_of
from runcast.sources.emulation.ahead.step_log import StepLog, shapes_of
from runcast.sources.emulation.cluster.recorded_layout import ObservedSharding
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU, HOST, THREAD, is_stand_in, place_of
from runcast.sources.emulation.patching import around, nothing
from runcast.sources.emulation.steps.host_training import HostWorkSeen
from runcast.sources.emulation.steps.models import Families, is_small_and_on_host
from runcast.sources.emulation.steps.out_of_memory import MemoryLimit
from runcast.sources.emulation.steps.repeats import Repeats
from runcast.sources.emulation.steps.rest_of_job import CHECK_SECONDS, RestOfJob
from runcast.sources.emulation.steps.time_limit import TimeLimit
from runcast.sources.emulation.steps.trainers import running_framework, running_library
from runcast.sources.emulation.user_code import UserCode
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.tracing.recorder.modules import in_backward
from runcast.sources.tracing.step_finding import cycle_ends, updates_by_hand


class _Effort(NamedTuple):
    """Recording stops at whichever comes first, once there is a step after the first."""

    steps: int
    ops: int


_ALIKE, _VARYING = _Effort(8, 6_000), _Effort(24, 80_000)
_MOST_UPDATES = 32  # to wait for an optimizer that has yet to step
_MOST_PASSES = 64  # without an optimizer or any change to the weights
_PATIENT_PASSES = 1024  # each of these restarts the clock
_MOST_MEMORY_ERRORS = 40
_MOST_ELEMENTS_READ = 2**24  # into NumPy or Python, while looking ahead
_PAUSE_SECONDS = 0.025  # between two operators: longer than any bookkeeping
_TRAINING_WORDS = re.compile(r"backward|optim|(?<!pre)train|^fit$", re.IGNORECASE)


@cache
def _mentions_training(file: str) -> bool:
    """Whether a file names training in its code, and not just in a comment or a string."""
    names = (getattr(node, field, None) for node in nodes_of(file) for field in ("id", "attr"))
    return any(_TRAINING_WORDS.search(name) for name in names if name)


class Watch:
    def __init__(self, gpu: EmulatedGpu, code: UserCode, finish: Callable[[str], NoReturn]) -> None:
        """`finish` is told why: "enough", "timeout", "host" or "memory"."""
        self.gpu, self.recorder, self._code, self.finish = gpu, gpu.recorder, code, finish
        self.live = LiveRecording(self.recorder)
        self.before_looking: Callable[[], None] = lambda: None  # the first steps are recorded, and more is to run
        self.optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self.pass_ends: list[int] = []
        self.generations: list[range] = []  # the ops of each generate() that really ran
        self.setup_highs: list[tuple[int, str]] = []
        self.rest = RestOfJob(self.recorder, self.live, code, StepLog(self._logged_ends), self.pass_ends)
        self.repeats = Repeats(self.recorder, code, self.live.calls, self.pass_ends)
        self._time_limit = TimeLimit(self.rest.ahead.progress, self.recorder.position)
        self.memory_limit = MemoryLimit(self.recorder.storages, code, gpu.job.memory_limit_bytes)
        self.framework = "pytorch"
        self.library = ""  # that runs the backward passes
        self.sharding = ObservedSharding()
        self.loading_seconds = [0.0]  # of each step
        self.uploaded_bytes: list[int] = []  # without blocking, by the end of each step
        self.ran_on_host = self.closed = False
        self._on_host = HostWorkSeen()
        self._shapes: list[frozenset[Any]] = []  # of each step's backward passes
        self._pending_shapes: set[Any] = set()
        self._pending_passes: list[BackwardPass] = []
        self._start: int | None = None  # the position at which the setting up ended
        self._stepped: set[int] = set()  # optimizers, by id
        self._batches: Counter[int] = Counter()  # by the model that took them
        self._cycle_optimizers = 0
        self._process = os.getpid()
        self._last_seconds = perf_counter()

    @property
    def start(self) -> int:
        return self._start or 0

    def _logged_ends(self) -> list[int]:
        """Updates that are written by hand are found only afterwards, so until then each pass is a step."""
        return cycle_ends(self.live.updates) if self.optimizers or self.live.updates else self.pass_ends

    def install(self) -> None:
        rewrite_on_load(self._code)
        self.rest.install()
        self._time_limit.install()
        skip_in_trainers(self.rest.ahead.passes, self.generations)
        self.recorder.modules.outermost = Families().outermost
        self.recorder.on_record, self.live.on_update = self._on_record, self._on_update
        self.gpu.on_replay, self.gpu.on_read = self._on_replay, self._on_read
        around(nn.Module, "__call__")(self._call)
        around(torch.autograd, "_engine_run_backward")(self._backward)

        @around(torch.optim.Optimizer, "__init__")
        def enlist(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.optimizers.add(optimizer)

        register_optimizer_step_pre_hook(lambda optimizer, *_: self._stepped.add(id(optimizer)))
        signal.signal(signal.SIGALRM, self._on_alarm)
        self.allow(self.gpu.job.timeout_seconds)

    def allow(self, seconds: float) -> None:
        if self.rest.is_looking and not self.closed:
            seconds = min(seconds, CHECK_SECONDS)
        self._time_limit.restart(seconds)

    def _on_alarm(self, *_: object) -> None:
        if THREAD.candid:  # in the middle of an operator
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        elif not self._time_limit.has_run_out(is_patient=self._is_patient()):
            return
        elif not self.rest.is_looking:
            self.finish("timeout")
        elif self.rest.has_stalled():
            self.finish("enough")
        else:
            self.allow(self.gpu.job.timeout_seconds)

    def _is_patient(self) -> bool:
        """A script that only runs a model has an answer at the limit, and one that never updates has none to come."""
        is_between_steps = bool(self.pass_ends or self.optimizers) or not self._has_used_gpu() or self.may_train()
        return is_between_steps and not self.rest.is_looking and len(self.pass_ends) <= _PATIENT_PASSES

    def _on_first_steps(self, steps: int) -> None:
        """Finishes or starts to look ahead, now that the steps are enough for an answer."""
        step_ops = (self.recorder.position() - self.start) // max(1, steps)
        if not self.rest.can_look() or (not self.pass_ends and step_ops > _ALIKE.ops):
            self.finish("enough")
        self.rest.has_an_answer = True
        self.before_looking()
        self.rest.begin(step_ops, self.gpu.job.timeout_seconds)
        self.allow(self.gpu.job.timeout_seconds)

    def _run_out_of_memory(self) -> NoReturn:
        """All that the script has tried so far is forgotten, unless it was only evaluating."""
        error, recorder = self.memory_limit.error(), self.recorder
        self.gpu.asked.add("total_memory")
        if len(self.memory_limit.error_lines) > _MOST_MEMORY_ERRORS:
            self.finish("memory")
        if self._is_evaluating():
            for block in recorder.storages.blocks_since(self.live.calls[-1].start):
                recorder.storages.discard(block)
            raise error
        self.live.abandon_step()
        self.rest.reset()
        for seen in (self.live.updates, self.pass_ends, self.generations, self.uploaded_bytes, self._shapes):
            seen.clear()
        self._pending_shapes.clear()
        self._stepped.clear()
        self._batches.clear()
        self.loading_seconds, self.setup_highs, self.repeats.first_skip = [0.0], [], None
        self._start, self._pending_passes, self._cycle_optimizers = None, [], 0
        recorder.storages.lasting_since = -1
        self.allow(self.gpu.job.timeout_seconds)
        raise error

    def _is_evaluating(self) -> bool:
        is_forward = self.recorder.phase == "forward" and not in_backward()
        return bool(self.pass_ends and self.recorder.modules.stack) and is_forward and not torch.is_grad_enabled()

    def _on_replay(self) -> None:
        """Ends the run at a CUDA graph's replay, in which none of the script's code runs."""
        if len(self._shapes) > 1:
            self.finish("enough")
        self.gpu.refuse("a CUDA graph that is replayed before two whole steps have run without it")

    def _on_read(self, elements: int) -> None:
        """Stops looking ahead at a huge read, such as all the logits. Making those up would fill the memory."""
        if self.rest.is_looking and elements > _MOST_ELEMENTS_READ:
            self.finish("enough")

    def loaded(self, seconds: float, workers: int) -> None:
        self.loading_seconds[-1] += seconds / workers
        self._last_seconds = perf_counter()

    def _on_record(self, call: Any) -> None:
        recorder = self.recorder
        pause = recorder.began_seconds - max(self._last_seconds, self.rest.ahead.passes.skipped_seconds)
        self._last_seconds = perf_counter()
        if pause > _PAUSE_SECONDS and not recorder.modules.stack and recorder.phase == "forward" and not in_backward():
            self.loading_seconds[-1] += pause
        if self.closed or recorder.muted:
            return
        if self.memory_limit.is_exceeded() and (not self.rest.log.skips or self._is_evaluating()):
            self._run_out_of_memory()
        is_setting_up = self._start is None and not self.memory_limit.error_lines
        if is_setting_up and (held := recorder.storages.made_bytes) > (self.setup_highs or [(0, "")])[-1][0]:
            self.setup_highs.append((held, self._code.line()))

    def _begin(self, position: int) -> None:
        if self._start is None:
            self._start = position
            gc.collect()
            gc.freeze()
            gc.disable()  # it would free tensors at moments that vary from run to run

    def _call(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if recorder.modules.stack or THREAD.candid or in_backward() or self.repeats.busy:
            return original(module, *args, **kwargs)
        weight = next(module.parameters(), None)
        if weight is None:
            return original(module, *args, **kwargs)
        self.ran_on_host |= place_of(weight) == HOST
        if is_small_and_on_host(module):
            return self._run_on_host("forward", original, module, *args, **kwargs)
        self._begin(recorder.position())
        if threading.current_thread() is not threading.main_thread() and place_of(weight) == GPU:
            self.gpu.refuse("a model that runs outside the main thread")
        if self.rest.is_looking:
            self._look_at_later_call()
            return original(module, *args, **kwargs)
        if len(self._shapes) > 1 or (self.pass_ends and (self.generations or not self.optimizers)):
            self._look_at_evaluation()
            return original(module, *args, **kwargs)
        is_new = self.repeats.is_new_batch(args, kwargs)
        if is_new and not self.pass_ends:
            self._look_at_inference(module)
        return self.repeats.call(original, module, args, kwargs, is_new=is_new)

    def _run_on_host(self, kind: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a pass that is no part of any step. Many of them, and none on the GPU, end the run."""
        self.ran_on_host = True
        with self._on_host.counting(kind):
            result = original(*args, **kwargs)
        is_all_it_does = self._on_host.is_more_than_a_test(kind) and not self._has_used_gpu()
        if is_all_it_does and (kind == "backward" or not (self.optimizers or self.may_train())):
            self.finish("host")
        return result

    def _has_used_gpu(self) -> bool:
        return bool(self.pass_ends) or any(call.input and call.input.size_bytes for call in self.live.calls)

    def _look_at_later_call(self) -> None:
        if self.rest.is_over(after_a_pass=False):
            self.finish("enough")
        storages = self.recorder.storages
        if torch.is_grad_enabled() and self.live.updates and storages.lasting_since < self.live.updates[-1].end:
            storages.lasting_since = self.recorder.position()
            self.live.let_go()

    def _look_at_evaluation(self) -> None:
        """Cuts a long evaluation after the first steps short, once it has shown its memory."""
        ends = cycle_ends(self.live.updates)
        if len(ends) > 1 and not self.gpu.job.steps and self.pass_ends[-1] < ends[-1] and not self.generations:
            longest = max(end - start for start, end in pairwise(ends))
            if self.recorder.position() - ends[-1] > max(4 * longest, 3 * _ALIKE.ops):
                self._on_first_steps(len(ends))

    def _look_at_inference(self, module: nn.Module) -> None:
        """Decides at each new batch whether to stop a script that shows no sign of training."""
        done, self._batches[id(module)] = self._batches[id(module)], self._batches[id(module)] + 1
        wanted = self.gpu.job.steps or (1 if self.recorder.position() > _VARYING.ops / 4 else _VARYING.steps)
        if done <= wanted:
            gc.collect()
        if done >= wanted and not self.optimizers and not self.may_train():
            self._on_first_steps(done)

    def may_train(self) -> bool:
        return any(_mentions_training(frame.f_code.co_filename) for frame in self._code.frames())

    def _backward(self, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return original(outputs, *args, **kwargs)
        if os.getpid() != self._process:
            self.gpu.refuse("training in a process that it starts itself. Launch as torchrun or mp.spawn does")
        places = {place_of(each) for each in outputs if isinstance(each, torch.Tensor)}
        if places == {HOST} and not self._has_used_gpu():
            self._start = None
            if any(map(is_stand_in, outputs)) and kwargs.get("accumulate_grad", True):
                original = nothing  # autograd refuses gradients from stand-ins for real tensors
            return self._run_on_host("backward", original, outputs, *args, **kwargs)
        start = self.recorder.position()
        self._begin(0)
        result = original(outputs, *args, **kwargs)
        calls = [op.call for op in self.recorder.ops_since(start)]
        size = sum(each.elements for call in calls for each in call.outputs)
        done = BackwardPass(self.recorder.position(), shapes_of(calls), size)
        self._pending_shapes.update(done.shapes)
        self._pending_passes.append(done)
        if self.optimizers:
            self.rest.ahead.passes.passes.append(done)
        if kwargs.get("accumulate_grad", True) or not self.optimizers:
            self.pass_ends.append(self.recorder.position())
            self._on_pass()
        return result

    def _on_pass(self) -> None:
        passes = len(self.pass_ends)
        if passes == 1:
            self.framework, self.library = running_framework(), running_library(self._code)
        if passes <= _PATIENT_PASSES:
            self.allow(self.gpu.job.timeout_seconds)
        if not self.optimizers and not self.live.updates:
            self._log_step()
        if self.rest.is_looking:
            if self.rest.is_over(after_a_pass=True):
                self.finish("enough")
            return
        if self.live.updates or not self._is_time_to_look_for_updates(passes):
            return
        ends = updates_by_hand(self.recorder.segment(), unfinished=True)
        self._last_seconds = perf_counter()
        enough = len(ends) > (self.gpu.job.steps or 1 if self.recorder.position() > _VARYING.ops else 8)
        if enough or (not self.optimizers and passes >= _MOST_PASSES and len(ends) != 1):
            self._on_first_steps(passes)

    def _is_time_to_look_for_updates(self, passes: int) -> bool:
        """Finding updates that were written by hand takes the whole recording, so it is tried ever more seldom."""
        fewest = 16 if self.optimizers else 3
        return passes >= fewest and (passes == 3 or passes.bit_count() == 1)

    def _log_step(self) -> None:
        size = round(sum(each.size * each.times for each in self._pending_passes))
        self.rest.add_step(frozenset(self._pending_shapes), size)
        self._pending_shapes.clear()
        self._pending_passes.clear()

    def _log_loading(self) -> None:
        """The micro-batches that were skipped would have loaded as much as those that ran."""
        factor = 1.0 if self.rest.ahead.passes.loads_all else fmean(each.times for each in self._pending_passes)
        copied_bytes, self.recorder.overlapped_bytes = self.recorder.overlapped_bytes, 0
        self.uploaded_bytes.append(sum(self.uploaded_bytes[-1:]) + round(factor * copied_bytes))
        self.loading_seconds[-1] *= factor
        self.loading_seconds.append(0.0)

    def _on_update(self) -> None:
        updates, job = self.live.updates, self.gpu.job
        if self._on_host and not self._pending_shapes and not self._has_used_gpu():
            updates.clear()
            self._stepped.clear()
            return
        self.rest.ahead.on_update()
        stepped = (group for each in self.optimizers if id(each) in self._stepped for group in each.param_groups)
        if any(is_stand_in(each) and place_of(each) == HOST for group in stepped for each in group["params"]):
            self.gpu.refuse("an optimizer that runs on the host. `runcast predict --offload optimizer` prices that")
        ends = cycle_ends(updates)
        if ends[-1] != updates[-1].end or not self._pending_shapes:
            return
        if len(self._stepped) > self._cycle_optimizers:  # what looked like steps so far were parts of the first
            self._cycle_optimizers = len(self._stepped)
            self._pending_shapes.update(*self._shapes)
            self._shapes.clear()
        self._shapes.append(frozenset(self._pending_shapes))
        if not self.pass_ends or self.pass_ends[-1] <= ends[max(0, len(ends) - 2)] < ends[-1]:
            self.pass_ends.append(ends[-1])  # the gradients came from autograd.grad
        self._log_loading()
        self.allow(job.timeout_seconds)
        gc.collect()
        self._log_step()
        self._last_seconds = perf_counter()
        if self.rest.is_looking:
            return
        effort = _VARYING if len(set(self._shapes)) > 1 else _ALIKE
        ops = self.recorder.position() - self.start
        missing = {id(each) for each in self.optimizers} - self._stepped
        if missing and len(updates) < _MOST_UPDATES and ops < _VARYING.ops:
            return
        least = 2 if self.generations else 1  # to tell a sample now and then from a rollout in every step
        is_enough = len(self._shapes) > (job.steps or (least if ops >= effort.ops else effort.steps))
        self.rest.has_an_answer = is_enough
        if is_enough and not self.rest.needs_more_steps():
            self._on_first_steps(len(self._shapes))

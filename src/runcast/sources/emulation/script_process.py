"""The process in which a script runs. It ends the moment that it has seen enough, wherever the script is."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.utils._device

from runcast.base.errors import RuncastError, describe
from runcast.sources.emulation.cluster.process_group import stand_in_for_groups
from runcast.sources.emulation.cluster.recorded_collectives import Collectives
from runcast.sources.emulation.cluster.replicas import stand_in_for_replicas
from runcast.sources.emulation.cuda.compiling import CompiledRegions
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.places import THREAD, switched_on
from runcast.sources.emulation.cuda.tensor_methods import patch_tensors
from runcast.sources.emulation.libraries.deferred_generation import Generations
from runcast.sources.emulation.libraries.installing import stand_in_for_libraries
from runcast.sources.emulation.patching import always, assign
from runcast.sources.emulation.process_records import ProcessRecord, end_command, is_emulation_running
from runcast.sources.emulation.script_errors import failure_of, places_of, print_traceback, status_of
from runcast.sources.emulation.script_job import (
    GAVE_UP_ON_MEMORY,
    OUTCOME_FILE,
    RANK_VARIABLES,
    TRACE_FILE,
    ScriptJob,
    save,
)
from runcast.sources.emulation.script_outcome import ScriptOutcome
from runcast.sources.emulation.steps.job_findings import JobFindings, ScriptEnding
from runcast.sources.emulation.steps.steady_step import SteadyStep
from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.emulation.user_code import UserCode
from runcast.sources.tracing.recorder.dispatch_mode import ScriptPlace
from runcast.trace.trace import Trace
from runcast.trace.trace_writing import write_trace


class _CommandGoesOn(BaseException):
    """The script has ended without training. Python shuts down as usual, so that all its files are written."""


class Emulation:
    def __init__(
        self, scratch: Path, job: ScriptJob, code: UserCode, record: ProcessRecord, *, is_whole_command: bool
    ) -> None:
        self.scratch, self.job, self.code, self.recorder = scratch, job, code, DeviceRecorder()
        self.gpu = EmulatedGpu(self.job, self.recorder, self.refuse)
        self.watch = Watch(self.gpu, self.code, self.finish)
        self.watch.before_looking = self._save_first_answer
        self.generations = Generations(self.watch)
        self._record, self._folder, self._is_whole_command = record, record.folder(scratch), is_whole_command
        self._steady: SteadyStep | None = None
        self._first_outcome = ScriptOutcome()
        self._recording, self._process = ExitStack(), os.getpid()
        self._exit_status: int | None = None  # is known once the script has come to its own end

    def end(self, error: BaseException | None) -> int:
        """Call it when the script has returned or raised. It returns only if the command is to go on."""
        self._exit_status = 0 if error is None else status_of(error)
        with suppress(_CommandGoesOn):
            if error is not None and self._exit_status:
                self._report(error)
            self.finish("ended")
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        return self._exit_status

    def install(self) -> None:
        gpu, recorder, regions = self.gpu, self.recorder, CompiledRegions()
        torch.utils._device._device_constructors()  # a default device applies to the functions that this finds now
        torch.set_num_threads(1)  # as under torchrun, and in a data loader's workers
        self._recording.enter_context(self.watch.live.watching())
        with recorder.unseen():
            gpu.install()
            patch_tensors(gpu)
            regions.install(gpu)
            stand_in_for_groups(gpu)
            stand_in_for_replicas(gpu, Collectives(gpu, self.watch.sharding))
            stand_in_for_libraries(gpu, self.watch, self.code, self.scratch)
            self.watch.install()
        self._wait_for_children()
        if self.job.runs_steps_in_full:
            assign(self.watch, may_train=always(True))  # the watch then waits for the training to come
        recorder.script_place = lambda: ScriptPlace(
            compiled=regions.covers_now(), stream=gpu.streams.current.stream_id, line=self.code.line()
        )

    def _wait_for_children(self) -> None:
        """While a process that this one started has the GPU, that one keeps the time limit."""
        on_alarm: Any = signal.getsignal(signal.SIGALRM)

        def unless_waiting(*args: Any) -> None:
            if not self.watch.pass_ends and is_emulation_running(
                self.scratch, since_seconds=self._record.started_seconds
            ):
                self.watch.allow(self.job.timeout_seconds)
            else:
                on_alarm(*args)

        signal.signal(signal.SIGALRM, unless_waiting)

    def _report(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyError) and error.args[:1] in zip(RANK_VARIABLES) and "RANK" not in os.environ:
            self._end(ScriptOutcome(error="It needs torchrun.", needs_torchrun=True))
        is_an_error = not self.watch.rest.has_an_answer and not self.watch.memory_limit.error_lines
        if is_an_error or os.environ.get("RUNCAST_TRACEBACK"):
            print_traceback(error, self.code)
        self.fail(failure_of(error, self.code), places_of(error))

    def refuse(self, need: str) -> NoReturn:
        where = f" at {line}" if (line := self.code.line()) else ""
        reason = f"needs what runcast cannot stand in for{where}: {need}."
        if os.getpid() != self._process and not self.watch.rest.is_looking:  # a forked worker ends the whole run
            save(ScriptOutcome(error=f"{self.job.name} {reason}"), self._folder / OUTCOME_FILE)
            self._record.save(self.scratch, "final")
            end_command(self.scratch)
        if self.watch.rest.has_an_answer:
            self.fail(reason)
        self._end(ScriptOutcome(error=f"{self.job.name} {reason}"))

    def fail(self, reason: str, lines: Sequence[tuple[str, int]] = ()) -> NoReturn:
        watch = self.watch
        has_a_step = watch.rest.has_an_answer or len(watch.loading_seconds) > 2  # one that follows the warm-up
        if has_a_step and not watch.closed and os.getpid() == self._process:
            self._finish(ScriptEnding("enough", reason, lines))
        if watch.memory_limit.error_lines:
            self._give_up_on_memory()
        self._end(ScriptOutcome(error=f"{self.job.name} {reason}"))

    def _give_up_on_memory(self) -> NoReturn:
        self._end(ScriptOutcome(error=GAVE_UP_ON_MEMORY, gave_up_on_memory=True))

    def finish(self, why: str) -> NoReturn:
        self._finish(ScriptEnding(why))

    def _finish(self, ending: ScriptEnding) -> NoReturn:
        watch, line, timed_out = self.watch, self.code.line(), ending.why == "timeout"
        watch.closed = THREAD.candid = True
        watch.allow(self.job.timeout_seconds)
        signal.setitimer(signal.ITIMER_REAL, 0)  # only the watchdog for native code is left
        if os.getpid() != self._process or ending.why == "memory":
            self._give_up_on_memory()
        if watch.rest.is_looking and self._steady is not None:
            self._end(self._later_outcome(self._steady, ending))
        try:
            outcome = self._save(self._trace(ending.why), ending)
        except RuncastError as error:
            limit = f" within the limit of {self.job.timeout_seconds:g} s" if timed_out else ""
            hint = " Raise --timeout if it needs longer." if timed_out else ""
            hint = f" It was at {line}.{hint}" if timed_out and line else hint
            self.fail(ending.failure or f"took no step{limit}: {str(error).removesuffix('.')}.{hint}")
        except Exception as error:  # the script must not get to catch it
            traceback.print_exc()
            self.fail(f"ran, but its step could not be worked out: {describe(error)}")
        is_error = ending.failure and not watch.rest.has_an_answer
        self._end(replace(outcome, error=f"{self.job.name} {ending.failure}") if is_error else outcome)

    def _save_first_answer(self) -> None:
        """Saves the answer from the first steps, which stands if the process dies while looking ahead."""
        with switched_on("candid"):
            try:
                found = self._trace("enough")
            except Exception:
                found = None
            if not isinstance(found, SteadyStep):
                self.finish("enough")
            note = "The script ended abruptly while runcast looked ahead. The answer is from its first steps."
            self._steady, self._first_outcome = found, self._save(found, ScriptEnding("enough"), [note])
            save(self._first_outcome, self._folder / OUTCOME_FILE)

    def _later_outcome(self, steady: SteadyStep, ending: ScriptEnding) -> ScriptOutcome:
        try:
            steady.add_later_steps()
            return self._save(steady, ending)
        except Exception as error:  # the script must not get to catch it, and the first answer is on disk
            traceback.print_exc()
            doubt = f"its later steps could not be worked out ({describe(error)})"
            first = self._first_outcome
            return replace(first, memory_outlook=replace(first.memory_outlook, doubt=doubt))

    def _save(self, found: SteadyStep | Trace, ending: ScriptEnding, notes: Sequence[str] = ()) -> ScriptOutcome:
        watch, outcome = self.watch, ScriptOutcome()
        if isinstance(found, SteadyStep):
            findings = JobFindings(watch.rest, self.code, found, ending)
            length, outcome = findings.length(), findings.outcome()
            found, notes = found.trace(length.steps if length else None), [*findings.notes(), *notes]
        notes = (*watch.memory_limit.notes(), *notes, *found.notes)
        trace = replace(found, name=self.job.name, notes=notes, cuda_graphs=self.gpu.uses_cuda_graphs)
        write_trace(trace, self._folder / TRACE_FILE, {})
        sent = watch.uploaded_bytes[: watch.rest.log.first_steps]
        return replace(
            outcome,
            asked=sorted(self.gpu.asked),
            setup_highs=watch.setup_highs,
            uploaded_bytes=(sent[-1] - sent[0]) / (len(sent) - 1) if len(sent) > 1 else 0,
            guarded_bytes=watch.memory_limit.guarded_bytes,
        )

    def _trace(self, why: str) -> SteadyStep | Trace:
        watch = self.watch
        if why == "timeout" and not watch.pass_ends and (watch.optimizers or watch.may_train()):
            raise RuncastError("it ran no backward pass")
        if why == "timeout" and len(watch.loading_seconds) == 2:
            raise RuncastError("it got no further than its first, which is a warm-up")
        if why == "timeout":
            where = f", at {line}" if (line := self.code.line()) else ""
            self.gpu.note(f"The script was stopped at the limit of {self.job.timeout_seconds:g} s{where}.")
        if self.generations.requests and not watch.pass_ends:
            with suppress(Exception):  # a mode of the script's own may lie above the recorder
                self._recording.close()
            torch.set_autocast_enabled("cpu", False)
            return self.generations.trace()
        on_gpu = any(call.end > call.start for call in watch.live.calls)
        if why == "host" or (watch.ran_on_host and not on_gpu):
            raise RuncastError("it keeps its model on the CPU, so a GPU would change nothing")
        if not on_gpu and not watch.pass_ends:
            raise RuncastError("it called no model on the GPU, and ran no backward pass")
        return SteadyStep(watch, why)

    def _end(self, outcome: ScriptOutcome) -> NoReturn:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        if os.getpid() != self._process:
            os._exit(0)
        state = self._state_after(outcome)
        save(replace(outcome, asked=sorted({*outcome.asked, *self.gpu.asked})), self._folder / OUTCOME_FILE)
        self._record.is_cut_short = self._exit_status is None or self.watch.rest.is_looking
        self._record.save(self.scratch, state)
        if state == "final":
            signal.setitimer(signal.ITIMER_REAL, 0)
            end_command(self.scratch)
        elif self._exit_status is not None and not self._is_whole_command:
            raise _CommandGoesOn
        os._exit(0)

    def _state_after(self, outcome: ScriptOutcome) -> str:
        if self.watch.pass_ends or outcome.needs_torchrun or outcome.gave_up_on_memory:
            return "final"
        if not outcome.error:
            return "answered"
        if self._exit_status is None:  # it was refused, or ran out of time
            return "final"
        return "failed" if self._exit_status else "idle"

"""What a run has shown of the whole job, and what it leaves unknown."""

import linecache
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

from runcast.sources.emulation.ahead.growth import growths_in
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.source_facts import evaluates_by_the_clock
from runcast.sources.emulation.ahead.step_log import varies_by_chance
from runcast.sources.emulation.script_outcome import ScriptOutcome
from runcast.sources.emulation.steps.rest_of_job import RestOfJob
from runcast.sources.emulation.steps.steady_step import SteadyStep
from runcast.sources.emulation.steps.trainers import UNFREEZES, StepCount
from runcast.sources.emulation.user_code import UserCode
from runcast.trace.trace import MemoryOutlook


class ScriptEnding(NamedTuple):
    why: str  # "ended" if the script ran to its end, "enough" if it was stopped, "timeout" or "host"
    failure: str = ""  # such as "failed at train.py:12: KeyError: 'x'"
    failed_lines: Sequence[tuple[str, int]] = ()  # its traceback


class JobFindings:
    def __init__(self, rest: RestOfJob, code: UserCode, steady: SteadyStep, ending: ScriptEnding) -> None:
        self._rest, self._ahead, self._code, self._steady, self._ending = rest, rest.ahead, code, steady, ending
        ahead = rest.ahead
        failed_in_a_loop = any(
            file == site.file and site.line <= line <= site.end_line
            for site in ahead.nest
            for file, line in ending.failed_lines
        )
        left_its_loops = bool(ahead.nest) and not ahead.is_in_a_loop_of_steps and not failed_in_a_loop
        self._has_trained = (ending.why == "ended" or left_its_loops) and not ahead.is_winding_down
        self._saw_last_step = self._has_trained and ahead.endless is None and ahead.left_early is None

    def length(self) -> StepCount | None:
        rest, ahead, steady = self._rest, self._ahead, self._steady
        if not steady.trains:
            return None
        if rest.trainer is not None:
            return rest.trainer.length
        if ahead.endless is not None:
            return None
        source = f"the loops around {self._place(ahead.nest[-1])}" if ahead.nest else "running it"
        counted = rest.log.taken_by(steady.end_position) if self._has_trained else ahead.projected
        if counted:
            return StepCount(max(1, round(counted / steady.logged_per_step)), source)
        if rest.epochs is not None and not ahead.nest:
            return StepCount(max(1, round(rest.epochs.batches / steady.micro_batches)), "the trainer's epochs")
        return None if ahead.nest else rest.setting

    def outcome(self) -> ScriptOutcome:
        length = self.length()
        outlook = MemoryOutlook(
            doubt=self._doubt(),
            may_meet_larger_batches=varies_by_chance(self._first_sizes()) and not self._rest.largest_batch.searched_all,
            first_steps=len(self._first_sizes()),
        )
        return ScriptOutcome(
            total_steps_source=length.source if length else self._why_no_length(),
            steps_seen=self._steady.steps_seen,
            saw_last_step=self._saw_last_step,
            memory_outlook=self._with_growth(outlook, length),
        )

    def notes(self) -> list[str]:
        notes, ahead = [], self._ahead
        if self._ending.failure and self._rest.has_an_answer:
            failure = self._ending.failure.removesuffix(".")
            cause = " Skipping steps may be the cause." if self._rest.log.skips else ""
            notes.append(
                f"While runcast looked ahead, the script {failure}.{cause} The answer is from what ran before."
            )
        elif ahead.left_early is not None:
            place = self._place(ahead.left_early)
            notes.append(f"The loop at {place} may end early, on values that are made up here. It is counted in full.")
        if searched := self._rest.largest_batch.searched:
            which = "all" if self._rest.largest_batch.searched_all else "the first"
            notes.append(f"The memory allows for the largest of {which} {searched:,} batches of an epoch.")
        if self._rest.trains_on:
            notes.append("The script trains on after these steps. That part is not in the job.")
        return notes

    def _first_sizes(self) -> list[int]:
        return self._rest.log.sizes[: self._rest.log.first_steps]

    def _place(self, site: LoopSite) -> str:
        return self._code.place(site.file, site.line)

    def _why_no_length(self) -> str:
        if (site := self._ahead.endless) is not None:
            return f"the loop at {self._place(site)} has no end that shows"
        return "neither its loops nor its settings tell"

    def _doubt(self) -> str:
        """Why its memory may rise later, where the script or its steps suggest so."""
        ahead, steady, trainer = self._ahead, self._steady, self._rest.trainer
        if not steady.trains:
            return ""
        if ahead.compounds or self._still_grows():
            return "its steps were still growing, and runcast could not follow them to their largest"
        if self._rest.trains_on:
            return "its later training was not seen"
        ran_through = self._ending.why == "ended" and not ahead.is_winding_down
        evaluates = (trainer is not None and trainer.evaluates) or ahead.has_hints
        evaluates = evaluates or (self._rest.epochs is not None and self._rest.epochs.evaluates)
        was_stopped = ahead.is_winding_down and self._ending.why == "ended" and trainer is not None
        if evaluates and not steady.evaluated and not ran_through and not was_stopped:
            return "its evaluation was not reached"
        if not steady.evaluated and any(evaluates_by_the_clock(site.file) for site in ahead.nest):
            return "its evaluation waits for the clock, and was not reached"
        sources = ("".join(linecache.getlines(site.file)[site.line :]) for site in ahead.nest)
        may_unfreeze = any(map(UNFREEZES.search, sources)) or (trainer is not None and trainer.may_unfreeze)
        if may_unfreeze and not self._saw_last_step and not all(each.trainable for each in steady.parameters):
            return "it may unfreeze parameters in steps that were not reached"
        return ""

    def _still_grows(self) -> bool:
        log = self._rest.log
        sizes, first_steps = log.sizes, log.first_steps
        changes = [after - before for before, after in pairwise(sizes)]
        rises = [at for at, change in enumerate(changes) if change > 0]
        if len(rises) < 3 or min(changes) < 0 or len(changes) - rises[-1] > rises[-1] - rises[-2]:
            return False
        if not self._saw_last_step:
            return True
        # What makes them grow may have stood still while steps were skipped.
        first_rise = (sizes[first_steps - 1] - sizes[0]) / max(1, first_steps - 1)
        skipped = sum(skip.steps for skip in log.skips)
        return skipped > 10 * len(sizes) and sizes[-1] - sizes[0] <= 3 * first_rise * len(sizes)

    def _with_growth(self, outlook: MemoryOutlook, length: StepCount | None) -> MemoryOutlook:
        log, ahead = self._rest.log, self._ahead
        rates = [(growth.rise_bytes / growth.interval / steps, growth.line) for growth, steps in ahead.carried if steps]
        is_over = self._has_trained and ahead.endless is None
        if rates and is_over:
            return replace(outlook, growth_bytes=max(rates)[0], growth_line=max(rates)[1])
        shapes_change = log.changes > 0 or varies_by_chance(log.sizes)
        growths = [] if is_over else growths_in(self._rest.recorder, log.kept, shapes_change=shapes_change)
        rates = [(growth.rise_bytes / growth.interval, growth.line) for growth in growths] or rates
        if not rates:
            return outlook
        growth_bytes, line = sum({line: rate for rate, line in rates}.values()), max(rates)[1]
        most_steps = ahead.memory.most_bytes(line) / growth_bytes
        steps = min(most_steps, length.steps if length else inf)
        return replace(outlook, growth_bytes=growth_bytes, growth_line=line, unseen_growth_steps=min(steps, 1e15))

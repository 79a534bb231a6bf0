"""Choosing, among the processes of a command that has ended, the one that speaks for it."""

import signal
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runcast.sources.emulation.process_records import Journal, ProcessRecord, records_in
from runcast.sources.emulation.script_job import OUTCOME_FILE, TRACE_FILE, ScriptJob
from runcast.sources.emulation.script_outcome import ScriptOutcome, outcome_in


class Answer(NamedTuple):
    outcome: ScriptOutcome
    record: ProcessRecord | None = None
    trace_file: Path | None = None
    notes: tuple[str, ...] = ()


def answer_in(scratch: Path, job: ScriptJob, seconds: float) -> Answer:
    """The first process that trained, or else the last that failed, or else the last that ran a model."""
    journal, records = Journal(scratch), records_in(scratch)
    outcomes = {each.pid: _outcome_of(each, scratch) for each in records}
    status = next(iter(journal.values("status")), 0)

    def in_state(*states: str) -> list[ProcessRecord]:
        return [each for each in records if each.state in states]

    # One that died while it looked ahead has left the answer from its first steps.
    final = in_state("final") + [each for each in in_state("running") if outcomes[each.pid]]
    failed = [each for each in in_state("failed", "running") if status or not each.is_snippet]
    is_stuck = bool(journal.values("stuck"))
    others = [*in_state("answered")[::-1], *([] if status or is_stuck else in_state("idle")[::-1])]
    if refusals := journal.values("refusal"):
        return Answer(ScriptOutcome(error=refusals[0]))
    if (chosen := next(iter([*final, *failed[::-1], *others]), None)) is None:
        return Answer(ScriptOutcome(error=_without_a_script(job, status, is_stuck=is_stuck)))
    outcome = outcomes[chosen.pid] or ScriptOutcome(error=_sudden_end(chosen.name, job, status, seconds))
    asked = {*journal.values("asked"), *(name for each in outcomes.values() if each for name in each.asked)}
    notes = journal.values("note")
    if chosen.state == "answered" and status:
        notes.append(f"The answer is for {chosen.name}, which trains nothing. The command then {_ending(status)}.")
    for earlier in failed:
        has_ended_first = earlier.pid in journal.values("failed") and _is_before(journal, earlier, chosen)
        if has_ended_first and (failure := outcomes[earlier.pid]) and failure.error:
            notes.append(f"Before that, {failure.error.removesuffix('.')}.")
    trace_file = chosen.folder(scratch) / TRACE_FILE
    return Answer(replace(outcome, asked=sorted(asked)), chosen, trace_file if trace_file.exists() else None, (*notes,))


def may_lack_a_steps_files(scratch: Path) -> bool:
    """Whether the command failed after a step that only ran a model, and that was cut short."""
    records = records_in(scratch)
    if not any(each.state == "answered" and each.is_cut_short for each in records):
        return False
    has_failed = any(Journal(scratch).values("status")) or any(each.state == "failed" for each in records)
    return has_failed and not any(each.state == "final" for each in records)


def _is_before(journal: Journal, earlier: ProcessRecord, chosen: ProcessRecord) -> bool:
    """A parent that only passes on its child's failure ends after it."""
    order = [*journal.values("failed"), chosen.pid]
    return order.index(earlier.pid) < order.index(chosen.pid)


def _outcome_of(record: ProcessRecord, scratch: Path) -> ScriptOutcome | None:
    if record.failure:
        return ScriptOutcome(error=record.failure)
    path = record.folder(scratch) / OUTCOME_FILE
    return outcome_in(path) if path.exists() else None


def _without_a_script(job: ScriptJob, status: int, *, is_stuck: bool) -> str:
    if is_stuck:
        limit = f"{job.timeout_seconds:g} s"
        return f"{job.title} took no step within the limit of {limit}. Raise --timeout if it needs longer."
    if status:
        return f"{job.title} {_ending(status)}, before it had shown a step."
    return f"{job.title} took no step: it ended, and no Python process in it used a GPU."


def _sudden_end(name: str, job: ScriptJob, status: int, seconds: float) -> str:
    if status == 1 and seconds > job.timeout_seconds:  # its own watchdog
        how = f"was stuck in native code past the limit of {job.timeout_seconds:g} s"
    else:
        how = _ending(status) if status else "ended abruptly"
    return f"{name} {how}, before it had shown a step."


def _ending(status: int) -> str:
    return f"was ended by {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"

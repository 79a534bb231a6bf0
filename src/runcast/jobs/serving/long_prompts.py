"""The settings that an engine without chunked prefill must be started with, where a load's prompts are long."""

from runcast.jobs.serving.traffic import Traffic
from runcast.step.job import Job


def with_room_for_prompts(job: Job, traffic: Traffic) -> tuple[Job, tuple[str, ...]]:
    """Only what the user left open is changed, and the notes say what."""
    facts, settings, (prompt, _) = job.engine.facts, job.server, traffic.longest
    if facts.chunked_prefill or settings.enable_chunked_prefill is not None:
        return job, ()
    if not (facts.refuses_long_prompts or facts.budget_covers_context):
        return job, ()
    if not settings.max_num_batched_tokens:
        if facts.budget_covers_context or prompt <= facts.max_num_batched_tokens:
            return job, ()
        note = f"Start {job.runtime.name} with max_num_batched_tokens of {prompt:,}, since a step must hold a prompt."
        return job.changed(max_num_batched_tokens=prompt), (note,)
    needed = (settings.max_model_len or job.trace.max_context or 0) if facts.budget_covers_context else prompt
    if needed <= settings.max_num_batched_tokens:
        return job, ()
    note = f"Start {job.runtime.name} with chunked prefill, since it otherwise needs steps of {needed:,} tokens."
    return job.changed(enable_chunked_prefill=True), (note,)

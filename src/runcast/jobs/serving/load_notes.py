"""What a simulation assumed about its load."""

from collections.abc import Iterator

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.serving.fleet import CLIENT_DRIFT, Served, routing_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.traffic import Traffic


def load_notes(replica: Replica, traffic: Traffic, served: Served | None) -> Iterator[str]:
    yield from traffic.listed.notes
    if replica.job.runtime.name == "vllm" and replica.trace.options.compute_dtype == "fp32":
        yield "This is for fp32, but by default vLLM runs such a checkpoint in 16 bits. Set dtype to predict that."
    if traffic.drifts and replica.policy.mixed_batches:
        yield f"Answers' lengths vary by {CLIENT_DRIFT:.0%} either way, since real clients drift apart."
    entry = replica.prefill or replica
    if traffic.has_prefixes and entry.job.layout.dp > 1 and routing_of(replica, traffic) != "prefix":
        yield (
            "Requests go to replicas without regard to their prefixes, so many miss what another has cached. "
            "Routing by prefix would keep them together."
        )
    if replica.job.server.cpu_cache:
        if not (traffic.has_prefixes or traffic.load.prefix_tokens) or not entry.policy.prefix_caching:
            yield "No prefix is cached under this load, so the cache in the host's memory does nothing."
        elif replica.job.server.cpu_cache <= (own := entry.cache.capacity_bytes * entry.job.layout.tp):
            yield (
                f"The host's cache holds copies of what the devices' {format_bytes(own)} hold, so it helps only if it "
                "is the larger."
            )
    if traffic.pictured:
        tokens = traffic.pictured.checkpoint.image_tokens
        size = f"Each image is one tile of {tokens:,} tokens. " if tokens else ""
        yield f"{size}The images' encoder is counted, and fetching and resizing them is not. No measured run checks it."
    if served and served.is_cold:
        yield "So many conversations pause at once that the run did not see them all, so the cache may hit more often."
    if traffic.has_turns and traffic.load.pause_seconds is None and traffic.pause_seconds:
        yield f"A turn is taken to follow the last answer after {format_seconds(traffic.pause_seconds)} on average."
    if traffic.replays and traffic.listed.arrivals is None:
        yield "The requests have no arrival times, so they are all sent at once."

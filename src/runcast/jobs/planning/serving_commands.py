"""From a planned deployment to the commands that start it."""

from runcast.jobs.planning.checkpoints import checkpoint_of
from runcast.jobs.serving.fleet import routing_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import MAX_TOKENS
from runcast.jobs.serving.traced_replica import TracedReplica
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.routed_experts import dispatches_tokens
from runcast.runtimes.server_start import DeploymentStart, Role, ServeCommands, ServerStart
from runcast.step.serving import serving_of

# Of the predicted cache, the share that one request is allowed to fill when the engine is started.
_CONTEXT_SHARE = 0.9


def commands_for(replica: Replica, traffic: Traffic) -> ServeCommands:
    """Where the engine's file prints none, the notes give the limits of a step."""
    if isinstance(replica, TracedReplica):  # many servers batch such a model, each with a configuration of its own
        return ServeCommands((), (), None, (_how_to_start("each replica", replica),))
    engine, prefill = replica.job.engine, replica.prefill
    pools: dict[Role, Replica] = {"prefill": prefill, "decode": replica} if prefill else {"both": replica}
    if engine.server.commands is None:
        name = replica.job.runtime.name
        notes = [_how_to_start(name if role == "both" else f"{name} for {role}", pool) for role, pool in pools.items()]
        return ServeCommands((), (), None, tuple(notes))
    # Both pools must take the same requests.
    longest_cached = min(filter(None, (pool.longest_cached(_CONTEXT_SHARE) for pool in pools.values())), default=None)

    def server(role: Role) -> ServerStart:
        pool = pools[role]
        job, serving = pool.job, serving_of(pool.job)
        return ServerStart(
            role=role,
            servers=pool.groups,
            checkpoint=checkpoint_of(job.trace),
            trace=job.trace,
            layout=serving.layout,
            settings=job.server,
            node_devices=job.cluster.node_devices,
            has_images=traffic.pictured is not None,
            max_num_seqs=pool.policy.max_requests,
            max_num_batched_tokens=pool.policy.max_tokens,
            chunked_prefill=pool.policy.chunked,
            kv_cache_dtype=pool.kv_cache_dtype,
            memory_share=_memory_share(pool),
            dispatches_tokens=dispatches_tokens(serving.model, serving.layout),
            redundant_experts=serving.redundant_experts,
            longest_request=sum(traffic.longest),
            longest_cached=longest_cached,
        )

    routing = routing_of(replica, traffic)
    if prefill:
        return engine.server.commands(DeploymentStart(server("decode"), server("prefill"), routing), engine.release)
    return engine.server.commands(DeploymentStart(server("both"), None, routing), engine.release)


def _memory_share(pool: Replica) -> float | None:
    engine, needs = pool.job.engine, pool.cache.needs
    return engine.server.memory_share(engine.facts, needs) if engine.server.memory_share and needs else None


def _how_to_start(server: str, pool: Replica) -> str:
    tokens = f"{pool.policy.max_tokens:,} tokens and " if pool.policy.max_tokens < MAX_TOKENS else ""
    return f"Start {server} with steps of up to {tokens}{pool.policy.max_requests:,} requests."

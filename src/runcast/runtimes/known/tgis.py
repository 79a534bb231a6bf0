"""IBM's Text Generation Inference Server."""

from runcast.hardware.device import Device
from runcast.runtimes.passes.serving import SERVING_PASSES
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.serving_facts import Release, Server, ServingFacts


def _defaults(release: Release, device: Device, tp: int) -> ServingFacts:
    return ServingFacts(
        max_num_batched_tokens=16384,
        max_num_seqs=256,
        chunked_prefill=False,
        prefix_caching=False,
        mixed_batches=False,
        serves_at_scale=False,
        reserve_full_kv=True,
        async_scheduling=False,
        samples_in_python=True,
        launches_per_request=30,  # an estimate: it slices the cache, warps the scores and reads the token in a loop
        pages_cache=False,
        max_waiting_steps=24,
        decode_graph_tokens=0,
        prompt_graph_tokens=0,
        gpu_memory_utilization=0.9,
        page_tokens=16,
    )


RUNTIMES = (Runtime(name="tgis", passes=SERVING_PASSES, compiled=True, server=Server(defaults=_defaults)),)

"""A process group whose other ranks do not exist, and launchers that start rank 0 alone."""

import inspect
import os
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import device_mesh, distributed_c10d

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.patching import Inert, always, around, assign, nothing, on_import

_BACKEND = "fake"


def _in_memory(store: Any, *args: Any, **kwargs: Any) -> None:
    """A real one would open a port, and wait for the other ranks."""
    dist.HashStore.__init__(store)


def stand_in_for_groups(gpu: EmulatedGpu) -> None:
    _fake_groups(gpu)
    _adapt_parallel_libraries(gpu)
    assign(torch.multiprocessing, spawn=_spawn_rank_0, start_processes=_spawn_rank_0)


def _fake_groups(gpu: EmulatedGpu) -> None:
    asked = {"backend": "nccl"}

    def create(common: Any, options: Any) -> Any:
        make: Any = getattr(FakeProcessGroup, "_create_internal", FakeProcessGroup)
        return make(common.group_rank, common.group_size)

    dist.Backend.register_backend(_BACKEND, create, extended_api=True, devices=["cpu", "cuda"])

    @around(distributed_c10d, "init_process_group")
    def init_process_group(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        size = max(given.get("world_size") or -1, 0) or int(os.environ.get("WORLD_SIZE", gpu.job.gpus))
        if size > gpu.job.gpus:
            gpu.refuse(f"{size:,} processes. Give --gpus {size}")
        if given.get("backend") == "gloo" and size > 1:
            gpu.note("The script asks for gloo. Its collectives are priced as NCCL's, which are faster.")
        asked["backend"] = given.get("backend") or "nccl"
        gpu.world_size = size
        original(_BACKEND, store=dist.HashStore(), rank=0, world_size=size)

    @around(distributed_c10d, "_new_process_group_helper")
    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments.update(backend=dist.Backend(_BACKEND), backend_options=None, device_id=None)
        return original(*bound.args, **bound.kwargs)

    @around(dist, "get_backend")
    def get_backend(original: Any, *args: Any, **kwargs: Any) -> str:
        original(*args, **kwargs)
        return asked["backend"]

    def barrier(group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
        return Inert() if async_op else None

    def rendezvous(*args: Any, **kwargs: Any) -> Any:
        return iter([(dist.HashStore(), 0, int(os.environ.get("WORLD_SIZE", 1)))])

    for module in (dist, distributed_c10d):
        assign(module, init_process_group=distributed_c10d.init_process_group, is_nccl_available=always(True))
        assign(module, barrier=barrier, monitored_barrier=nothing, _set_pg_timeout=nothing, rendezvous=rendezvous)
    assign(device_mesh, init_process_group=dist.init_process_group)
    assign(dist, TCPStore=type("TCPStore", (dist.HashStore,), {"__init__": _in_memory}))
    assign(dist.ProcessGroup, barrier=Inert, set_timeout=nothing)


def _adapt_parallel_libraries(gpu: EmulatedGpu) -> None:
    @on_import("torch.distributed._functional_collectives")
    def wait_at_once(module: Any) -> None:
        """The lowering overlaps a collective until its result is read, so no wrapper has to put off the wait."""
        module._maybe_wrap_tensor = lambda tensor: tensor

    @on_import("torch.distributed.tensor._random")
    def draw_locally(module: Any) -> None:
        tracker = SimpleNamespace(distribute_region_enabled=False, _distribute_region=always(nullcontext()))
        assign(module, _rng_tracker=tracker, manual_seed=nothing)

    @on_import("torch.distributed.fsdp._flat_param")
    def keep_flat_parameters_in_reach(module: Any) -> None:
        """They remember the whole shapes. With use_orig_params, FSDP 1 leaves them out of its modules."""

        @around(module.FlatParamHandle, "__init__")
        def flatten(original: Any, handle: Any, *args: Any, **kwargs: Any) -> None:
            original(handle, *args, **kwargs)
            if handle._use_orig_params:
                vars(handle._fully_sharded_module)["_flat_param"] = handle.flat_param

    @on_import("torch.distributed.pipelining.stage")
    def refuse_pipelines(module: Any) -> None:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            gpu.refuse("pipeline parallelism, whose ranks differ from rank 0. `runcast predict --pp` prices that")

        module._PipelineStageBase.__init__ = refuse


def _spawn_rank_0(fn: Any, args: Any = (), *rest: Any, **options: Any) -> Any:
    fn(0, *args)
    return Inert()

"""The GPU that a script asks about: `torch.cuda` and `torch.accelerator`, answered from the catalogue."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from runcast.sources.emulation.cuda.cuda_streams import Streams
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.numbered_devices import take_numbers_as_gpus
from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.patching import Inert, always, around, assign, nothing
from runcast.sources.emulation.script_job import ScriptJob

# The same on every device in the catalogue, as far as scripts care.
_FIXED_PROPERTIES = {
    **{"warp_size": 32, "max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024, "uuid": "0"},
    **{"regs_per_multiprocessor": 65536, "shared_memory_per_block": 49152, "is_integrated": 0},
    **{"shared_memory_per_block_optin": 101376, "shared_memory_per_multiprocessor": 102400, "is_multi_gpu_board": 0},
    **{"gcnArchName": "", "pci_bus_id": 0, "pci_device_id": 0, "pci_domain_id": 0},
}
# They look at the device to choose kernels of their own, which changes no step.
_CURIOUS = ("torch", "triton", "bitsandbytes")


class EmulatedGpu:
    def __init__(self, job: ScriptJob, recorder: DeviceRecorder, refuse: Callable[[str], NoReturn]) -> None:
        """`refuse` ends the run, given what the script needs."""
        self.job, self.recorder, self.refuse = job, recorder, refuse
        self.device = torch.device(GPU, 0)
        self.asked: set[str] = set()
        self.streams = Streams(recorder.position, lambda: self.device, self._synchronize)
        self.most_bytes = 0
        self.world_size = 1
        self.uses_cuda_graphs = False
        self.on_replay: Callable[[], None] = nothing  # of a CUDA graph, after its first
        self.on_read: Callable[[int], None] = nothing  # before this many values are made up for the host
        self._settled = False
        recorder.on_gpu_named = self.named

    def note(self, text: str) -> None:
        self.recorder.notes[text] = None

    def fact(self, name: str) -> Any:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals is globals():
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _CURIOUS:
            self.asked.add(name)
        return self.job.gpu[name]

    def named(self, device: torch.device) -> torch.device:
        """The script's one GPU, which is the first that it names."""
        if device.index is None or device == self.device:
            self._settled = True
        elif device.index >= self.job.node_gpus:
            raise RuntimeError(f"CUDA error: invalid device ordinal. {device} needs --gpus {device.index + 1} or more.")
        elif self._settled:
            self.refuse(f"one process that drives several GPUs ({self.device} and {device})")
        else:
            self.device, self._settled = device, True
        return self.device

    def allocated_bytes(self, *device: Any, **named: Any) -> int:
        held = self.recorder.storages.live_bytes()
        self.most_bytes = max(self.most_bytes, held, self.recorder.storages.most_made_bytes)
        return held

    def install(self) -> None:
        if not torch.backends.cuda.is_built():
            take_numbers_as_gpus()
        self._describe_device()
        self._describe_memory()
        self._switch_streams()
        self._draw_numbers()
        self._mix_precision()

    def _describe_device(self) -> None:
        gpu, fact = self, self.fact

        class Properties:
            def __getattr__(self, name: str) -> Any:
                if name not in gpu.job.gpu and name not in _FIXED_PROPERTIES:
                    raise AttributeError(f"the stand-in for a GPU's properties has no {name}")
                return _FIXED_PROPERTIES[name] if name in _FIXED_PROPERTIES else fact(name)

            def __repr__(self) -> str:
                return f"_CudaDeviceProperties(name='{self.name}', total_memory={self.total_memory // 2**20}MB)"

        def set_device(device: Any) -> None:
            if not isinstance(device, int) or device >= 0:
                self.named(torch.device(GPU, device) if isinstance(device, int) else torch.device(device))

        def index(*args: Any) -> int:
            return self.device.index

        assign(torch.cuda, _lazy_init=nothing, init=nothing, _lazy_call=nothing, ipc_collect=nothing, _sleep=nothing)
        assign(torch.cuda, _exchange_device=index, _maybe_exchange_device=index, _is_compiled=always(True))
        assign(
            torch.cuda,
            is_available=always(True),
            is_initialized=lambda: self._settled,
            device_count=always(self.job.node_gpus),
            current_device=index,
            set_device=set_device,
            get_device_properties=always(Properties()),
            get_device_name=lambda *args, **kwargs: fact("name"),
            get_device_capability=lambda *args, **kwargs: (fact("major"), fact("minor")),
            is_bf16_supported=lambda *args, **kwargs: fact("bf16"),
            is_tf32_supported=lambda: fact("tf32"),
            get_arch_list=always([]),
            can_device_access_peer=always(True),
            synchronize=self._synchronize,
            cudart=Inert,
        )
        assign(torch.cuda, **dict.fromkeys(("utilization", "temperature", "power_draw", "clock_rate"), always(0)))
        assign(
            torch.cuda.nvtx, **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), nothing)
        )
        assign(torch.cuda.nccl, version=always((2, 27, 0)))
        assign(torch.backends.cuda, is_built=always(True))
        assign(torch.backends.cudnn.m, version=always(91000), is_available=always(True))  # type: ignore[attr-defined]
        assign(torch.backends.mps, is_available=always(False))
        assign(torch.version, cuda=torch.version.cuda or "12.8")
        assign(torch._C, _accelerator_getAccelerator=always(torch.device(GPU)), _accelerator_getDeviceIndex=index)
        assign(torch._C, _get_accelerator=always(torch.device(GPU)), _accelerator_setDeviceIndex=set_device)
        assign(torch._C, _accelerator_exchangeDevice=index, _accelerator_maybeExchangeDevice=index)
        assign(torch._C, _accelerator_synchronizeDevice=self._synchronize, _cuda_getDevice=index)
        assign(torch._C, _cuda_clearCublasWorkspaces=nothing, _accelerator_isAllocatorInitialized=always(False))
        assign(torch._C, _cuda_getCurrentRawStream=always(0), _cuda_getDeviceCount=torch.cuda.device_count)
        assign(torch.profiler, profile=Inert)

    def _synchronize(self, *device: Any, **named: Any) -> None:
        if not self.recorder.muted:
            self.recorder.record_logical("read_on_host", {}, [])

    def _empty_cache(self) -> None:
        if not self.recorder.muted:
            self.recorder.record_logical("empty_cache", {}, [])

    def _describe_memory(self) -> None:
        def most(*device: Any, **named: Any) -> int:
            return max(self.allocated_bytes(), self.most_bytes)

        def reset(*device: Any, **named: Any) -> None:
            self.most_bytes = self.recorder.storages.most_made_bytes = 0

        def free_and_total(*device: Any, **named: Any) -> tuple[int, int]:
            return max(0, self.fact("total_memory") - self.allocated_bytes()), self.fact("total_memory")

        def statistics(*device: Any, **named: Any) -> dict[str, int]:
            now = {"current": self.allocated_bytes(), "peak": most()}
            kinds = ("allocated", "reserved", "active", "requested")
            return defaultdict(int, {f"{kind}_bytes.all.{when}": now[when] for kind in kinds for when in now})

        answers = {
            **dict.fromkeys(("memory_allocated", "memory_reserved", "memory_cached"), self.allocated_bytes),
            **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "max_memory_cached"), most),
            **dict.fromkeys(
                ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), reset
            ),
            **dict.fromkeys(("reset_accumulated_memory_stats", "_dump_snapshot"), nothing),
            **dict.fromkeys(("_record_memory_history", "set_per_process_memory_fraction"), nothing),
            **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
            **{"memory_stats": statistics, "memory_summary": always(""), "_snapshot": always({})},
            "_set_allocator_settings": nothing,
            "empty_cache": self._empty_cache,
        }
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
            assign(module, **answers)

    def _switch_streams(self) -> None:
        streams = self.streams

        def current(*device: Any, **named: Any) -> Any:
            return streams.current

        def capture(*args: Any, **kwargs: Any) -> NoReturn:
            self.refuse("make_graphed_callables")

        class Graph(Inert):
            """What it captures runs then and there, and so stands for the first replay."""

            replays = 0

            def replay(own: Any) -> None:
                own.replays += 1
                self.uses_cuda_graphs = True
                self.note("The step is priced without its CUDA graph, so one that the host bounds will be faster.")
                if own.replays > 1:
                    self.on_replay()

        for module in (torch, torch.cuda, torch.cuda.streams):
            assign(module, Stream=streams.stream_class, Event=streams.event_class)
        assign(torch.cuda, current_stream=current, default_stream=always(streams.default), set_stream=streams.choose)
        assign(torch.cuda, stream=streams.using, StreamContext=streams.using)
        assign(torch.cuda, use_mem_pool=always(nullcontext()), make_graphed_callables=capture)
        for module in (torch.cuda, torch.cuda.graphs):
            assign(module, CUDAGraph=Graph, graph=Inert, graph_pool_handle=always((0, 0)))
            assign(module, is_current_stream_capturing=always(False))
        assign(torch.accelerator, current_stream=current, set_stream=streams.choose)

    def _draw_numbers(self) -> None:
        real = torch.Generator

        class Kind(type(real)):  # type: ignore[misc]
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, real)

        class Generator(real, metaclass=Kind):  # type: ignore[misc,valid-type]
            def __new__(cls, device: Any = "cpu") -> Any:
                return real()

        def state(*device: Any, **named: Any) -> torch.Tensor:
            return torch.zeros(16, dtype=torch.uint8, device="cpu")

        answers = {
            **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all"), nothing),
            **dict.fromkeys(("set_rng_state", "set_rng_state_all"), nothing),
            **{"get_rng_state": state, "get_rng_state_all": lambda: [state()], "initial_seed": always(0)},
        }
        for module in (torch.cuda, torch.cuda.random):
            assign(module, **answers)
        assign(torch.cuda, default_generators=(real(),) * self.job.node_gpus)
        assign(torch, Generator=Generator)

    def _mix_precision(self) -> None:
        """The tracer applies CUDA's policy to stand-ins, and takes the CPU's autocast as its switch."""

        @around(torch.autocast, "__init__")
        def autocast(original: Any, own: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type.startswith(GPU):
                device_type, dtype = "cpu", dtype or (torch.get_autocast_dtype("cpu") if _casting() else torch.float16)
            original(own, device_type, dtype, *args, **kwargs)

        def unscale(operator: Any, args: dict[str, Any]) -> None:
            """No gradient overflows, so a GradScaler never skips a step."""
            self.recorder.record_logical("_foreach_mul", {"self": args["self"]}, args["self"], mutated=("self",))

        assign(torch, get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu") if _casting() else torch.float16)
        self.recorder.handlers["_amp_foreach_non_finite_check_and_unscale"] = unscale
        self.recorder.handlers["_amp_update_scale"] = lambda operator, args: args["self"]


def _casting() -> bool:
    return torch.is_autocast_enabled("cpu")

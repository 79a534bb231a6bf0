"""Sorts a file's events into operators, Python frames, runtime calls, kernels and memory."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from sys import intern

from msgspec import Struct

from runcast.base.errors import RuncastError
from runcast.sources.profiler.arguments import integer, parse_collective, parse_inputs
from runcast.sources.profiler.kineto_file import (
    DeviceProperties,
    DistributedInfo,
    EventArgs,
    KinetoEvent,
    read_pieces,
)
from runcast.sources.profiler.recorded import (
    KernelKind,
    ProfiledCollective,
    ProfiledInput,
    ProfiledKernel,
    ProfiledMemory,
    ProfiledOperator,
    RuntimeCall,
)

MAX_EVENTS = 20_000_000

_NO_ARGS = EventArgs()
_COLLECTIVE_KERNEL = re.compile(
    r"[nr]ccl(Dev|Sym\w*)?Kernel|^(void )?(nccl|rccl|msccl|oneccl)|deep_ep::|nvshmem|cross_device_reduce|quickreduce"
    r"|(shot|multimem|custom)_?all_?(reduce|gather)|all_?reduce_(fusion_)?kernel|userbuffers_",
    re.IGNORECASE,
)
_WAITS = re.compile(r"Synchronize|^(cuda|hip)Memcpy(WithStream|DtoH|HtoD)?(_ptds)?$")
# Before torch 1.13 these had the category of operators.
_OLD_ANNOTATIONS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)", "nccl:", "gloo:")
_TORCH_FRAME = re.compile(r"<|(.*[/\\])?(torch|triton)[/\\]|(.*[/\\])?(contextlib|functools|threading|runpy)\.py")
MODULE_FRAME = "nn.Module: "


class PythonFrame(Struct, gc=False):
    name: str
    start: float
    end: float


@lru_cache(maxsize=2**14)
def is_users_frame(name: str) -> bool:
    """Whether a frame is of the model or the script, and not of torch or a built-in function."""
    return not _TORCH_FRAME.match(name) and "torchinductor_" not in name


@lru_cache(maxsize=2**14)
def is_wait(call_name: str) -> bool:
    """Whether the host stays in this call of the runtime until the device has caught up."""
    return bool(_WAITS.search(call_name))


@lru_cache(maxsize=2**14)
def _kernel_kind(name: str) -> KernelKind:
    return "collective" if _COLLECTIVE_KERNEL.search(name) else "compute"


def _copy_kind(name: str) -> KernelKind:
    if re.search("HtoD|HtoA|HostToDevice|H2D|M2D", name):
        return "upload"
    if re.search("DtoH|AtoH|DeviceToHost|D2H|D2M", name):
        return "download"
    return "peer_copy" if "PtoP" in name else "copy"


class SortedEvents:
    """A file's events by kind, with the numbers that tie them together."""

    def __init__(self, path: Path) -> None:
        self.gpus: list[DeviceProperties] = []
        self.distributed = DistributedInfo()
        self.operators: list[ProfiledOperator] = []
        self.operator_by_id: dict[int, ProfiledOperator] = {}
        self.sequenced: list[tuple[ProfiledOperator, int, bool]] = []  # with its number, and whether it is backward
        self.frames: dict[int, list[PythonFrame]] = defaultdict(list)  # by thread
        self.calls: list[RuntimeCall] = []
        self.call_ids: list[int | None] = []  # the id of each call's operator
        self.call_by_correlation: dict[int, RuntimeCall] = {}
        self.kernels: list[ProfiledKernel] = []
        self.kernel_ids: list[tuple[int | None, int | None]] = []  # each one's correlation, and its operator's id
        self.memory: dict[int | None, ProfiledMemory] = {}  # by device; None is the CPU
        self.has_stacks = False
        self.untimed = 0  # kernels whose times the profiler lost
        self._threads: dict[tuple[object, object], int] = {}
        self._inputs: dict[tuple[bytes, ...], tuple[ProfiledInput, ...]] = {}
        self._collectives: dict[ProfiledCollective, ProfiledCollective] = {}
        self._read(path)

    def _read(self, path: Path) -> None:
        adders: dict[str, Callable[[KinetoEvent, float, float], None]] = {
            **dict.fromkeys(("cpu_op", "Operator", "operator", "user_annotation"), self._add_operator),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime", "runtime", "xpu_runtime"), self._add_call),
            **dict.fromkeys(("kernel", "Kernel", "gpu_memcpy", "Memcpy", "gpu_memset", "Memset"), self._add_kernel),
            "python_function": self._add_frame,
        }
        origin = None
        count = 0
        for piece in read_pieces(path):
            count += len(piece.trace_events)
            if count > MAX_EVENTS:
                raise RuncastError(f"{path} has more than the limit of {MAX_EVENTS:,} events. Record fewer steps.")
            self.gpus = piece.device_properties or self.gpus
            self.distributed = piece.distributed_info or self.distributed
            for event in piece.trace_events:
                if event.ph == "X":
                    add = adders.get(event.cat)
                    if add is None:
                        continue
                    if event.ts is None or event.dur is None or not (0 <= event.ts < 1e19 and 0 <= event.dur < 1e12):
                        self.untimed += add == self._add_kernel
                        continue
                    if origin is None:
                        origin = event.ts
                    start = event.ts - origin
                    add(event, start * 1e-6, (start + event.dur) * 1e-6)
                elif event.name == "[memory]" and event.args is not None:
                    self._add_memory(event.args)

    def _thread(self, event: KinetoEvent) -> int:
        thread = self._threads.get((event.pid, event.tid))
        if thread is None:  # old traces spell one thread both as a number and as text
            thread = self._threads.setdefault((str(event.pid), str(event.tid)), len(self._threads))
            self._threads[event.pid, event.tid] = thread
        return thread

    def _add_operator(self, event: KinetoEvent, start: float, end: float) -> None:
        args = event.args or _NO_ARGS
        name = intern(event.name)
        is_annotation = event.cat == "user_annotation" or name.startswith(_OLD_ANNOTATIONS)
        operator = ProfiledOperator(name, start, end, self._thread(event), is_annotation)
        dims = args.dims or args.old_dims
        if dims:
            key = (bytes(dims), bytes(args.types), bytes(args.strides), bytes(args.values))
            inputs = self._inputs.get(key)
            if inputs is None:
                inputs = self._inputs[key] = parse_inputs(*key)
            operator.inputs = inputs
        if args.call_stack and isinstance(args.call_stack, str):
            self.has_stacks = True
            frames = (frame for frame in args.call_stack.split(";") if frame and is_users_frame(frame))
            operator.source = intern(next(frames, ""))
        if args.collective is not None:
            operator.collective = self._collective(args)
        if args.external_id:
            self.operator_by_id[args.external_id] = operator
        if args.sequence is not None and args.sequence >= 0:
            self.sequenced.append((operator, args.sequence, bool(args.forward_thread)))
        self.operators.append(operator)

    def _add_frame(self, event: KinetoEvent, start: float, end: float) -> None:
        self.has_stacks = True
        if is_users_frame(event.name):
            self.frames[self._thread(event)].append(PythonFrame(intern(event.name), start, end))

    def _add_call(self, event: KinetoEvent, start: float, end: float) -> None:
        args = event.args or _NO_ARGS
        call = RuntimeCall(intern(event.name), start, end, self._thread(event))
        self.calls.append(call)
        self.call_ids.append(args.external_id or args.old_external_id)
        if args.correlation is not None:
            self.call_by_correlation.setdefault(args.correlation, call)

    def _add_kernel(self, event: KinetoEvent, start: float, end: float) -> None:
        if event.ts == 0 and event.dur == 0:
            self.untimed += 1
            return
        args = event.args or _NO_ARGS
        name = intern(event.name)
        if event.cat in ("kernel", "Kernel"):
            kind = _kernel_kind(name)
        else:
            kind = "fill" if event.cat in ("gpu_memset", "Memset") else _copy_kind(name)
        kernel = ProfiledKernel(name, start, end, kind)
        kernel.device = integer(args.device) or 0
        kernel.stream = integer(args.stream) or 0
        kernel.bytes = integer(args.bytes)
        if args.collective is not None and kind in ("compute", "collective"):
            kernel.kind = "collective"
            kernel.collective = self._collective(args)
        self.kernels.append(kernel)
        self.kernel_ids.append((args.correlation, args.external_id or args.old_external_id))

    def _collective(self, args: EventArgs) -> ProfiledCollective:
        collective = parse_collective(args)
        return self._collectives.setdefault(collective, collective)

    def _add_memory(self, args: EventArgs) -> None:
        if args.allocated is None:  # the oldest traces give only each change, from an unknown start
            return
        device = args.device_id if args.device_type else None
        peak = self.memory.get(device) or ProfiledMemory(0, 0)
        reserved = args.reserved or 0
        if args.allocated > peak.allocated_bytes or reserved > peak.reserved_bytes:
            self.memory[device] = ProfiledMemory(
                max(peak.allocated_bytes, args.allocated), max(peak.reserved_bytes, reserved)
            )

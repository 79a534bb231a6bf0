"""Kernels that go round torch's dispatcher: Triton's, and those that a script compiles from CUDA source."""

import inspect
import re
from collections.abc import Hashable, Sequence
from math import log2
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from runcast.base.errors import describe
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.python_operators import follow_python_operators
from runcast.sources.emulation.libraries.triton_sampling import Launch, sample, tensors_of, with_tensors
from runcast.sources.emulation.patching import Inert, always, assign, on_import
from runcast.sources.tracing.recorder.storages import local_part

_LOOK_BACK_OPS = 16
_MULTIPLIES = re.compile(r"\.dot(_scaled)?\(|mma\b|mma_|cutlass|cublas")


class _Shares(NamedTuple):
    """What a launch does, in proportion to its tensors. They go by their number among the arguments."""

    read: dict[int, float]
    written: dict[int, float]
    macs_per_element: float  # of the largest that it touches
    dtype: str
    follows_unknown_indices: bool


def stand_in_for_kernels(gpu: EmulatedGpu) -> None:
    _stand_in_for_triton(gpu)
    follow_python_operators(gpu)

    def compile_kernel(kernel_source: str, kernel_name: str, *args: Any, **kwargs: Any) -> Any:
        def launch(grid: Any = None, block: Any = None, args: Sequence[Any] = (), *rest: Any, **options: Any) -> None:
            _record_by_traffic(gpu, f"cuda::{kernel_name}", list(tensors_of(args or ())), kernel_source, "")

        assign(launch, set_shared_memory_config=Inert())
        return launch

    assign(torch.cuda, _compile_kernel=compile_kernel)


def _stand_in_for_triton(gpu: EmulatedGpu) -> None:
    recorder = gpu.recorder
    # By a kernel and its constants, and by the rough sizes too where it multiplies. Text says why it was not followed.
    launches: dict[Hashable, _Shares | str] = {}

    def shares_of(kernel: Any, arguments: dict[str, Any], grid: Any) -> _Shares | str:
        """Batches vary in length, and the shares hardly do. So a kernel is not sampled for each of them."""
        constants = [arguments[each.name] for each in kernel.params if each.is_constexpr]
        tensors = list(tensors_of(arguments.values()))
        key = kernel, repr(constants), *((each.dtype, each.ndim) for each in tensors)
        sized_key = key, *(round(4 * log2(size or 1)) for each in tensors for size in each.shape)
        if (found := launches.get(key) or launches.get(sized_key)) is None:
            try:
                with recorder.unseen():
                    found = _shares(sample(kernel, arguments, grid, recorder.values_of), tensors)
            except Exception as error:  # the interpreter lacks some instructions, and the kernel may fail in any way
                found = f" ({describe(error)[:80]})"
            launches[sized_key if isinstance(found, _Shares) and found.macs_per_element else key] = found
        return found

    def run(kernel: Any, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup or recorder.muted:
            return Inert()
        signature = inspect.signature(kernel.fn)
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters.keys()})
        bound.apply_defaults()
        arguments = {name: with_tensors(value, local_part) for name, value in bound.arguments.items()}
        name = f"triton::{kernel.__module__.partition('.')[0].strip('_')}_{kernel.__name__.strip('_')}"
        launch, tensors = shares_of(kernel, arguments, grid), list(tensors_of(arguments.values()))
        if isinstance(launch, str):
            _record_by_traffic(gpu, name, tensors, kernel.src, launch)
        elif not launch.written:
            _record_by_traffic(gpu, name, tensors, kernel.src, "")
        else:
            _record_launch(gpu, name, tensors, launch)
        return Inert()

    @on_import("triton.runtime.jit")
    def functions(module: Any) -> None:
        assign(module.JITFunction, run=run)

    @on_import("triton.runtime.autotuner")
    def tuners(module: Any) -> None:
        """Every configuration is as fast as the first."""
        assign(module.Autotuner, _bench=always([0.0] * 3), check_disk_cache=lambda self, key, configs, bench: bench())

    @on_import("triton.runtime.driver")
    def drivers(module: Any) -> None:
        module.driver.set_active(_Driver())


class _Driver(Inert):
    """What libraries ask Triton about the GPU."""

    utils = property(lambda self: self)

    def get_current_target(self) -> Any:
        major, minor = torch.cuda.get_device_capability()
        return SimpleNamespace(backend="cuda", arch=10 * major + minor, warp_size=32)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        properties = torch.cuda.get_device_properties(0)
        return {
            "multiprocessor_count": properties.multi_processor_count,
            "max_shared_mem": (227 if properties.major in (9, 10) else 99) * 1024,
            "max_num_regs": 65536,
            "warpSize": 32,
        }

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    get_current_device = get_current_stream = always(0)


def _shares(launch: Launch, tensors: list[torch.Tensor]) -> _Shares:
    def shares(totals: dict[int, int]) -> dict[int, float]:
        return {number: round(min(1.0, size / max(1, tensors[number].nbytes)), 3) for number, size in totals.items()}

    read, written = shares(launch.loaded_bytes), shares(launch.stored_bytes)
    elements = max((tensors[number].numel() for number in (*read, *written)), default=1)
    return _Shares(read, written, launch.macs / elements, launch.dtype, launch.follows_unknown_indices)


def _record_launch(gpu: EmulatedGpu, name: str, tensors: list[torch.Tensor], launch: _Shares) -> None:
    read, written = ([tensors[number] for number in each] for each in (launch.read, launch.written))
    args: dict[str, Any] = {"tensors": read}
    args |= {"read_shares": tuple(launch.read.values()), "written_shares": tuple(launch.written.values())}
    if launch.macs_per_element:
        args |= {"macs_per_element": launch.macs_per_element, "compute_dtype": launch.dtype}
    if launch.follows_unknown_indices:
        gpu.note(f"{name} reads indices that depend on the weights. They were taken as 0, which may hide some work.")
    _record(gpu, name, args, written)


def _record_by_traffic(gpu: EmulatedGpu, name: str, tensors: list[torch.Tensor], source: str, why: str) -> None:
    """The kernel's results are taken to be those of its tensors that were just allocated."""
    recorder = gpu.recorder
    if recorder.muted:
        return
    recent = recorder.ops_since(max(0, recorder.position() - _LOOK_BACK_OPS))
    allocations = (op for op in recent if "empty" in op.call.name or "zeros" in op.call.name)
    blank = {id(block) for op in allocations for block in op.writes}
    written = [each for each in tensors if id(recorder.storages.find(each)) in blank] or tensors[:1]
    read = [each for each in tensors if not any(each is out for out in written)]
    if _MULTIPLIES.search(source):
        gpu.note(f"Not counted: the matrix products inside {name}{why}. The step will be slower.")
    _record(gpu, name, {"tensors": read or written}, written)


def _record(gpu: EmulatedGpu, name: str, args: dict[str, Any], written: list[torch.Tensor]) -> None:
    for each in written:
        gpu.recorder.storages.find(each).shadow_values = None
    gpu.recorder.record_logical(name, args, written)

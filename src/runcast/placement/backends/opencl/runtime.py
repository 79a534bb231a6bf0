"""The OpenCL device, and a recorded list of kernel launches on it. The only module that imports pyopencl."""

import math
import os
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl
import torch
from torch import Tensor

from runcast.base.errors import RuncastError
from runcast.placement.backends.opencl.launches import ACTIVATIONS, SPAN, DeviceBuffer, Launch, LaunchList
from runcast.placement.backends.protocol import Program

_SOURCES = ("vectors", "convolution", "winograd", "pooling", "elementwise")
# Kernels load whole vectors, past the end if need be.
_SPARE_FLOATS = 16


@cache
def find_device() -> Any:
    """The first GPU, else the first device. pyopencl's own PYOPENCL_CTX overrides that."""
    try:
        if os.environ.get("PYOPENCL_CTX"):
            return cl.choose_devices(interactive=False)[0]
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise RuncastError(f"no OpenCL driver answers ({error}). On Debian, install pocl-opencl-icd.") from error
    if not devices:
        raise RuncastError("the OpenCL driver has no device.")
    return next((device for device in devices if device.type & cl.device_type.GPU), devices[0])


def describe_device() -> str:
    device = find_device()
    return f"{device.name.strip()}, driver {device.driver_version}, pyopencl {cl.VERSION_TEXT}"


def _is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


@cache
def _open(threads: int) -> tuple[Any, Any]:
    """A device and the built kernels. A CPU is cut down to the threads that the other backends get."""
    device = find_device()
    equally = cl.device_partition_property.EQUALLY
    if _is_cpu(device) and threads < device.max_compute_units and equally in device.partition_properties:
        device = device.create_sub_devices([equally, threads])[0]
    source = "\n".join((files(__package__) / "kernels" / f"{name}.cl").read_text("utf-8") for name in _SOURCES)
    options = [f"-DSPAN={SPAN}", *(f"-DACTIVATION_{name.upper()}={code}" for code, name in enumerate(ACTIVATIONS))]
    options.append("-w")
    if _is_cpu(device):
        options.append("-DON_CPU")
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program = cl.Program(cl.Context([device]), source).build(options)
    return device, program


def load(recording: LaunchList, threads: int) -> Program:
    loaded = _Loaded(recording, *_open(threads))
    return Program(loaded.run, loaded.upload, loaded.download)


class _Loaded:
    """Buffers are allocated and arguments are set once, so a run only enqueues."""

    def __init__(self, recording: LaunchList, device: Any, program: Any) -> None:
        self._queue = cl.CommandQueue(program.context, device)
        self._memory = self._allocate(recording)
        self._inputs = [self._memory[buffer] for buffer in recording.inputs]
        self._outputs = [(self._memory[buffer], shape) for buffer, shape in recording.outputs]
        self._launches = [self._bind(program, launch, _is_cpu(device)) for launch in recording.launches]
        for buffer in self._memory:
            buffer.contents = None

    def _allocate(self, recording: LaunchList) -> dict[DeviceBuffer, Any]:
        """Activations take turns in the same memory, which keeps them in the cache."""
        steps = [[part for part in launch.arguments if isinstance(part, DeviceBuffer)] for launch in recording.launches]
        last_use = {buffer: index for index, buffers in enumerate(steps) for buffer in buffers}
        kept = dict.fromkeys([*recording.inputs, *(buffer for buffer, _ in recording.outputs)])
        memory = {buffer: self._new(buffer) for buffer in kept}
        free: list[Any] = []
        for index, buffers in enumerate(steps):
            for buffer in buffers:
                if buffer not in memory:
                    roomy = [block for block in free if buffer.contents is None and block.size >= _bytes(buffer)]
                    memory[buffer] = free.pop(free.index(roomy[-1])) if roomy else self._new(buffer)
            done = [b for b in dict.fromkeys(buffers) if last_use[b] == index and b not in kept and b.contents is None]
            free += [memory[buffer] for buffer in done]
        return memory

    def _new(self, buffer: DeviceBuffer) -> Any:
        block = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, _bytes(buffer))
        cl.enqueue_copy(self._queue, block, np.zeros(_SPARE_FLOATS, np.float32), dst_offset=4 * buffer.floats)
        if buffer.contents is not None:
            cl.enqueue_copy(self._queue, block, buffer.contents.contiguous().numpy())
        return block

    def _bind(self, program: Any, launch: Launch, is_cpu: bool) -> tuple[Any, Sequence[int], Sequence[int] | None]:
        kernel = cl.Kernel(program, launch.kernel)
        for index, part in enumerate(launch.arguments):
            if isinstance(part, DeviceBuffer) or part is None:
                kernel.set_arg(index, part and self._memory[part])
            else:
                kernel.set_arg(index, np.float32(part) if isinstance(part, float) else np.int32(part))
        # A work item is already a vector tile, and PoCL compiles a kernel again for each new group size.
        return kernel, launch.grid, (1,) * len(launch.grid) if is_cpu else None

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        for block, tensor in zip(self._inputs, tensors, strict=True):
            stored = tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor
            cl.enqueue_copy(self._queue, block, stored.contiguous().numpy(force=True))
        return self._inputs

    def run(self, *_uploaded: Any) -> Sequence[Any]:
        for kernel, grid, group in self._launches:
            cl.enqueue_nd_range_kernel(self._queue, kernel, grid, group)
        self._queue.finish()
        return self._outputs

    def download(self, outputs: Sequence[Any]) -> Sequence[Tensor]:
        tensors = []
        for block, shape in outputs:
            flat = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu")
            cl.enqueue_copy(self._queue, flat.numpy(), block)
            if len(shape) == 4:
                tensors.append(flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).contiguous())
            else:
                tensors.append(flat.view(shape))
        return tensors


def _bytes(buffer: DeviceBuffer) -> int:
    return 4 * (buffer.floats + _SPARE_FLOATS)

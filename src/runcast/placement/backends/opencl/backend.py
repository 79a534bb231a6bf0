"""Our own kernels, on any OpenCL device. Tensors stay on the device from a segment's first layer to its last."""

from collections.abc import Mapping, Sequence

from runcast.base import extras
from runcast.placement.backends.opencl.layers import record, why_not_covered
from runcast.placement.backends.protocol import Program
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode


class OpenCl:
    name = "opencl"

    def describe(self) -> str:
        extras.require("opencl", "OpenCL")
        from runcast.placement.backends.opencl.runtime import describe_device

        return describe_device()

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        return {node: reason for node in nodes if (reason := why_not_covered(node))}

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        from runcast.placement.backends.opencl.runtime import load

        return load(record(segment), threads)

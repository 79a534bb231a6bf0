"""All that lowering knows of a job. Most GPUs give the same target, so a trace is lowered once for all of them."""

from dataclasses import dataclass, field

from runcast.runtimes.layout import Layout
from runcast.runtimes.runtime import Runtime

USUAL_NODE_DEVICES = 8


@dataclass(frozen=True, slots=True)
class Target:
    runtime: Runtime = field(default_factory=Runtime)
    layout: Layout = field(default_factory=Layout)
    node_devices: int = USUAL_NODE_DEVICES
    cpu: bool = False
    threads: int = 1  # of a CPU
    avx512: bool = False
    lacks: frozenset[str] = frozenset()  # of the 8-bit and 4-bit types, those that it has no arithmetic for
    tf32: bool = False  # fp32 matrix products may use TF32

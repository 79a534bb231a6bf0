"""A GPU or a CPU, by the rates that a local engine's kernels depend on."""

from typing import NamedTuple

from runcast.hardware.device import ARCHITECTURES, Device
from runcast.hardware.processor import Processor

_VECTOR_BITS = 256
# The best instructions for products of 8-bit integers, the best first.
_DOT_PRODUCTS = (
    ("amx_int8", "amx"),
    ("avx512_vnni", "vnni"),
    ("avx_vnni", "vnni"),
    ("avx2", "avx2"),
    ("i8mm", "i8mm"),
    ("asimddp", "dotprod"),
)
# Their peak in fp32 needs a second set of lanes, or two instructions at once. Unpacking integers gets half of it.
_DOUBLED_LANES = (
    "ampere-rtx",
    "ada",
    "hopper",
    "blackwell",
    "blackwell-rtx",
    "rdna3",
    "rdna3.5",
    "rdna4",
    "cdna3",
    "cdna4",
)
_REFERENCE_NANOMETRES, _PROCESS_EXPONENT = 5, 0.7  # energy per operation grows about so with the process


class Rates(NamedTuple):
    """In arrays over many kernels, each field is a column."""

    is_cpu: float
    memory_bytes_per_second: float
    vector_rate: float  # a GPU's multiply-adds a second on its ordinary cores; a CPU's vectors of 256 bits a second
    units: float  # a GPU's multiprocessors; a CPU's cores that have a thread
    cache_bytes: float  # the last level
    matrix_macs_per_second: float = 1.0
    macs_per_joule: float = 0.0  # that a GPU's ordinary cores would need to keep its power limit; 0: it has none
    vector_width: float = 1.0  # of a CPU's fastest cores, against two pipes of 256 bits
    link_bytes_per_second: float = 1.0
    threads: float = 1.0
    slow_vector_rate: float = 0.0  # of the cores of a slower design that have a thread
    fabric_bytes_per_second: float = 1e15


def gpu_rates(device: Device) -> Rates:
    """Quantised products run on 8-bit matrix cores where there are some, and half that peak compares with fp16's."""
    peaks = device.flops_per_second
    vector_rate = peaks["fp32"] / (4 if device.architecture in _DOUBLED_LANES else 2)
    process = (ARCHITECTURES[device.architecture][1] / _REFERENCE_NANOMETRES) ** _PROCESS_EXPONENT
    has_limit = device.power_watts and device.vendor != "apple"
    return Rates(
        is_cpu=False,
        memory_bytes_per_second=device.memory_bytes_per_second,
        vector_rate=vector_rate,
        macs_per_joule=process * vector_rate / device.power_watts if has_limit else 0.0,
        units=device.multiprocessors,
        cache_bytes=device.l2_bytes,
        matrix_macs_per_second=max(peaks["fp32"], peaks.get("fp16", 0), peaks.get("int8", 0) / 2) / 2,
        link_bytes_per_second=device.host_bytes_per_second or device.link_bytes_per_second,
    )


def cpu_rates(device: Device, processor: Processor, threads: int) -> Rates:
    """Threads go to the fastest cores first. A second thread on a core adds nothing but its waiting."""
    rates, left = [], threads
    for cores in processor.cores:
        used = min(left, cores.count)
        rates.append(used * cores.clock_mhz * 1e6 * cores.vector_bits / _VECTOR_BITS)
        left -= used
    fabric = 0 if processor.read_bytes_per_second else processor.fabric_bytes_per_second
    return Rates(
        is_cpu=True,
        memory_bytes_per_second=processor.read_bytes_per_second or device.memory_bytes_per_second,
        vector_rate=rates[0],
        units=threads - left,
        cache_bytes=processor.cache_bytes,
        vector_width=processor.cores[0].vector_bits / _VECTOR_BITS / 2,
        threads=threads,
        slow_vector_rate=sum(rates[1:]),
        fabric_bytes_per_second=fabric or Rates._field_defaults["fabric_bytes_per_second"],
    )


def gpu_traits(device: Device, engine: str, backend: str) -> dict[str, str]:
    return {
        "unit": "gpu",
        "kernels": backend if engine == "llama.cpp" else engine,
        "vendor": device.vendor,
        "architecture": device.architecture,
        "segment": device.segment,
        "memory": device.memory_kind,
    }


def cpu_traits(processor: Processor) -> dict[str, str]:
    return {
        "unit": "cpu",
        "set": "apple" if processor.cores[0].design.startswith("apple") else processor.instruction_set,
        "dot": next((name for flag, name in _DOT_PRODUCTS if flag in processor.instructions), "plain"),
        "design": processor.cores[0].design,
        "bandwidth": "measured" if processor.read_bytes_per_second else "datasheet",
    }

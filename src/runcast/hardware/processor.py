"""A CPU, by the figures of its datasheet."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Cores:
    """Equal physical cores."""

    design: str  # such as "zen4", "golden-cove", "neoverse-v2" or "cortex-a76"
    count: int
    clock_mhz: float  # that they hold while all are busy
    vector_bits: int  # that one core multiplies in each cycle, over all its pipes: 512 for two AVX2 pipes


@dataclass(frozen=True, slots=True, kw_only=True)
class Processor:
    instruction_set: str  # "x86", "arm" or "riscv"
    cores: tuple[Cores, ...]  # the fastest first
    # Linux's flags among avx2, avx512f, avx_vnni, avx512_vnni, avx512_bf16, amx_int8, asimddp, i8mm, bf16, sve and sme.
    instructions: tuple[str, ...] = ()
    cache_bytes: int = 0  # the last level, of all the cores together; 0: not known
    # The most that its cores' links to the memory carry, where that is less than the memory's bandwidth; 0: no less.
    fabric_bytes_per_second: float = 0.0
    read_bytes_per_second: float = 0.0  # measured, with all its cores reading; 0: not known

    @property
    def core_count(self) -> int:
        return sum(each.count for each in self.cores)

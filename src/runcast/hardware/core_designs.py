"""The designs of CPU cores: how wide they are, and which instructions they have."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from runcast.base.errors import RuncastError

# Those that decide how fast a product of matrices is, by Linux's names for them.
INSTRUCTIONS = {
    "x86": ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8"),
    "arm": ("asimddp", "i8mm", "bf16", "sve", "sme"),
    "riscv": (),
}
_KNOWN = tuple(flag for flags in INSTRUCTIONS.values() for flag in flags)
_OTHER_SPELLINGS = {"avx512": "avx512f", "amx": "amx_int8", "amxtile": "amx_int8", "dotprod": "asimddp"}
_BASELINES = ("none", "sse2", "sse42", "avx", "neon", "asimd")


class Design(NamedTuple):
    instruction_set: str
    vector_bits: int  # that one core multiplies in each cycle, over all its pipes
    instructions: tuple[str, ...] = ()


_AVX2 = ("avx2",)
_AVX_VNNI = ("avx2", "avx_vnni")
_AVX512_VNNI = ("avx2", "avx512f", "avx512_vnni")
_ZEN5 = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16")
_DOT = ("asimddp",)
_I8MM = ("asimddp", "i8mm", "bf16")
_SVE = (*_I8MM, "sve")

# A design also stands for its close successors: haswell for Broadwell, golden-cove for Raptor and Redwood Cove.
DESIGNS = {
    "penryn": Design("x86", 128),
    "sandy-bridge": Design("x86", 256),
    "haswell": Design("x86", 512, _AVX2),
    "skylake": Design("x86", 512, _AVX2),
    "sunny-cove": Design("x86", 512, _AVX512_VNNI),
    "golden-cove": Design("x86", 512, _AVX_VNNI),
    "lion-cove": Design("x86", 512, _AVX_VNNI),
    "gracemont": Design("x86", 256, _AVX_VNNI),
    "skymont": Design("x86", 512, _AVX_VNNI),
    "skylake-server": Design("x86", 1024, ("avx2", "avx512f")),
    "cascade-lake": Design("x86", 1024, _AVX512_VNNI),
    "ice-lake": Design("x86", 1024, _AVX512_VNNI),
    "sapphire-rapids": Design("x86", 1024, INSTRUCTIONS["x86"]),
    "granite-rapids": Design("x86", 1024, INSTRUCTIONS["x86"]),
    "zen": Design("x86", 256, _AVX2),
    "zen2": Design("x86", 512, _AVX2),
    "zen3": Design("x86", 512, _AVX2),
    "zen4": Design("x86", 512, (*_AVX512_VNNI, "avx512_bf16")),
    "zen5": Design("x86", 1024, _ZEN5),
    "zen5-mobile": Design("x86", 512, _ZEN5),
    "cortex-a53": Design("arm", 128),
    "cortex-a55": Design("arm", 128, _DOT),
    "cortex-a72": Design("arm", 128),
    "cortex-a76": Design("arm", 256, _DOT),
    "cortex-a78": Design("arm", 256, _DOT),
    "cortex-a520": Design("arm", 128, _SVE),
    "cortex-a720": Design("arm", 256, _SVE),
    "cortex-a725": Design("arm", 256, _SVE),
    "cortex-x925": Design("arm", 768, _SVE),
    "neoverse-n1": Design("arm", 256, _DOT),
    "neoverse-n2": Design("arm", 256, _SVE),
    "neoverse-v1": Design("arm", 512, _SVE),
    "neoverse-v2": Design("arm", 512, _SVE),
    "neoverse-v3": Design("arm", 512, _SVE),
    "ampereone": Design("arm", 256, _I8MM),
    "oryon": Design("arm", 512, _I8MM),
    "apple-m1": Design("arm", 512, _DOT),
    "apple-m2": Design("arm", 512, _I8MM),
    "apple-m3": Design("arm", 512, _I8MM),
    "apple-m4": Design("arm", 512, (*_I8MM, "sme")),
    "apple-m5": Design("arm", 512, (*_I8MM, "sme")),
    "apple-m5-middle": Design("arm", 384, (*_I8MM, "sme")),
    "apple-efficiency": Design("arm", 256, _DOT),
    "sifive-p550": Design("riscv", 32),  # it has no vectors
}


def known_instructions(words: Iterable[str]) -> tuple[str, ...]:
    """Picks the instructions that matter out of a system's flags, in any usual spelling."""
    found = {_OTHER_SPELLINGS.get(_bare(word), word) for word in words}
    bare = {_bare(word) for word in found}
    if "avx512f" in bare:
        bare.add("avx2")
    return tuple(flag for flag in _KNOWN if _bare(flag) in bare)


def read_instructions(words: Iterable[str]) -> tuple[str, ...]:
    """Reads a user's list, which may be a whole line of /proc/cpuinfo."""
    flags = [flag for word in words for flag in re.split(r"[,;]", word) if flag]
    known = known_instructions(flags)
    if not known and not any(_bare(flag) in _BASELINES for flag in flags):
        raise RuncastError(f'instructions names none of {", ".join(_KNOWN)}. Write "none" for a CPU without them.')
    return known


def _bare(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())

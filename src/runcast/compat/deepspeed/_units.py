"""Numbers as DeepSpeed's profiler spells them."""

_SCALES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6}


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    if units is None:
        units = next((prefix for prefix, scale in _SCALES.items() if (abs(num) or 1) >= scale), "u")
    return f"{round(num / _SCALES.get(units, 1.0), precision):.15g} {units}"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(duration, units, precision) + "s"


def bytes_to_string(b: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(b, units, precision) + "B"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Formats a count of parameters, with B for billions."""
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").strip()

"""A calibration as it is stored in a device file.

It holds measurements rather than fitted curves, so a better regression improves the files that people already have.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, TypeAdapter, ValidationError

from runcast.base.errors import RuncastError, describe
from runcast.hardware.device import Device
from runcast.runtimes.kernels import Attention, Convolution, Indexer, Kernel, Matmul, MemoryBoundKernel, Recurrent, Scan
from runcast.step.costs.calibrated.features import features_of

# By the name that stored files give each.
_TYPES: dict[str, Any] = {
    "Matmul": Matmul,
    "Convolution": Convolution,
    "Attention": Attention,
    "Recurrent": Recurrent,
    "Scan": Scan,
    "Indexer": Indexer,
    "Stream": MemoryBoundKernel,
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class HeldOut(BaseModel, frozen=True):
    """Relative errors on measurements that were left out of the fit."""

    count: int
    mean_error: Amount
    median_error: Amount
    p80_error: Amount  # 80% of them lie within a factor of 1 plus this, either way


class SpeedDrift(BaseModel, frozen=True):
    """The average times of the two reference loops that show a machine's drift, and how kernels follow them."""

    mean_seconds: tuple[PositiveFloat, PositiveFloat]
    sensitivities: dict[str, tuple[FiniteFloat, FiniteFloat]]


class Calibration(BaseModel, frozen=True):
    version: Literal[1] = 1
    host: dict[str, Any]
    torch_device: str
    threads: int
    fresh_byte_seconds: Amount = 0.0
    between_seconds: dict[str, Amount] = {}  # a CPU's costs of `between.between_counts`
    launch_seconds: Amount = 0.0  # an accelerator's host time per kernel
    pacing: SpeedDrift | None = None
    operators: HeldOut | None = None
    networks: HeldOut | None = None
    # Each row is a JSON list in a string, to keep it on one line: the type, the values of its fields, the seconds.
    kernel_fields: dict[str, tuple[str, ...]] = {}
    kernel_rows: tuple[str, ...] = ()

    @property
    def machine(self) -> tuple[str, str, int]:
        return str(self.host.get("hardware_id")), self.torch_device, self.threads

    def measured(self) -> dict[Kernel, float]:
        measured = {}
        for row in self.kernel_rows:
            kind, *values, seconds = json.loads(row)
            if not 0 < seconds < math.inf:
                raise ValueError("a time is not a positive number")
            measured[decode_kernel({"type": kind, **dict(zip(self.kernel_fields[kind], values, strict=True))})] = (
                seconds
            )
        if not measured:
            raise ValueError("it holds no measurement")
        return measured


def portable_name(title: str, hardware_id: str) -> str:
    """A name that means the same on someone else's machine, as "local" would not: amd-epyc-2-threads-9301."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", title.casefold()))
    return "-".join([*words, re.sub(r"[^a-z0-9]", "", hardware_id)[:4]])[-75:].strip("-")


def kernel_table(measured: Mapping[Kernel, float]) -> dict[str, Any]:
    """The last two fields of a calibration."""
    rows = ([_TYPE_NAMES[type(kernel)], *asdict(kernel).values(), float(f"{s:.4g}")] for kernel, s in measured.items())
    return {
        "kernel_fields": {name: tuple(field.name for field in fields(kind)) for name, kind in _TYPES.items()},
        "kernel_rows": tuple(json.dumps(row, separators=(",", ":")) for row in rows),
    }


def encode_kernels(kernels: Iterable[tuple[Kernel, int]]) -> list[dict[str, Any]]:
    return [{"type": _TYPE_NAMES[type(kernel)], "count": count, **asdict(kernel)} for kernel, count in kernels]


def decode_kernel(document: Mapping[str, Any]) -> Kernel:
    kernel = _adapter(document["type"]).validate_python(document)
    if not all(0 <= term < 1e30 for term in features_of(kernel).terms):
        raise ValueError("a kernel's size is out of range")
    return kernel


@cache
def _adapter(name: str) -> TypeAdapter[Kernel]:
    return TypeAdapter(_TYPES[name])


DAMAGE = (ValidationError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


def calibration_of(device: Device) -> Calibration:
    try:
        return Calibration.model_validate(device.calibration)
    except ValidationError as error:
        raise _damaged(device, error) from error


def measured_on(device: Device) -> dict[Kernel, float]:
    """Raises RuncastError if the calibration is damaged, so it also serves to check a device file."""
    calibration = calibration_of(device)
    try:
        return calibration.measured()
    except DAMAGE as error:
        raise _damaged(device, error) from error


def _damaged(device: Device, error: Exception) -> RuncastError:
    return RuncastError(
        f"the calibration of {device.name} is damaged or from a newer runcast ({describe(error)}). "
        "Run `runcast calibrate` on that machine again."
    )

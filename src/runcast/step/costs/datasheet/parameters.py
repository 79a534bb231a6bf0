"""Fitted numbers: one value for all GPUs, times factors for a vendor, an architecture, a device and so on."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, describe
from runcast.base.factors import with_factors
from runcast.base.files.documents import check_format, read_json
from runcast.base.files.writing import StrPath, write_text
from runcast.hardware.device import Device

FORMAT, VERSION = "runcast-parameters", 1
# Factors of these kinds come from whole training runs, in a second fit on top of the first.
TRAINING_TRAITS = ("trainer", "training", "training_architecture")
# Factors of these kinds come from the timings of serving engines' kernels, in a fit of their own.
ENGINE_TRAITS = ("engines", "engines_vendor", "engines_architecture", "engine", "engine_architecture")
SHIPPED = Path(__file__).with_name("parameters.json")


@dataclass(frozen=True, slots=True)
class Parameters:
    values: Mapping[str, float]
    factors: Mapping[str, Mapping[str, float]]  # trait, such as "architecture=ada" -> name -> factor
    # Device -> what was measured on it, such as "matmul bf16" or "eager train".
    evidence: Mapping[str, list[str]] = field(default_factory=dict)
    # Situation -> the bounds of an 80% interval on measured / predicted, from rows left out of the fit.
    intervals: Mapping[str, list[float]] = field(default_factory=dict)

    def resolve(self, traits: Iterable[str]) -> dict[str, float]:
        return with_factors(self.values, self.factors, traits)


def traits_of(device: Device) -> tuple[str, ...]:
    """A device without measurements takes the factors of all that it shares with measured ones."""
    return (
        f"vendor={device.vendor}",
        # Chips made for computing alone, which have HBM, are built differently from those that also draw.
        f"chip={'compute' if device.memory_kind == 'hbm' else 'graphics'}",
        f"architecture={device.architecture}",
        f"segment={device.segment}",
        f"memory={device.memory_kind}",
        f"device={device.name}",
    )


def all_traits(device: Device, of_software: tuple[str, ...]) -> tuple[str, ...]:
    """The device's, the software's, and those that follow where the software is a serving engine.

    Engines share most of their kernels, and choose them by architecture. One that was never timed gets what they share.
    """
    traits = traits_of(device) + of_software
    for trait in of_software:
        if trait.startswith("engine="):
            traits += (
                "engines=all",
                f"engines_vendor={device.vendor}",
                f"engines_architecture={device.architecture}",
                f"engine_architecture={trait.removeprefix('engine=')} {device.architecture}",
            )
    return traits


def names_an_engine(traits: Iterable[str]) -> bool:
    return any(trait.startswith("engine=") for trait in traits)


def training_traits(device: Device) -> tuple[str, ...]:
    """For long runs of large models, which keep a device at its power limit and its network busy."""
    return "training=all", f"training_architecture={device.architecture}"


def for_predicting(parameters: Parameters) -> Parameters:
    """Without the factors that only describe how a table was timed."""
    of_tables = ("setup=", "machine=", "method=", "collector=", "tuning=")
    factors = {trait: of for trait, of in parameters.factors.items() if not trait.startswith(of_tables)}
    return replace(parameters, factors=factors)


def write_parameters(parameters: Parameters, path: StrPath) -> None:
    document = {"format": FORMAT, "version": VERSION, **asdict(parameters)}
    write_text(path, json.dumps(document, indent=1) + "\n")


def read_parameters(path: StrPath) -> Parameters:
    """Names that a file lacks, because a later release brought them, take their shipped values."""
    document = read_json(path)
    check_format(document, path, name=FORMAT, version=VERSION)
    try:
        values = {**shipped_parameters().values, **document["values"]}
        parameters = Parameters(values, _with_later_factors(document), document["evidence"], document["intervals"])
        numbers = [*values.values()]
        numbers += [values[name] * by for factors in parameters.factors.values() for name, by in factors.items()]
        numbers += [bound for low, high in parameters.intervals.values() for bound in (low, high)]
        if not all(0 < number < math.inf for number in numbers):
            raise ValueError("a value is not a positive number")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RuncastError(f"{path} is damaged ({describe(error)}). Write it again with `runcast fit`.") from error
    return parameters


def _with_later_factors(document: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """The file's factors, and the shipped ones on the names and the engines' traits that it does not know."""
    own = document["factors"]
    factors = {trait: dict(of) for trait, of in own.items()}
    for trait, of in shipped_parameters().factors.items():
        is_new_trait = trait.partition("=")[0] in ENGINE_TRAITS and trait not in own
        later = {name: factor for name, factor in of.items() if is_new_trait or name not in document["values"]}
        factors[trait] = later | factors.get(trait, {})
    return {trait: of for trait, of in factors.items() if of}


_read_once = cache(read_parameters)


@cache
def shipped_parameters() -> Parameters:
    document = json.loads(SHIPPED.read_text(encoding="utf-8"))
    return Parameters(document["values"], document["factors"], document["evidence"], document["intervals"])


def default_parameters() -> Parameters:
    path = os.environ.get("RUNCAST_PARAMETERS")
    return _read_once(path) if path else shipped_parameters()

"""A trained model, and its file: safetensors, with a JSON header in the metadata."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from runcast.base.errors import RuncastError, describe, did_you_mean
from runcast.base.files.documents import check_format, parse_json
from runcast.base.files.writing import atomic_path
from runcast.base.units import format_bytes
from runcast.blocks.model.arrays import NumpyArrays
from runcast.blocks.model.block_features import BlockFeatures
from runcast.blocks.model.listing import Floats, Ints, batches_by_length
from runcast.blocks.model.network import ENCODERS, WIDE_GRAPH, Network

FORMAT = "runcast-block-model"
VERSION = 2
MAX_BYTES = 256 * 2**20
SHIPPED = Path(str(files(__package__).joinpath("bhive.safetensors")))

_CPU_NAMES = {"haswell": "hsw", "skylake": "skl", "ivybridge": "ivb"}
# The activations of so many instructions stay in a core's cache.
_BATCH_INSTRUCTIONS = 1500


@dataclass(frozen=True)
class Model:
    network: Network
    weights: dict[str, Floats]
    opcodes: dict[str, list[str]]  # by CPU, those in its training blocks
    report: dict[str, Any]  # how it was trained, and its error on held-out blocks

    def find_cpu(self, name: str | None) -> str:
        cpus = self.network.cpus
        if name is None:
            if len(cpus) > 1:
                raise RuncastError(f"this model predicts several CPUs. Choose one with --cpu: {', '.join(cpus)}.")
            return cpus[0]
        folded = "".join(name.casefold().split())
        for cpu in sorted(cpus, key=lambda cpu: cpu != name):
            if "".join(cpu.casefold().split()) in (folded, _CPU_NAMES.get(folded)):
                return cpu
        raise RuncastError(
            f'this model has no CPU "{name}".{did_you_mean(name, cpus)} It predicts {", ".join(cpus)}; '
            "`runcast blocks train` makes a model of another."
        )

    def predict(self, tokens: Ints, features: BlockFeatures, cpus: Sequence[str]) -> Floats:
        """Cycles per iteration, [blocks, cpus]."""
        result = np.empty((len(features.counts), len(cpus)), dtype=np.float32)
        for blocks in batches_by_length(features.counts, _BATCH_INSTRUCTIONS):
            result[blocks] = self.network.log_cycles(NumpyArrays(), self.weights, tokens, features.take(blocks), cpus)
        return np.exp(result)


def save_model(model: Model, path: Path) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        **vars(model.network),
        "opcodes": model.opcodes,
        "report": model.report,
    }
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(model.weights, {"runcast": json.dumps(header, allow_nan=False)}))


def _is_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _network(header: dict[str, Any], path: Path) -> Network:
    if not (
        header.get("architecture") in list(ENCODERS)
        and all(_is_names(header.get(key)) for key in ("vocabulary", "cpus"))
        and all(isinstance(header.get(key), dict) for key in ("opcodes", "report"))
        and header["cpus"]
        and all(_is_names(header["opcodes"].get(cpu)) for cpu in header["cpus"])
    ):
        raise RuncastError(f"{path} is damaged: its header lacks the architecture, vocabulary, CPUs or report.")
    architecture = WIDE_GRAPH if (header["version"], header["architecture"]) == (1, "graph") else header["architecture"]
    return Network(architecture, tuple(header["vocabulary"]), tuple(header["cpus"]))


def load_model(path: Path = SHIPPED) -> Model:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RuncastError(f"{path} is larger than a model's limit of {format_bytes(MAX_BYTES)}.")
        with safe_open(path, "numpy") as file:
            header = parse_json((file.metadata() or {}).get("runcast", "null"), path)
            check_format(header, path, name=FORMAT, version=VERSION)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    except OSError as error:
        raise RuncastError(f"cannot read the model {path}: {error.strerror or error}.") from error
    except (SafetensorError, TypeError) as error:
        raise RuncastError(f"{path} is not a model from `runcast blocks train` ({describe(error)}).") from error
    network = _network(header, path)
    usable = {name: values.shape for name, values in weights.items() if values.dtype == np.float32}
    if usable != network.shapes() or not all(np.isfinite(values).all() for values in weights.values()):
        raise RuncastError(f"{path} is damaged: its weights do not fit a {network.architecture} model.")
    return Model(network, weights, header["opcodes"], header["report"])

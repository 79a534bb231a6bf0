"""Traces of published models, kept on disk so that a later question needs no torch.

An entry is found by everything that decides its trace, so none is ever out of date. A user's module, factory or loss
has no such key, and is never kept.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.home import home
from runcast.base.files.writing import write_text
from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.ownership import own_process
from runcast.trace.trace import Trace
from runcast.trace.trace_reading import own_trace_from
from runcast.trace.trace_writing import trace_document
from runcast.trace.workload_options import Options

MAX_BYTES = 256 * 2**20

_LIBRARIES = ("torch", "transformers", "timm", "diffusers")
_OWN_SOURCES = (
    "base/options.py",
    "trace/**/*.py",
    "sources/*.py",
    "sources/families/*.py",
    "sources/gguf/source.py",
    "sources/tracing/**/*.py",
    "sources/workloads/**/*.py",
)
# How the names of the environment variables begin that torch, the model libraries and their dependencies read.
_VARIABLE_PREFIXES = (
    *("TORCH", "PYTORCH", "ATEN_", "CUDA", "CUBLAS", "CUDNN", "NVIDIA_", "XLA_", "PT_", "TRITON_", "FLASH_"),
    *("TIMM_", "TRANSFORMERS_", "DIFFUSERS_", "ACCELERATE_", "FSDP_", "HF_", "KERNELS_", "LOCAL_KERNELS"),
    *("USE_", "DISABLE_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONPATH", "PYTHONOPTIMIZE"),
)
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"  # as it loads, so a key would change within one process


def may_reuse_traces() -> bool:
    """A program that has torch loaded may have patched it."""
    return (own_process.get() or "torch" not in sys.modules) and not os.environ.get("RUNCAST_NO_CACHE")


def entry_for(model: Published, options: Options, settings: Mapping[str, Any], kind: str = "traces") -> Path | None:
    """Where this trace is kept, or None if it may not be. `settings` are whatever else the tracer is told."""
    if not may_reuse_traces() or options.trust_remote_code or not _installation():
        return None
    try:
        key = json.dumps([_installation(), _library_variables(), *model, options.to_dict(), settings])
    except TypeError:  # a tensor or a function
        return None
    return home() / "cache" / kind / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def read_entry(path: Path) -> Trace | None:
    document = read_document(path)
    return None if document is None else own_trace_from(document)


def write_entry(path: Path, trace: Trace, classes: Iterable[type]) -> None:
    write_document(path, trace_document(trace), classes)


def read_document(path: Path) -> dict[str, Any] | None:
    try:
        content = path.read_text(encoding="utf-8")
        text = content[len(_sealed(path, "")) - 1 : -1]
        if content != _sealed(path, text):
            return None
        document: dict[str, Any] = json.loads(text)
        if _stamps(document["sources"]) != document["sources"]:
            return None
    except (OSError, ValueError):  # absent, evicted just now, or damaged
        return None
    with suppress(OSError):
        path.touch()
    return document


def write_document(path: Path, document: Mapping[str, Any], classes: Iterable[type]) -> bool:
    """`classes` are those of the model's modules. People edit a library's model files where they are installed."""
    modules = {sys.modules.get(base.__module__) for kind in set(classes) for base in kind.__mro__}
    files = filter(None, (getattr(module, "__file__", None) for module in modules))
    try:
        text = json.dumps({**document, "sources": _stamps(files)}, separators=(",", ":"), allow_nan=False)
        write_text(path, _sealed(path, text))
        _evict(path.parent)
    except (RuncastError, OSError):  # a full or read-only disk costs only time
        return False
    return True


def _sealed(path: Path, text: str) -> str:
    """With a digest of the text and of its key. A changed digit would still be a valid trace, of something else."""
    digest = hashlib.sha256(f"{path.name}{text}".encode()).hexdigest()
    return f'{{"sha256":"{digest}","trace":{text}}}'


def _library_variables() -> list[tuple[str, str]]:
    """Any of them may change what a model runs, as TIMM_FUSED_ATTN does."""
    names = (name for name in os.environ if name.startswith(_VARIABLE_PREFIXES) and name != _SET_BY_TORCH)
    return sorted((name, os.environ[name]) for name in names)


def _stamps(files: Iterable[str]) -> dict[str, list[int]]:
    return {file: [(status := os.stat(file)).st_mtime_ns, status.st_size] for file in files}


def _evict(folder: Path) -> None:
    """The least recently used go first. Another process may be doing the same."""
    found = []
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):
            found.append((path.stat(), path))
    held_bytes = 0
    for status, path in sorted(found, key=lambda each: -each[0].st_mtime_ns):
        if (held_bytes := held_bytes + status.st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


@cache
def _installation() -> str | None:
    """A digest of the tracer's source and of every installed version, since libraries change course by what they find.

    None if a library is a checkout, any file of which may change under one version.
    """
    digest = hashlib.sha256(sys.version.encode())
    package = Path(__file__).parents[2]
    for pattern in _OWN_SOURCES:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    for library in _LIBRARIES:
        if (spec := find_spec(library)) is None:
            continue
        folder = Path(spec.origin or "").parent.parent
        installed = sorted(name for name in os.listdir(folder) if name.endswith(".dist-info"))
        if not any(name.lower().startswith(f"{library}-") for name in installed):
            return None
        digest.update(repr((folder, installed)).encode())
    return digest.hexdigest()

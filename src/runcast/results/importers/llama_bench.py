"""What llama.cpp's llama-bench prints with `-o json` or `-o jsonl`."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_lines, read_text
from runcast.base.files.writing import StrPath
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import PendingRecord, build, count, identity, number, text

_OPENING_CHARACTERS = 2**16
_LONGEST_LINE = 2**23  # of a file that was saved without line breaks
_TEST_KEYS = {"model_type", "n_prompt", "n_gen", "avg_ts"}
_NEXT_OBJECT = re.compile(r"[\s\[\],]*\{")
_OBJECT_ON_A_NEW_LINE = re.compile(r"^[ \t\[\],]*\{", re.MULTILINE)
# Builds before late 2024 have a flag for each backend, and no list of them.
_BACKEND_FLAGS = {
    "cuda": "CUDA",
    "metal": "Metal",
    "vulkan": "Vulkan",
    "sycl": "SYCL",
    "opencl": "OpenCL",
    "kompute": "Kompute",
}
_HOST_BACKENDS = {"cpu", "blas", "zendnn", "rpc"}
_TYPE = re.compile(r"\b([IT]?Q\d\w*|B?F16|F32|[MN][XV]FP4)\b(?: (MoE|mix))?(?: - (Small|Medium|Large))?")
_IRREGULAR_TYPES = {"q2_k_m": "q2_k", "iq3_s_mix": "iq3_m"}
_ENDPOINT = re.compile(r"[\w.-]{1,255}:\d{2,5}\b")  # an RPC device is named by its host


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaBenchRun:
    """One test. It processes `prompt_tokens` and then generates `new_tokens`, after `depth` that are not timed."""

    model_filename: str  # without its folders
    model_type: str  # such as "llama 8B Q4_K - Medium"
    model_size_bytes: int | None  # of the tensors, without the header
    model_params: int | None
    cpu_info: str
    gpu_info: str  # every GPU that was found, used or not, with commas between
    backends: tuple[str, ...]
    devices: str  # "auto", "none", or the GPUs that were chosen
    threads: int | None
    n_gpu_layers: int | None  # None: left to llama.cpp. A build without a GPU states a number too
    n_cpu_moe: int
    split_mode: str
    tensor_split: str  # empty where it was left to llama.cpp
    tensor_overrides: str  # of -ot, or empty
    cache_on_host: bool
    embeddings: bool
    batch_size: int | None
    ubatch_size: int | None
    flash_attention: bool | None  # None: left to llama.cpp
    cache_type: str  # of the keys
    value_cache_type: str
    prompt_tokens: int
    new_tokens: int
    depth: int
    tokens_per_second: float  # of the prompt and the new tokens together; the mean over the repetitions
    samples_seconds: tuple[float, ...]
    build_number: int | None
    build_commit: str
    measured_at: str

    @property
    def uses_gpu(self) -> bool:
        """Whether any layer is on a GPU."""
        has_gpu = bool(self.gpu_info or {name.lower() for name in self.backends} - _HOST_BACKENDS)
        return has_gpu and self.devices != "none" and self.n_gpu_layers != 0

    @property
    def quantize(self) -> str | None:
        """The file's mix of types as llama-quantize names it, such as "q4_k_m"."""
        found = _TYPE.search(self.model_type)
        if not found:
            return None
        name = "_".join(filter(None, (found[1], found[2], (found[3] or "")[:1]))).lower()
        return _IRREGULAR_TYPES.get(name, name)


def is_llama_bench(path: StrPath) -> bool:
    """Reads only the start of the file."""
    opening = ""
    if not os.path.isfile(path):
        return False
    try:
        with closing(read_lines(path, _LONGEST_LINE)) as lines:  # type: ignore[type-var]
            for line in lines:
                opening += line
                if len(opening) >= _OPENING_CHARACTERS:
                    break
    except RuncastError:
        return False
    return opens_with_test(opening)


def read_llama_bench(path: StrPath) -> list[LlamaBenchRun]:
    output, runs = read_text(path), []
    if not opens_with_test(output):
        raise RuncastError(f"{path} is not what llama-bench prints with -o json or -o jsonl.")
    try:
        for test in _objects(output):
            runs.append(_run(test))
    except RuncastError as error:
        raise RuncastError(f"{path}, test {len(runs) + 1}: {error}") from error
    return runs


def opens_with_test(output: str) -> bool:
    opening = output[:_OPENING_CHARACTERS]
    try:
        return next(_objects(opening), {}).keys() >= _TEST_KEYS
    except RuncastError:  # if it is a damaged test, reading it says what is wrong
        return all(f'"{key}"' in opening for key in _TEST_KEYS)


def rows(output: str) -> Iterator[PendingRecord]:
    for index, test in enumerate(_objects(output), 1):
        yield f"test {index}", partial(_record, test)


def _objects(output: str) -> Iterator[dict[str, Any]]:
    """The tests one by one, whether a list holds them or a line each.

    llama-bench leaves its list open when a model fails to load, and people append several runs, and its log, to a file.
    """
    decoder, position = json.JSONDecoder(), 0
    while start := _NEXT_OBJECT.match(output, position) or _OBJECT_ON_A_NEW_LINE.search(output, position):
        try:
            test, position = decoder.raw_decode(output, start.end() - 1)
        except (ValueError, RecursionError) as error:
            raise RuncastError(f"a test is cut short or is not valid JSON ({error}).") from error
        yield test


def _run(test: dict[str, Any]) -> LlamaBenchRun:
    if missing := sorted(_TEST_KEYS - test.keys()):
        raise RuncastError(f"it has no {' or '.join(missing)}.")
    prompt_tokens, new_tokens = _whole(test, "n_prompt"), _whole(test, "n_gen")
    tokens_per_second = number(test["avg_ts"], "avg_ts")
    if not prompt_tokens + new_tokens or not tokens_per_second:
        raise RuncastError("it timed no tokens.")
    samples = test.get("samples_ns", [])
    if not isinstance(samples, list):
        raise RuncastError("samples_ns must be a list of numbers.")
    old_cache_type = "f32" if test.get("f16_kv") is False else "f16"
    tensor_split, overrides = text(test.get("tensor_split")), text(test.get("tensor_buft_overrides"))
    return LlamaBenchRun(
        model_filename=PureWindowsPath(str(test.get("model_filename") or "")).name,
        model_type=text(test["model_type"]),
        model_size_bytes=count(test.get("model_size")),
        model_params=count(test.get("model_n_params")),
        cpu_info=text(test.get("cpu_info")),
        gpu_info=text(test.get("gpu_info")),
        backends=_backends(test),
        devices=text(test.get("devices"), "auto"),
        threads=count(test.get("n_threads")),
        n_gpu_layers=None if _is_automatic(test.get("n_gpu_layers", -1)) else _whole(test, "n_gpu_layers"),
        n_cpu_moe=_whole(test, "n_cpu_moe"),
        split_mode=text(test.get("split_mode"), "layer"),
        tensor_split="" if tensor_split == "0.00" else tensor_split,
        tensor_overrides="" if overrides == "none" else overrides,
        cache_on_host=_flag(test, "no_kv_offload"),
        embeddings=_flag(test, "embeddings"),
        batch_size=count(test.get("n_batch")),
        ubatch_size=count(test.get("n_ubatch"), test.get("n_batch")),  # the two were one before 2024
        flash_attention=None if _is_automatic(test.get("flash_attn")) else _flag(test, "flash_attn"),
        cache_type=text(test.get("type_k"), old_cache_type),
        value_cache_type=text(test.get("type_v"), old_cache_type),
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        depth=_whole(test, "n_depth"),
        tokens_per_second=tokens_per_second,
        samples_seconds=tuple(number(each, "each of samples_ns") / 1e9 for each in samples),
        build_number=count(test.get("build_number")),
        build_commit=text(test.get("build_commit")),
        measured_at=text(test.get("test_time")),
    )


def _whole(test: dict[str, Any], key: str) -> int:
    """A build from before a setting lacks its key, and ran as if it were 0."""
    value = number(test.get(key, 0), key)
    if not value.is_integer() or value >= 2**31:
        raise RuncastError(f"{key} must be a whole number below 2**31, not {value:g}.")
    return int(value)


def _flag(test: dict[str, Any], key: str) -> bool:
    value = test.get(key, False)
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise RuncastError(f"{key} must be true or false, not {repr(value)[:60]}.")
    return str(value).lower() in ("true", "1")


def _is_automatic(setting: Any) -> bool:
    return str(setting) in ("-1", "auto")


def _backends(test: dict[str, Any]) -> tuple[str, ...]:
    listed = [name.strip() for name in text(test.get("backends")).split(",") if name.strip()]
    flagged = [name for key, name in _BACKEND_FLAGS.items() if _flag(test, key)]
    return tuple(listed or flagged or ["CPU"])


def _record(test: dict[str, Any]) -> Record:
    run = _run(test)
    if not (model := identity(run.model_filename, run.model_type)):
        raise RuncastError("it names no model.")
    gpus = _without_hosts(run.gpu_info)
    tokens = run.prompt_tokens + run.new_tokens
    return build(
        source="llama-bench",
        model=model,
        device=text(gpus if run.uses_gpu else "", run.cpu_info) or "unknown",
        status="ok",
        timed=_what_was_timed(run),
        measured_at=run.measured_at,
        options={
            "mode": "generate" if run.new_tokens else "forward",
            "batch": 1,
            "dtype": run.quantize,
            "seq": run.prompt_tokens or None,
            "new_tokens": run.new_tokens or None,
            "depth": run.depth or None,
        },
        choices={
            "library": "llama.cpp",
            "model_type": run.model_type,
            "threads": run.threads,
            "n_gpu_layers": run.n_gpu_layers if run.uses_gpu else 0,
            "n_cpu_moe": run.n_cpu_moe or None,
            "devices": None if run.devices == "auto" else _without_hosts(run.devices),
            "split_mode": None if run.split_mode == "layer" else run.split_mode,
            "tensor_split": run.tensor_split,
            "tensor_overrides": _without_hosts(run.tensor_overrides),
            "cache_on_host": run.cache_on_host or None,
            "embeddings": run.embeddings or None,
            "batch_size": run.batch_size,
            "ubatch_size": run.ubatch_size,
            "flash_attention": "auto" if run.flash_attention is None else run.flash_attention,
            "cache_type": f"{run.cache_type}/{run.value_cache_type}",
        },
        host={"cpu": {"name": run.cpu_info}},
        versions={"llama.cpp": f"b{run.build_number} {run.build_commit}" if run.build_number else run.build_commit},
        samples_seconds=run.samples_seconds,
        reported={
            "tokens_per_second": run.tokens_per_second,
            "median_seconds": None if run.samples_seconds else tokens / run.tokens_per_second,
        },
        details={
            "params": run.model_params,
            "model_bytes": run.model_size_bytes,
            "backends": ",".join(run.backends),
            "gpus": gpus,
        },
        notes=[not run.samples_seconds and "The test lists no samples, so its time is worked out from its mean rate."],
    )


def _without_hosts(devices: str) -> str:
    return _ENDPOINT.sub("<address>", devices)


def _what_was_timed(run: LlamaBenchRun) -> str:
    parts = []
    if run.prompt_tokens:
        parts.append(f"a prompt of {run.prompt_tokens:,} tokens")
    if run.new_tokens:
        parts.append(f"generating {run.new_tokens:,} tokens")
    context = f" after a context of {run.depth:,}" if run.depth else ""
    return f"{', then '.join(parts)}{context}, without tokenising or sampling"

"""Finding result files under a path, telling their formats apart, and reading them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.base.files.documents import MAX_BYTES, parse_json, read_text
from runcast.results.benchmark_record import Record
from runcast.results.importers import (
    ck,
    google_benchmark,
    llama_bench,
    mlperf_log,
    mlperf_table,
    own,
    pytest_benchmark,
    vllm_bench,
)
from runcast.results.importers.base import NoResult, PendingRecord

IMPORTERS = (
    own.EXPORTS,
    ck.RUNS,
    ck.PLATFORMS,
    mlperf_log.LOGS,
    mlperf_table.TABLES,
    pytest_benchmark.BENCHMARKS,
    google_benchmark.BENCHMARKS,
    vllm_bench.RUNS,
)
FORMATS = (
    "Collective Knowledge, MLPerf Inference, CM, pytest-benchmark, Google Benchmark, vllm bench serve, "
    "llama-bench and runcast"
)

_CANDIDATE = re.compile(r".*\.json|.*(mlperf|summary).*\.(txt|log)|summary.*\.csv", re.IGNORECASE)
# Large, and either derived from a result file or without times.
_NEVER = re.compile(
    r"\._.*|pipeline\.json|ckp-.*\.(flat|features|features_flat)\.json|.*mlperf_log_(accuracy|trace)\.json"
)
_UNVISITED = (".git", ".venv", "__MACOSX", "node_modules")


@dataclass
class Scan:
    """What `records` has met so far, other than records."""

    files_read: int = 0
    passed_over: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def records(self, paths: Iterable[Path]) -> Iterator[Record]:
        for path in paths:
            if not path.is_dir():
                yield from self._read(path, named=True)
                continue
            for file in self._walk(path):
                if _is_candidate(file):
                    yield from self._read(file, named=False)
                else:
                    self.passed_over.append(str(file))

    def _walk(self, top: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self.faults.append(f"cannot read {error.filename}: {error.strerror}.")

        for folder, subfolders, names in os.walk(top, onerror=unreadable):
            subfolders[:] = sorted(name for name in subfolders if name not in _UNVISITED)
            yield from (Path(folder, name) for name in sorted(names))

    def _read(self, path: Path, *, named: bool) -> Iterator[Record]:
        try:
            if (rows := _rows(path)) is None:
                if named:
                    raise RuncastError(f"{path} is in no known format. runcast reads results of {FORMATS}.")
                self.passed_over.append(str(path))
                return
            self.files_read += 1
            for name, convert in rows:
                try:
                    yield convert()
                except RuncastError as error:
                    (self.left_out if isinstance(error, NoResult) else self.faults).append(_about(path, name, error))
        except RuncastError as error:
            self.faults.append(_about(path, "", error))


def _about(path: Path, row: str, error: RuncastError) -> str:
    if str(path) in str(error):
        return str(error)
    return f"{path}, {row[:100]}: {error}" if row else f"{path}: {error}"


def _is_candidate(path: Path) -> bool:
    name = path.name.removesuffix(".gz")
    if name.lower().endswith(".jsonl"):  # data sets have this suffix too, and may be of any size
        return llama_bench.is_llama_bench(path)
    repeats_summary = "log_detail" in name and path.with_name(path.name.replace("log_detail", "log_summary")).exists()
    return bool(_CANDIDATE.fullmatch(name)) and not _NEVER.fullmatch(name) and not repeats_summary and path.is_file()


def _rows(path: Path) -> Iterable[PendingRecord] | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return mlperf_table.csv_rows(path) if mlperf_table.is_summary_csv(path) else None
    if suffix == path.suffix and path.is_file() and path.stat().st_size > MAX_BYTES and own.is_untouched_export(path):
        return own.streamed_rows(path)
    text = read_text(path)
    if llama_bench.opens_with_test(text):
        return llama_bench.rows(text)
    document = parse_json(text, path) if suffix == ".json" or text.lstrip()[:1] in ("{", "[") else text
    whole = Path(os.path.abspath(path))
    return next((each.rows(document, whole) for each in IMPORTERS if each.recognises(document, whole)), None)

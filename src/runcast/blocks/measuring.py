"""From files of blocks to a training set of this host's timings, by way of a resumable campaign."""

import hashlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.files.tables import write_table
from runcast.base.files.writing import atomic_path
from runcast.blocks.block import CONTENDED, MEASURED, Block, Tally
from runcast.blocks.formats.block_writer import Destination, write_blocks
from runcast.blocks.formats.messages import record_of
from runcast.blocks.formats.proto_schema import BlockRecord
from runcast.blocks.sandbox.confined import check_platform
from runcast.blocks.sandbox.setups import REBASED
from runcast.measure.campaign.journal import discard, journal_for, read_outcomes
from runcast.measure.campaign.outcomes import Outcome
from runcast.measure.campaign.runner import run_campaign

CHUNK_BLOCKS = 200

_REBASED_NOTE = "runcast_rebased_addresses"
_WORKER = "runcast.blocks.sandbox.chunks:measure_chunk"
_CHUNK_LIMIT_SECONDS = 900


def failures_path(output: Path) -> Path:
    return output.with_suffix(".failures.csv")


def vocabulary_path(output: Path) -> Path:
    return output.with_suffix(".vocab.txt")


def _spool(blocks: Iterable[Block], file: IO[str]) -> tuple[int, str]:
    """Reads the whole input before any of it is run. Gives the number of blocks and their digest."""
    count, digest, stream = 0, hashlib.sha256(), iter(blocks)
    while chunk := list(islice(stream, CHUNK_BLOCKS)):
        if bare := next((block for block in chunk if not block.code), None):
            raise RuncastError(f"{bare.origin}: the record has no machine code, so there is nothing to run.")
        hexes = [block.code.hex() for block in chunk]
        file.write(json.dumps([hexes, [[block.origin, _given(block)] for block in chunk]]) + "\n")
        digest.update(" ".join([*hexes, ""]).encode())
        count += len(chunk)
    return count, digest.hexdigest()


def _given(block: Block) -> str:
    """The record's own description of the block, with its annotations, less those of an earlier measurement."""
    if block.record is None:
        return ""
    record = BlockRecord(basic_block=block.record.basic_block)
    for instruction in record.basic_block.canonicalized_instructions[:1]:
        notes = instruction.instruction_annotations
        for at in reversed([at for at, note in enumerate(notes) if note.name in (CONTENDED, _REBASED_NOTE)]):
            del notes[at]
    return str(record.SerializeToString().hex())


def _chunks(file: IO[str]) -> Iterator[tuple[list[str], list[list[str]]]]:
    file.seek(0)
    return map(json.loads, file)


class _FailureRow(NamedTuple):
    """The columns of the file of failures."""

    hex: str
    reason: str
    origin: str
    detail: str


class _Measured(NamedTuple):
    code_hex: str
    origin: str
    given: str  # see `_given`
    result: dict[str, Any]
    outcome: Outcome  # of its whole chunk


def _results(file: IO[str], journal: Path) -> Iterator[_Measured]:
    for (hexes, origins), outcome in zip(_chunks(file), read_outcomes(journal), strict=True):
        results = [{"failure": "worker failed"}] * len(hexes) if outcome.failure else outcome.value
        for code_hex, (origin, given), result in zip(hexes, origins, results, strict=True):
            yield _Measured(code_hex, origin, given, result, outcome)


def _block(measured: _Measured, cpu: str) -> Block:
    result = measured.result
    block = Block(bytes.fromhex(measured.code_hex), measured.origin, {f"{MEASURED}: {cpu}": result["cycles"]})
    if measured.given:
        block.record = BlockRecord.FromString(bytes.fromhex(measured.given))
        block.record.inverse_throughputs.add(source=f"{MEASURED}: {cpu}", inverse_throughput_cycles=[result["cycles"]])
    warnings = {CONTENDED: result["contended"], _REBASED_NOTE: result["setup"] == REBASED}
    for name in filter(warnings.get, warnings):
        block.record = record_of(block)
        block.record.basic_block.canonicalized_instructions[0].instruction_annotations.add(name=name, value=1)
    return block


def measure(
    blocks: Iterable[Block],
    destination: Destination,
    *,
    patience_seconds: float,
    runs: int = 1,
    cpu: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Writes the blocks that could be timed, and a side file of the rest. `cpu` replaces the processor's own name."""
    if scheduler is None:
        check_platform()
    journal, side_file = journal_for(destination.path), failures_path(destination.path)
    failures: Counter[str] = Counter()
    setups: Counter[str] = Counter()
    cpus: Counter[str] = Counter()
    contended, worker_error = 0, ""

    def failed(spool: IO[str]) -> Iterator[_FailureRow]:
        nonlocal worker_error
        for each in _results(spool, journal):
            if "failure" in each.result:
                failures[each.result["failure"]] += 1
                worker_error = worker_error or each.outcome.detail
                yield _FailureRow(each.code_hex, each.result["failure"], each.origin, each.outcome.detail)

    def timed(spool: IO[str]) -> Iterator[Block]:
        nonlocal contended
        for each in _results(spool, journal):
            if "failure" not in each.result:
                assert each.outcome.host is not None  # only a lost task has none
                name = cpu or each.outcome.host["cpu"]["name"]
                cpus[name] += 1
                setups[each.result["setup"]] += 1
                if each.result["contended"]:
                    contended += 1
                yield _block(each, name)

    with tempfile.TemporaryFile("w+") as spool:
        total, digest = _spool(blocks, spool)
        if not total:
            raise RuncastError("there are no blocks to measure.")
        identity = f"blocks 1 {CHUNK_BLOCKS} {digest}"
        if runs > 1:
            identity += f" {runs} runs"
        start = time.monotonic()
        resumed = run_campaign(
            _WORKER,
            (
                (str(number), {"hexes": hexes, "patience_seconds": patience_seconds, "runs": runs})
                for number, (hexes, _) in enumerate(_chunks(spool))
            ),
            journal,
            label="measuring",
            identity=identity,
            total=total,
            weight=lambda task: len(task["hexes"]),
            workers=workers,
            scheduler=scheduler,
            timeout_seconds=runs * (_CHUNK_LIMIT_SECONDS + patience_seconds),
        )
        seconds = time.monotonic() - start
        with (
            atomic_path(side_file) as scratch,
            scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            write_table(file, _FailureRow._fields, failed(spool))
        if failures.total() < total:
            write_blocks(timed(spool), destination, Tally())
    discard(journal)
    measured = total - failures.total()
    return {
        "blocks": total,
        "measured": measured,
        "failures": dict(failures.most_common()),
        "setups": dict(setups.most_common()),
        "contended": contended,
        "resumed": resumed,
        "blocks_per_second": (total - resumed) / seconds,
        "cpus": list(cpus),
        "outputs": [str(path) for path in destination.files] if measured else [],
        "vocabulary": str(destination.vocabulary) if measured and destination.vocabulary else None,
        "failures_file": str(side_file),
        "worker_error": worker_error or None,
    }

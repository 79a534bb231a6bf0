"""Writing blocks in the format that a file's name asks for."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.base.files.writing import atomic_path, check_output, write_text
from runcast.base.progress import progress
from runcast.blocks.block import Block, Tally, cpu_of, sources_for
from runcast.blocks.formats.bhive import ITERATIONS, bhive_line
from runcast.blocks.formats.reading import CSV, HEX, TEXT_PROTO, TFRECORD, format_by_name

MAX_SHARDS = 500  # all are open at once


@dataclass(frozen=True)
class Destination:
    path: Path
    shards: int | None = None
    vocabulary: Path | None = None
    cpu: str | None = None  # whose timing a CSV gets, where a block has several
    per_100: bool = False  # whether records get cycles per 100 iterations, as a CSV always does

    @property
    def files(self) -> list[Path]:
        if self.shards is None:
            return [self.path]
        return [self.path.with_stem(f"{self.path.stem}-{shard:05}-of-{self.shards:05}") for shard in range(self.shards)]

    @property
    def unit(self) -> str:
        per_100 = self.per_100 or format_by_name(self.path.name) == CSV
        return "cycles per 100 iterations" if per_100 else "cycles per iteration"

    def check(self, inputs: Sequence[Path], *, overwrite: bool, beside: Sequence[Path] = ()) -> None:
        if format_by_name(self.path.name) is None:
            raise RuncastError(
                f"cannot tell the format of {self.path}. End its name in .tfrecord, .pbtxt, .csv or .hex."
            )
        if self.shards is not None and not 1 <= self.shards <= MAX_SHARDS:
            raise RuncastError(f"--shards must be from 1 to {MAX_SHARDS}.")
        outputs = [*self.files, *filter(None, [self.vocabulary]), *beside]
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise RuncastError(f"{self.vocabulary} cannot hold both the vocabulary and blocks. Choose another name.")
        for path in outputs:
            check_apart(path, inputs, overwrite=overwrite)


def check_apart(output: Path, inputs: Sequence[Path], *, overwrite: bool) -> None:
    if output.exists() and any(os.path.exists(path) and path.samefile(output) for path in inputs):
        raise RuncastError(f"{output} is also an input. Choose another name for the output.")
    check_output(output, overwrite=overwrite)


def _csv_cycles(block: Block, cpu: str | None) -> float | None:
    sources = sources_for(block, cpu)
    if len(sources) > 1:
        names = "; ".join(map(cpu_of, sources))
        raise RuncastError(
            f"{block.origin}: a CSV holds one timing, and this block has several. Choose with --cpu: {names}."
        )
    return block.cycles[sources[0]] if sources else None


class _Encoder:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._kind = format_by_name(destination.path.name)
        self.tokens: set[str] = set()
        self.timed = 0
        self._annotated: bool | None = None

    def encode(self, block: Block, tally: Tally) -> bytes | None:
        try:
            if self._kind in (CSV, HEX) and not block.code:
                raise RuncastError(f"the record has no machine code, which a {self._kind} file needs.")
            if self._kind not in (CSV, HEX) or self._destination.vocabulary:
                encoded = self._as_record(block)
        except RuncastError as error:
            tally.invalid(block.origin, error)
            return None
        if self._kind in (CSV, HEX):
            cycles = _csv_cycles(block, self._destination.cpu) if self._kind == CSV else None
            if cycles is not None:
                self.timed += 1
            return bhive_line(block.code, cycles).encode()
        if block.cycles:
            self.timed += 1
        return encoded

    def _as_record(self, block: Block) -> bytes:
        from runcast.blocks.formats import canonical, messages, textproto, tfrecord  # protobuf takes a while to load

        annotated = block.annotated is not None
        if self._kind not in (CSV, HEX) and annotated != (annotated if self._annotated is None else self._annotated):
            raise RuncastError("blocks with execution annotations and blocks without cannot share a file.")
        if annotated and self._kind == TEXT_PROTO:
            raise RuncastError("a text proto has no place for execution annotations. Write a .tfrecord.")
        self._annotated, record = annotated, messages.record_of(block)
        if self._destination.per_100:
            messages.rescale(record, ITERATIONS, 1)
        if self._destination.vocabulary:
            self.tokens.update(canonical.STRUCTURAL_TOKENS)
            self.tokens.update(*map(canonical.named_tokens, record.basic_block.canonicalized_instructions))
        if self._kind in (CSV, HEX):
            return b""
        return (
            tfrecord.framed((block.annotated or record).SerializeToString())
            if self._kind == TFRECORD
            else textproto.as_text(record).encode()
        )


def write_blocks(blocks: Iterable[Block], destination: Destination, tally: Tally) -> tuple[int, int]:
    """Deals the blocks out to the shards in turn. Gives how many were written, and how many of them with a timing."""
    encoder, written = _Encoder(destination), 0
    offered: set[str] = set()
    with ExitStack() as stack:
        files = [stack.enter_context(stack.enter_context(atomic_path(path)).open("wb")) for path in destination.files]
        advance = stack.enter_context(progress("blocks written"))
        for block in blocks:
            if (encoded := encoder.encode(block, tally)) is not None:
                files[written % len(files)].write(encoded)
                written += 1
                if written % 1000 == 0:
                    advance(1000)
                if not encoder.timed and len(offered) < 10:
                    offered.update(map(cpu_of, block.cycles))
        if not written:
            raise RuncastError(f"there are no blocks to write{tally.summary()}.")
        if destination.cpu and offered and not encoder.timed:
            raise RuncastError(
                f'no block has a timing for "{destination.cpu}". Choose from: {"; ".join(sorted(offered))}.'
            )
        if destination.vocabulary:
            write_text(destination.vocabulary, "".join(f"{token}\n" for token in sorted(encoder.tokens)))
    return written, encoder.timed

"""The blocks of any file that we read, as a stream."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Tally
from runcast.blocks.formats.bhive import ITERATIONS, read_bhive
from runcast.blocks.x86 import decode, parse_hex

BINARY, TFRECORD, TEXT_PROTO, CSV, HEX = "ELF", ".tfrecord", ".pbtxt", ".csv", ".hex"
LLVM_IR = "LLVM IR"

_EXTENSIONS = {".tfrecord": TFRECORD, ".tfrecords": TFRECORD, ".pbtxt": TEXT_PROTO, ".textproto": TEXT_PROTO}
_EXTENSIONS |= {".csv": CSV, ".hex": HEX, ".txt": HEX}
_SHARD = re.compile(r"-\d+-of-\d+$")
_OTHER_BINARIES = {
    b"MZ\x90": "a Windows program",
    b"\xcf\xfa\xed\xfe": "a macOS program",
    b"\xca\xfe\xba\xbe": "a macOS program or a Java class",
    b"!<arch>": "an archive of objects (`ar x` unpacks it)",
}


def format_by_name(name: str) -> str | None:
    return _EXTENSIONS.get(_SHARD.sub("", Path(name.lower()).suffix))


def format_of(path: Path) -> str:
    """A binary is known by its content, the rest by their extension. Any other file is taken for CSV or hex lines."""
    try:
        if path.exists() and not path.is_file():
            raise RuncastError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}. Give a file.")
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise RuncastError(f"cannot read {path}: {error.strerror}.") from error
    for magic, what in _OTHER_BINARIES.items():
        if start.startswith(magic):
            raise RuncastError(f"{path} is {what}. Only x86-64 ELF executables, libraries and objects are supported.")
    if start.startswith(b"BC\xc0\xde") or path.suffix.lower() in (".ll", ".bc"):
        return LLVM_IR
    return BINARY if start.startswith(b"\x7fELF") else format_by_name(path.name.lower().removesuffix(".gz")) or CSV


def _read_records(path: Path, kind: str, tally: Tally, per_100: bool | None) -> Iterator[Block]:
    from runcast.blocks.formats import messages, textproto, timing_units  # protobuf takes a while to load

    if kind == TFRECORD and messages.holds_annotations(path):
        yield from messages.read_annotated(path, tally)
        return
    records = messages.read_binary_records(path) if kind == TFRECORD else textproto.read_records(path)
    for origin, record in timing_units.per_iteration(records, tally) if per_100 is None else records:
        if per_100:
            messages.rescale(record, 1, ITERATIONS)
        try:
            yield messages.block_of(record, origin)
        except RuncastError as error:
            tally.invalid(origin, error)


def read_files(
    paths: Sequence[Path],
    tally: Tally,
    *,
    symbols: Sequence[str] = (),
    cpu: str | None = None,
    per_100: bool | None = False,
    distinct: bool = True,
) -> Iterator[Block]:
    """Reads the blocks of files in any of the formats.

    `cpu` names a CSV's timings. `per_100` says that a Gematria file's are for 100 iterations, like a CSV's.

    With None, that is told from the timings. Only the blocks of binaries are ever made `distinct`.
    """
    kinds = [format_of(path) for path in paths]
    binaries, modules = (
        [path for path, kind in zip(paths, kinds, strict=True) if kind == of] for of in (BINARY, LLVM_IR)
    )
    if binaries or modules:
        from runcast.blocks.llvm_ir import extract_with_ir

        yield from extract_with_ir(binaries, modules, tally, symbols=symbols, distinct=distinct)
    elif symbols:
        raise RuncastError("--symbol picks a function of an ELF binary or of LLVM IR, and no input is one.")
    for path, kind in zip(paths, kinds, strict=True):
        if kind in (CSV, HEX):
            yield from read_bhive(path, tally, cpu=cpu)
        elif kind not in (BINARY, LLVM_IR):
            yield from _read_records(path, kind, tally, per_100)


def read_hex_or_files(inputs: Sequence[str], tally: Tally, *, symbols: Sequence[str] = ()) -> Iterator[Block]:
    """An input that is no file and does not look like a file's name is a block. A function is given whole."""
    paths = []
    for number, text in enumerate(inputs, 1):
        if os.path.exists(text) or not re.fullmatch(r"[\w\s]*", text):
            paths.append(Path(text))
            continue
        try:
            code = parse_hex(text)
            if not list(decode(code)):
                raise RuncastError("the block is empty.")
        except RuncastError as error:
            raise RuncastError(f"{error} Give a block in hex, or a file that exists.") from None
        yield Block(code, f"argument {number}")
    yield from read_files(paths, tally, symbols=symbols, distinct=not symbols)

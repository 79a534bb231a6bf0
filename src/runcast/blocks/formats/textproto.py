"""A text-format BasicBlockWithThroughputListProto, read and written one block at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import text_format

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_lines
from runcast.blocks.block import Message
from runcast.blocks.formats.proto_schema import BlockRecord, BlockRecordList

MAX_BLOCK_CHARACTERS = 16 * 2**20
MAX_DEPTH = 16

_BRACKET = re.compile(r"""#.*|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|([{<\[])|([}>\]])""")


def _top_level_fields(path: Path) -> Iterator[tuple[int, str]]:
    """The text of each, and the line on which it starts."""
    parts: list[str] = []
    depth, size, first = 0, 0, 1
    for number, line in enumerate(read_lines(path, MAX_BLOCK_CHARACTERS), 1):
        if not parts:
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            first = number
        if (size := size + len(line)) > MAX_BLOCK_CHARACTERS:
            raise RuncastError(f"{path}, line {first}: over the limit of {MAX_BLOCK_CHARACTERS:,} characters a block.")
        start = 0
        for match in _BRACKET.finditer(line):
            opens, closes = match[1], match[2]
            if opens:
                depth += 1
            elif closes:
                depth -= 1
            if depth > MAX_DEPTH:
                raise RuncastError(f"{path}, line {number}: nested deeper than the limit of {MAX_DEPTH} levels.")
            if closes and depth <= 0:
                yield first, "".join([*parts, line[start : match.end()]])
                parts, size, first, start = [], 0, number, match.end()
        if not start or line[start:].strip(",; \t\n"):
            parts.append(line[start:])
    if depth:
        raise RuncastError(f"{path}, line {first}: the file is truncated inside the block that starts here.")
    yield first, "".join(parts)


def read_records(path: Path) -> Iterator[tuple[str, Message]]:
    for line, text in _top_level_fields(path):
        try:
            records = text_format.Parse(text.lstrip(",;"), BlockRecordList()).basic_blocks
        except text_format.ParseError as error:
            problem = re.sub(r"^\d+:\d+ : ", "", str(error))[:300]
            raise RuncastError(f"{path}, line {line + (error.GetLine() or 1) - 1}: {problem}") from error
        except (ValueError, TypeError) as error:
            raise RuncastError(f"{path}, line {line}: {str(error)[:300]}") from error
        for record in records:
            yield f"{path}, line {line}", record


def as_text(record: Message) -> str:
    known = BlockRecord()
    known.CopyFrom(record)
    known.DiscardUnknownFields()
    if known.ByteSize() != record.ByteSize():
        raise RuncastError(
            "it has fields that are not in the schema we know, and text would lose them. Keep .tfrecord."
        )
    return f"basic_blocks {{\n{text_format.MessageToString(record, indent=2, use_short_repeated_primitives=True)}}}\n"

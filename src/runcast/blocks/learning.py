"""What a model of this machine is learned from, and which blocks are kept back to judge it."""

import os
import random
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import psutil

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block
from runcast.blocks.state import PAGE_BYTES

_HELD_OUT_ONE_IN = 10


def system_libraries() -> list[Path]:
    """The C and maths libraries that Python has loaded: integer code and floating point."""
    paths = {Path(each.path) for each in psutil.Process().memory_maps()}
    if not (found := sorted(path for path in paths if re.match(r"lib[cm][.-]", path.name) and os.path.isfile(path))):
        raise RuncastError("this system has no shared C library to learn from. Name some binaries.")
    return found


def sample(blocks: Sequence[Block], count: int) -> list[Block]:
    """Draws the same blocks each time, so that an interrupted run resumes."""
    return [blocks[at] for at in sorted(random.Random(0).sample(range(len(blocks)), min(count, len(blocks))))]


def is_held_out(block: Block) -> bool:
    """Whole functions, since their blocks resemble each other. Code without a symbol goes page by page."""
    page = block.code.hex() if block.address is None else str(block.address // PAGE_BYTES)
    return zlib.crc32((block.symbol or page).encode(errors="replace")) % _HELD_OUT_ONE_IN == 0

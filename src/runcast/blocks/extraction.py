"""Basic blocks from a binary, by a linear sweep that starts afresh at every function symbol."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import translate
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

from iced_x86 import Decoder, Mnemonic

from runcast.base.errors import RuncastError, did_you_mean
from runcast.blocks.block import Block, Tally
from runcast.blocks.elf import ElfSection, read_sections
from runcast.blocks.screening import objection
from runcast.blocks.x86 import MAX_BLOCK_BYTES


class _CodeRange(NamedTuple):
    path: Path
    names: list[str]  # a function and its aliases; none for code between the symbols
    address: int
    offset: int
    size: int


def _regions(path: Path, section: ElfSection) -> Iterator[_CodeRange]:
    def region(names: list[str], start: int, stop: int) -> _CodeRange:
        return _CodeRange(path, names, start, section.offset + start - section.address, stop - start)

    groups = [list(aliases) for _, aliases in groupby(section.functions, lambda function: function.address)]
    starts = [aliases[0].address for aliases in groups] + [section.address + section.size]
    yield region([], section.address, starts[0])
    for aliases, start, following in zip(groups, starts, starts[1:], strict=False):
        stop = min(start + aliases[-1].size, following) if aliases[-1].size else following
        yield region(sorted((function.name for function in aliases), key=len), start, stop)
        yield region([], stop, following)


def _chosen(regions: list[_CodeRange], patterns: Sequence[str], paths: Sequence[str]) -> list[_CodeRange]:
    chosen = set()
    for pattern in patterns:
        matches = re.compile(translate(pattern)).match
        found = {number for number, region in enumerate(regions) if any(map(matches, region.names))}
        if not found:
            similar = [name for region in regions for name in region.names if len(name) < 2 * len(pattern) + 8]
            raise RuncastError(
                f'there is no function "{pattern}" in {", ".join(paths)}.'
                f"{did_you_mean(pattern, similar[:20_000])} "
                f"C++ names are mangled, so try a pattern such as '*{pattern.strip('*')}*'. "
                "A stripped binary names only what it exports."
            )
        chosen |= found
    return [regions[number] for number in sorted(chosen)]


def _spans(code: bytes, address: int) -> Iterator[tuple[int, int, bool]]:
    """Each block's start and end, and whether it is a loop by itself."""
    targets = {instruction.near_branch_target for instruction in Decoder(64, code, ip=address)}
    start, worthwhile, reachable = address, False, True
    for instruction in Decoder(64, code, ip=address):
        ends = objection(instruction)
        padding = instruction.mnemonic == Mnemonic.NOP
        if instruction.ip in targets:
            if worthwhile:
                yield start, instruction.ip, False
            start, worthwhile = instruction.ip, False
        if ends:
            if worthwhile:
                yield start, instruction.ip, ends == "branch" and instruction.near_branch_target == start
            start, worthwhile = instruction.next_ip, False
            reachable = instruction.mnemonic not in (Mnemonic.JMP, Mnemonic.RET) and ends != "trap"
        elif padding and not worthwhile and not reachable:
            start = instruction.next_ip
        elif not padding:
            worthwhile = True
    if worthwhile:
        yield start, address + len(code), False


def _blocks(region: _CodeRange, file: IO[bytes], name: object) -> Iterator[Block]:
    file.seek(region.offset)
    code = file.read(region.size)
    symbol = region.names[0] if region.names else ""
    for start, stop, loops in _spans(code, region.address) if any(code) else ():
        part = code[start - region.address : stop - region.address]
        yield Block(part, f"{name}, address {start:#x}", symbol=symbol, address=start, loops=loops)


def extract(
    paths: Sequence[Path],
    tally: Tally,
    *,
    symbols: Sequence[str] = (),
    distinct: bool = True,
    names: Mapping[Path, str] | None = None,
) -> Iterator[Block]:
    """A block ends before a branch's target and before any instruction that screening would refuse.

    `symbols` are names or shell patterns. `names` has what to call a file that the user did not name.
    """
    called = {path: (names or {}).get(path, str(path)) for path in paths}
    regions = [region for path in paths for section in read_sections(path) for region in _regions(path, section)]
    if symbols:
        regions = _chosen(regions, symbols, list(called.values()))
    seen: set[bytes] = set()
    for path, its_regions in groupby(regions, lambda region: region.path):
        with path.open("rb") as file:
            for block in (block for region in its_regions for block in _blocks(region, file, called[path])):
                digest = hashlib.blake2b(block.code, digest_size=12).digest()
                if len(block.code) > MAX_BLOCK_BYTES:
                    tally.counts["too long"] += 1
                elif distinct and digest in seen:
                    tally.counts["duplicate"] += 1
                else:
                    seen.add(digest)
                    yield block

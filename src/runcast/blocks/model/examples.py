"""What the models take from blocks: machine code, and timings by CPU."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Tally, cpu_of, sources_for
from runcast.blocks.x86 import decode

# Samples of cycles per iteration, by block and CPU.
Examples = dict[bytes, dict[str, list[float]]]

MAX_CPUS = 64


def with_code(blocks: Iterable[Block], tally: Tally) -> Iterator[Block]:
    """Records that hold only canonical instructions get machine code of that form."""
    for block in blocks:
        if not block.code:
            from runcast.blocks.formats.reencoding import reencode

            try:
                block.code = reencode(block.record)
            except RuncastError as error:
                tally.invalid(block.origin, error)
                continue
            if block.code:
                tally.reencoded += 1
        if block.code:
            yield block
        else:
            tally.counts["empty"] += 1


def _least_contended(blocks: Iterable[Block], tally: Tally) -> Iterator[Block]:
    """Contended blocks may read twice too slow. They are used only if they are most of what there is."""
    contended, quiet = [], 0
    for block in blocks:
        if block.contended:
            contended.append(replace(block, record=None))
        else:
            quiet += 1
            yield block
    if len(contended) > quiet:
        yield from contended
    elif contended:
        tally.counts["contended"] += len(contended)


def collect(blocks: Iterable[Block], tally: Tally, *, cpu: str | None = None) -> Examples:
    """Gathers the blocks' timings for training.

    `cpu` picks one of several sources. Where there is only one, it names it.
    """
    examples: Examples = {}
    chosen: Examples = {}
    for block in _least_contended(with_code(blocks, tally), tally):
        try:
            list(decode(block.code))
            if not all(0 < cycles < math.inf for cycles in block.cycles.values()):
                raise RuncastError("a timing is not a positive number.")
        except RuncastError as error:
            tally.invalid(block.origin, error)
            continue
        if not block.cycles:
            tally.counts["untimed"] += 1
        for source, cycles in block.cycles.items():
            examples.setdefault(block.code, {}).setdefault(cpu_of(source), []).append(cycles)
        for source in sources_for(block, cpu) if cpu else ():
            chosen.setdefault(block.code, {}).setdefault(cpu_of(source), []).append(block.cycles[source])

    if not examples:
        raise RuncastError(f"no block has a timing{tally.summary()}. `runcast blocks measure` times them.")
    examples = chosen or examples
    cpus = sorted({name for samples in examples.values() for name in samples})
    if len(cpus) > (1 if cpu else MAX_CPUS):
        raise RuncastError(f"the timings have {len(cpus)} sources. Choose one with --cpu: {'; '.join(cpus[:10])}.")
    return {code: {cpu: samples[cpus[0]]} for code, samples in examples.items()} if cpu else examples

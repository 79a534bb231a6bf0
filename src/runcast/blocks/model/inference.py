"""A model's verdict on a stream of blocks."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.blocks.block import PREDICTED, Block, Tally
from runcast.blocks.model.block_features import features_of
from runcast.blocks.model.examples import with_code
from runcast.blocks.model.listing import Floats, Ints, Listing, ListingBuilder, batches_by_length, rows_of
from runcast.blocks.model.model_file import Model
from runcast.blocks.x86 import decode, intel

_CHUNK_INSTRUCTIONS, _ANALYSED_INSTRUCTIONS = 200_000, 12_000
_ON_CHAIN, _UNSEEN = 1, 2
# So many times its yardstick, a prediction is an artefact: 99.9% of BHive's plain blocks are within 4.1 of their bound.
_IMPLAUSIBLE = 6
_WIDEST_CORE = 8  # instructions a cycle

Flags = NDArray[np.bool_]


class BlockPrediction(NamedTuple):
    block: Block
    cpu: str
    cycles: float
    marks: bytes  # one for each instruction

    @property
    def extrapolated(self) -> bool:
        return max(self.marks) >= _UNSEEN

    def as_block(self) -> Block:
        return Block(self.block.code, self.block.origin, {f"{PREDICTED}: {self.cpu}": self.cycles})

    def to_dict(self, *, listing: bool) -> dict[str, Any]:
        block = self.block
        document: dict[str, Any] = {"hex": block.code.hex(), "cpu": self.cpu, "cycles_per_iteration": self.cycles}
        document["extrapolated"] = self.extrapolated
        if block.address is not None:
            document |= {"symbol": block.symbol, "address": block.address, "loop": block.loops}
        if listing:
            document["instructions"] = [
                {
                    "address": (block.address or 0) + instruction.ip,
                    "assembly": intel(instruction),
                    "on_critical_chain": bool(mark & _ON_CHAIN),
                    "unseen": bool(mark & _UNSEEN),
                }
                for instruction, mark in zip(decode(block.code), self.marks, strict=True)
            ]
        return document


def _chunks(blocks: Iterable[Block], tally: Tally) -> Iterator[tuple[list[Block], Listing]]:
    builder, chunk = ListingBuilder(), []
    for block in with_code(blocks, tally):
        try:
            builder.add(block.code)
        except RuncastError as error:
            tally.invalid(block.origin, error)
            continue
        chunk.append(block)
        if builder.instructions >= _CHUNK_INSTRUCTIONS:
            yield chunk, builder.take()
            chunk = []
    if chunk:
        yield chunk, builder.take()


def _answers(listing: Listing, tokens: Ints, model: Model, cpu: str, *, apart: bool) -> tuple[Floats, Floats, Flags]:
    """Gives each block's predicted cycles and analytical bound, and whether each instruction is on the chain."""
    cycles, bound = np.empty((2, len(listing.counts)), dtype=np.float32)
    on_chain = np.empty(len(listing.form), dtype=bool)
    # The analysis takes as many steps as its longest block has instructions.
    for blocks in batches_by_length(listing.counts, _ANALYSED_INSTRUCTIONS):
        features = features_of(part := listing.take(blocks), apart=apart)
        cycles[blocks], bound[blocks] = model.predict(tokens, features, [cpu])[:, 0], features.bounds.max(axis=1)
        # A chain is worth marking only where it could be what limits the block.
        limiting = features.bounds[:, -2] >= features.bounds[:, :-2].max(axis=1)
        on_chain[rows_of(listing.counts, blocks)] = (features.chain_share[:, 0] > 0) & limiting[part.block]
    return cycles, bound, on_chain


def _bounded(listing: Listing, model: Model, cpu: str) -> tuple[Floats, Flags]:
    """The network's answers, kept within what a CPU can do, and which instructions are on the limiting chain."""
    tokens = model.network.tokens(listing.forms)
    cycles, bound, on_chain = _answers(listing, tokens, model, cpu, apart=False)
    # Training blocks ran with every register at one pointer, and some stalled on that for a hundred cycles.
    stores, loads, plain = (listing.total(listing.column(name)) for name in ("stores", "loads", "is_plain"))
    floor = np.max([listing.counts / 4, loads / 2, stores], axis=0)
    if len(suspects := np.flatnonzero((stores > 0) & (cycles > _IMPLAUSIBLE * floor))):
        apart = _answers(listing.take(suspects), tokens, model, cpu, apart=True)[0]
        cycles[suspects] = np.where(cycles[suspects] > _IMPLAUSIBLE * apart, apart, cycles[suspects])
    cycles = np.where((plain == listing.counts) & (cycles > _IMPLAUSIBLE * np.maximum(bound, 1)), bound, cycles)
    return np.maximum(cycles, listing.counts / _WIDEST_CORE, dtype=np.float32), on_chain


def predict(blocks: Iterable[Block], model: Model, cpu: str, tally: Tally) -> Iterator[BlockPrediction]:
    """Cycles per iteration when the block is repeated."""
    seen = set(model.opcodes[cpu])
    for chunk, listing in _chunks(blocks, tally):
        cycles, on_chain = _bounded(listing, model, cpu)
        unseen = np.array([form.opcode not in seen for form in listing.forms])[listing.form]
        marks = (on_chain * _ON_CHAIN + unseen * _UNSEEN).astype(np.uint8).tobytes()
        tally.extrapolated += int(np.count_nonzero(listing.total(unseen)))
        ends, rounded = np.cumsum(listing.counts).tolist(), cycles.astype(float).round(3).tolist()
        for block, value, start, end in zip(chunk, rounded, [0, *ends], ends, strict=False):
            yield BlockPrediction(block, cpu, value, marks[start:end])

"""Gematria's records state no unit: its pipeline writes cycles per iteration, and its BHive importer per 100."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from runcast.base.errors import RuncastError
from runcast.blocks.block import BHIVE, MEASURED, PREDICTED, Message, Tally
from runcast.blocks.formats.bhive import ITERATIONS
from runcast.blocks.formats.messages import rescale
from runcast.blocks.x86 import PLAIN, decode, is_plain

# No CPU runs a hundred instructions in so few cycles, and none needs so many for one plain instruction.
_DIVIDING_CYCLES = 16
_RECORDS_EXAMINED = 200


def _instructions(record: Message) -> list[bool]:
    """Says of each of a record's instructions whether it is plain."""
    if named := record.basic_block.canonicalized_instructions:
        return [not each.prefixes and bool(PLAIN.fullmatch(each.mnemonic.upper())) for each in named]
    try:
        return list(
            map(is_plain, decode(b"".join(each.machine_code for each in record.basic_block.machine_instructions)))
        )
    except RuncastError:  # whoever uses the block reports it
        return []


def _is_per_100(origin: str, source: str, rates: list[tuple[bool, float]]) -> bool:
    """Says whether timings are for 100 iterations.

    `rates` are cycles per instruction, and whether the block is plain.
    """
    if plain := [rate for is_plain, rate in rates if is_plain]:
        return statistics.median(plain) > _DIVIDING_CYCLES
    is_known = source.partition(":")[0] in (BHIVE, MEASURED, PREDICTED, "pipeline")
    if is_known or min(rate for _, rate in rates) <= _DIVIDING_CYCLES:
        return False
    raise RuncastError(
        f'{origin}: the timings of "{source[:80]}" could be cycles per iteration or per 100. '
        "Pass --from-per-iteration or --from-per-100."
    )


def per_iteration(records: Iterator[tuple[str, Message]], tally: Tally) -> Iterator[tuple[str, Message]]:
    """Each source's unit is told from the first records that have it."""
    per_100: dict[str, bool] = {}
    while batch := list(islice(records, _RECORDS_EXAMINED)):
        rates = defaultdict(list)
        for _, record in batch:
            for timing in record.inverse_throughputs:
                cycles = timing.inverse_throughput_cycles
                if timing.source not in per_100 and cycles and max(cycles) > 0 and (plain := _instructions(record)):
                    rates[timing.source].append((all(plain), statistics.median(cycles) / len(plain)))
        per_100 |= {source: _is_per_100(batch[0][0], source, found) for source, found in rates.items()}
        tally.per_100.update(scaled := {source for source in per_100 if per_100[source]})
        for origin, record in batch:
            rescale(record, 1, ITERATIONS, scaled)
            yield origin, record

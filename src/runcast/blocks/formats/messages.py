"""Between blocks and Gematria's records."""

import re
import statistics
from collections.abc import Container, Iterator
from functools import lru_cache
from pathlib import Path

from google.protobuf.message import DecodeError

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Message, Tally
from runcast.blocks.formats.canonical import canonical
from runcast.blocks.formats.proto_schema import Annotated, BlockRecord
from runcast.blocks.formats.tfrecord import read_payloads
from runcast.blocks.x86 import att, check_size, decode, parse_hex


def read_binary_records(path: Path) -> Iterator[tuple[str, Message]]:
    for origin, payload in read_payloads(path):
        try:
            record = BlockRecord.FromString(payload)
        except DecodeError as error:
            raise RuncastError(f"{origin}: not a BasicBlockWithThroughputProto.") from error
        yield origin, record


def holds_annotations(path: Path) -> bool:
    """Says whether a file holds annotated records.

    Where a timed record has its timings, an annotated one has the block in hex.
    """
    for _, payload in read_payloads(path):
        try:
            return bool(re.fullmatch("[0-9a-fA-F]+", Annotated.FromString(payload).block_hex))
        except DecodeError:
            break
    return False


def read_annotated(path: Path, tally: Tally) -> Iterator[Block]:
    for origin, payload in read_payloads(path):
        try:
            record = Annotated.FromString(payload)
            yield Block(check_size(parse_hex(record.block_hex)), origin, annotated=record)
        except DecodeError as error:
            raise RuncastError(f"{origin}: not a BlockWithExecutionAnnotations, as the first record is.") from error
        except RuncastError as error:
            tally.invalid(origin, error)


def block_of(record: Message, origin: str) -> Block:
    """Several samples from one source count as their median."""
    code = check_size(b"".join(one.machine_code for one in record.basic_block.machine_instructions))
    samples: dict[str, list[float]] = {}
    for throughput in record.inverse_throughputs:
        samples.setdefault(throughput.source, []).extend(throughput.inverse_throughput_cycles)
    return Block(
        code, origin, {source: statistics.median(values) for source, values in samples.items() if values}, record
    )


@lru_cache(maxsize=2**15)
def _instruction(code: bytes) -> bytes:
    """A serialised record of this one instruction. Protobuf merges records that are joined end to end."""
    (instruction,) = decode(code)
    record = BlockRecord()
    record.basic_block.machine_instructions.add(
        assembly="\t" + att(instruction).replace(" ", "\t", 1), machine_code=code
    )
    record.basic_block.canonicalized_instructions.append(canonical(instruction))
    return record.SerializeToString()


def record_of(block: Block) -> Message:
    """The record that the block came from, or else a new one. Canonical instructions are added where they lack."""
    if block.record is not None and (block.record.basic_block.canonicalized_instructions or not block.code):
        return block.record
    instructions = list(decode(block.code))
    record = BlockRecord.FromString(b"".join([_instruction(block.code[one.ip : one.next_ip]) for one in instructions]))
    if block.record is not None:
        if len(instructions) == len(block.record.basic_block.machine_instructions):
            block.record.basic_block.canonicalized_instructions.extend(record.basic_block.canonicalized_instructions)
        return block.record
    for machine, instruction in zip(record.basic_block.machine_instructions, instructions, strict=True):
        machine.address = instruction.ip
    for source, cycles in block.cycles.items():
        record.inverse_throughputs.add(source=source, inverse_throughput_cycles=[cycles])
    return record


def rescale(record: Message, multiplier: int, divisor: int, sources: Container[str] | None = None) -> None:
    for throughput in (each for each in record.inverse_throughputs if sources is None or each.source in sources):
        for holder in (throughput, *throughput.prefix_inverse_throughputs):
            holder.inverse_throughput_cycles[:] = [
                one * multiplier / divisor for one in holder.inverse_throughput_cycles
            ]

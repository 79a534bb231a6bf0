"""Gematria's execution annotations: the registers and the pages of memory with which a block runs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from iced_x86 import Register

from runcast.base.errors import RuncastError
from runcast.base.timing.cores import usable_cores
from runcast.blocks.block import Block, Message, Tally
from runcast.blocks.formats.proto_schema import Annotated
from runcast.blocks.sandbox.confined import BlockFailure, check_platform, run
from runcast.blocks.sandbox.program import BODY, Trial, pages_of
from runcast.blocks.sandbox.setups import REBASED, setups
from runcast.blocks.screening import screen
from runcast.blocks.state import PAGE_BYTES
from runcast.blocks.x86 import FULL_REGISTERS, decode, info_of

_NAMES = ("RAX", "RCX", "RDX", "RBX", "RSP", "RBP", "RSI", "RDI", *(f"R{number}" for number in range(8, 16)))


def annotate(blocks: Iterable[Block], tally: Tally) -> Iterator[Block]:
    """Runs each block once in the sandbox. One that has annotations keeps them."""
    check_platform()
    for block in blocks:
        found = block.annotated or _annotations(block.code)
        if isinstance(found, str):
            tally.counts[found] += 1
        else:
            yield replace(block, annotated=found)


def _annotations(code: bytes) -> Message | str:
    """Gives a block's execution annotations, or the reason why there are none."""
    if objection := screen(code) if code else "no machine code":
        return objection
    instructions = list(decode(code))
    used = {FULL_REGISTERS[each.register] for one in instructions for each in info_of(one).used_registers()}
    free = [name for number, name in enumerate(_NAMES) if Register.RAX + number not in used and name != "RSP"]
    if not free:
        return "no free register"
    reasons = []
    for setup in (each for each in setups(code) if each.name != REBASED):
        trial = Trial(code, len(code), setup.trial.registers, setup.trial.fill)
        try:
            pages = pages_of(run(trial, usable_cores()[0]))
        except BlockFailure as failure:
            if str(failure) == "unconfined":
                raise RuncastError(
                    "this system refused the sandbox its filter or its limits, so no block was run."
                ) from None
            reasons.append(str(failure))
            continue
        if pages is None:
            return "too many pages"
        record = Annotated(block_hex=code.hex())
        state = record.execution_annotations
        state.block_size, state.block_contents, state.loop_register = PAGE_BYTES, trial.fill, free[-1]
        is_rip_relative = any(one.memory_base == Register.RIP for one in instructions)
        state.code_start_address = BODY if is_rip_relative else 0
        state.accessed_blocks.extend(pages)
        for name, value in zip(_NAMES, trial.registers, strict=True):
            if name not in free:
                state.initial_registers.add(register_name=name, register_value=value)
        return record
    return reasons[0]

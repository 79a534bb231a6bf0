"""Which instructions may be part of a block."""

import re
from functools import cache

from iced_x86 import FlowControl, Instruction, Mnemonic, OpCodeInfo, Register

from runcast.base.errors import RuncastError
from runcast.blocks.x86 import MNEMONICS, Member, decode

_SYSTEM_CALLS = {Mnemonic.SYSCALL, Mnemonic.SYSENTER, Mnemonic.INT, Mnemonic.VMCALL, Mnemonic.VMMCALL}
_CALLS = {FlowControl.CALL, FlowControl.INDIRECT_CALL}
_TRAPS = {FlowControl.INTERRUPT, FlowControl.EXCEPTION}
# Allowed outside the kernel, but they ask the hypervisor, wait, or change how the harness itself would run.
_SYSTEM = re.compile(
    r"CPUID|S[GIL]DT|SMSW|STR|RDPMC|RDPRU|ENCLU|GETSEC|VMFUNC|VMGEXIT|U?M(ONITOR|WAIT)X?|TPAUSE|SENDUIPI|ENQCMD"
    r"|WRPKRU|WR[FG]SBASE|L[FGS]S|POPFQ?|F?XRSTOR(64)?|XABORT|XEND"
)


@cache
def _objection_to(code: Member) -> str | None:
    instruction = Instruction()
    instruction.code = code
    mnemonic = MNEMONICS[instruction.mnemonic]
    if instruction.mnemonic in _SYSTEM_CALLS:
        return "system call"
    if instruction.is_privileged or OpCodeInfo(code).is_input_output or _SYSTEM.fullmatch(mnemonic):
        return "privileged instruction"
    if instruction.flow_control in _CALLS:
        return "call"
    if instruction.flow_control in _TRAPS:
        return "trap"
    return None if instruction.flow_control == FlowControl.NEXT else "branch"


def objection(instruction: Instruction) -> str | None:
    """Why a block may not hold this instruction, if it may not."""
    if Register.ES <= instruction.op0_register <= Register.GS and instruction.mnemonic != Mnemonic.PUSH:
        return "privileged instruction"
    return _objection_to(instruction.code)


def screen(code: bytes) -> str | None:
    """Why this block may not be run, if it may not."""
    try:
        return next(filter(None, map(objection, list(decode(code)))), None) if code else "empty"
    except RuncastError:
        return "undecodable"

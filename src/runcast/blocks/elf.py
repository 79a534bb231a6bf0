"""The machine code and function symbols of an ELF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile

from runcast.base.errors import RuncastError, describe

MAX_SECTIONS = 1_000_000

_EXECUTABLE = 0x4
_SEGMENT_EXECUTABLE = 0x1
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_NO_TYPE, _GLOBAL = 0, 1
_EXTENDED_INDEX = 0xFFFF
# pyelftools takes a minute over the symbols of a library such as torch's.
_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)


class Function(NamedTuple):
    address: int
    size: int  # 0 if the symbol does not say
    name: str


@dataclass(frozen=True)
class ElfSection:
    name: str
    address: int
    offset: int
    size: int
    functions: list[Function] = field(default_factory=list)


@contextmanager
def _parsed(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield ELFFile(file)
    except RuncastError:
        raise
    except Exception as error:  # pyelftools meets damage with errors of many kinds
        raise RuncastError(f"{path} is a damaged or truncated ELF file ({describe(error)}).") from error


def _add_functions(elf: Any, headers: list[Any], table: int, sections: dict[int, ElfSection]) -> None:
    def content(header: Any) -> bytes:
        elf.stream.seek(header.sh_offset)
        if header.sh_offset + header.sh_size > elf.stream_len:
            raise EOFError("a symbol table runs past the end")
        return elf.stream.read(header.sh_size)

    symbols, names = np.frombuffer(content(headers[table]), _SYMBOL), content(headers[headers[table].sh_link])
    homes = symbols["section"].astype(np.int64)
    for header in headers:
        if header.sh_type == "SHT_SYMTAB_SHNDX" and header.sh_link == table:
            homes = np.where(homes == _EXTENDED_INDEX, np.frombuffer(content(header), "<u4"), homes)
    # Assembly often leaves its functions without a type.
    wanted = np.isin(symbols["info"] & 0xF, _FUNCTION_TYPES) | (symbols["info"] == _GLOBAL << 4 | _NO_TYPE)
    rows = symbols[wanted][["name", "value", "size"]].tolist()
    for (name, value, size), home in zip(rows, homes[wanted].tolist(), strict=True):
        if section := sections.get(home):
            # An object file counts from the start of the section.
            address = section.address + value if elf.header.e_type == "ET_REL" else value
            if 0 <= address - section.address < section.size:
                text = names[name : names.index(0, name, name + 2**16)].decode(errors="replace")
                section.functions.append(Function(address, size, text))


def _executable_sections(parts: list[Any]) -> dict[int, ElfSection]:
    return {
        number: ElfSection(part.name, part.header.sh_addr, part.header.sh_offset, part.header.sh_size)
        for number, part in enumerate(parts)
        if part.header.sh_flags & _EXECUTABLE and part.header.sh_type == "SHT_PROGBITS"
    }


def _executable_segments(elf: Any) -> dict[int, ElfSection]:
    """Finds the code of a file that has no section headers."""
    return {
        number: ElfSection("", segment["p_vaddr"], segment["p_offset"], segment["p_filesz"])
        for number, segment in enumerate(elf.iter_segments("PT_LOAD"))
        if segment["p_flags"] & _SEGMENT_EXECUTABLE
    }


def read_sections(path: Path) -> list[ElfSection]:
    """The executable sections, each with its functions in order of address."""
    with _parsed(path) as elf:
        if elf.header.e_machine != "EM_X86_64" or elf.elfclass != 64:
            raise RuncastError(f"{path} is for {elf.elfclass}-bit {elf.get_machine_arch()}. Only x86-64 is supported.")
        if elf.num_sections() > MAX_SECTIONS:
            raise RuncastError(f"{path} has more sections than the limit of {MAX_SECTIONS:,}.")
        parts = [elf.get_section(number) for number in range(elf.num_sections())]
        headers = [part.header for part in parts]
        sections = _executable_sections(parts) if parts else _executable_segments(elf)
        if any(s.offset + s.size > elf.stream_len or s.address + s.size >= 2**64 for s in sections.values()):
            raise EOFError("its code runs past the end")
        if sum(section.size for section in sections.values()) > elf.stream_len:
            raise ValueError("its sections overlap")
        kinds = [header.sh_type for header in headers]
        for kind in {"SHT_SYMTAB", "SHT_DYNSYM"} & set(kinds):
            _add_functions(elf, headers, kinds.index(kind), sections)
    for section in sections.values():
        section.functions[:] = sorted(set(section.functions))
    return list(sections.values())

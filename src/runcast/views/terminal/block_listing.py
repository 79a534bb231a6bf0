"""Predicted blocks as plain lines, printed as they come, since there may be millions."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runcast.views.terminal.console import plain

_KEY = "* on the loop-carried dependency chain that limits the block\n? not among this CPU's training blocks"


def print_predictions(blocks: Iterable[Mapping[str, Any]]) -> None:
    is_marked = False
    for number, block in enumerate(blocks):
        if "instructions" in block:
            print(*_listing(block), sep="\n")
            is_marked |= any(map(_marks, block["instructions"]))
            continue
        if not number:
            print(f"  cycles  block (per iteration on {plain(block['cpu'])})")
        print(f"{block['cycles_per_iteration']:8.2f}{'?' if block['extrapolated'] else ' '} {block['hex']}")
    if is_marked:
        print(_KEY)


def _listing(block: Mapping[str, Any]) -> Iterator[str]:
    place = f"{plain(block['symbol'])} {block['address']:#x}: ".lstrip() if "address" in block else ""
    loop = ", a loop" if block.get("loop") else ""
    yield f"{place}{block['cycles_per_iteration']:.2f} cycles per iteration on {plain(block['cpu'])}{loop}"
    for instruction in block["instructions"]:
        yield f"{instruction['address']:8x} {_marks(instruction):2} {instruction['assembly']}"
    yield ""


def _marks(instruction: Mapping[str, Any]) -> str:
    return "".join(mark for mark, key in (("*", "on_critical_chain"), ("?", "unseen")) if instruction[key])

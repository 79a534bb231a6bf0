"""The one way to print: results on stdout, everything else on stderr."""

import io
import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    """Users' text with control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def show(*renderables: RenderableType) -> None:
    """Prints to stdout. Strings are never read as markup: style with `rich.text.Text`."""
    console = Console(markup=False, highlight=False, emoji=False)
    text = "".join(f"{line}\n" for line in _lines(console, renderables))
    # An old console or a C locale may lack a character.
    sys.stdout.write(text.encode(console.encoding, "replace").decode(console.encoding))


def as_text(renderables: Iterable[RenderableType]) -> str:
    """What `show` would print, without colour, for a `__str__`."""
    console = Console(
        file=io.StringIO(), force_terminal=False, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    return "\n".join(_lines(console, renderables))


def _lines(console: Console, renderables: Iterable[RenderableType]) -> list[str]:
    with console.capture() as capture:
        for renderable in renderables:
            console.print(plain(renderable) if isinstance(renderable, str) else renderable, crop=False)
    return [line.rstrip() for line in capture.get().splitlines()]  # tables pad their lines with spaces


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def note(message: str) -> None:
    print(plain(message), file=sys.stderr)


def table(*headers: str, title: str | None = None) -> Table:
    """A table in the product's style. A header that starts with ">" marks a right-aligned column."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    result.title, result.title_justify, result.title_style = title, "left", "bold"
    for header in headers:
        numeric = header.startswith(">")
        result.add_column(header.removeprefix(">"), justify="right" if numeric else "left", overflow="fold")
    return result

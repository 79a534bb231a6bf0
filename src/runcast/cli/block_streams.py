"""How the `runcast blocks` commands read and write blocks, and say what they left out."""

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runcast.base.extras import require
from runcast.base.units import parse_count
from runcast.views.report import Report
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report

if TYPE_CHECKING:
    from runcast.blocks.block import Block, Tally
    from runcast.blocks.formats.block_writer import Destination


def begin(skip_invalid: bool = False) -> "Tally":
    require("blocks", "`runcast blocks`")
    from runcast.blocks.block import Tally

    return Tally(lenient=skip_invalid)


def read(inputs: list[Path], tally: "Tally", limit: str | None = None, **options: Any) -> Iterator["Block"]:
    from runcast.blocks.formats.reading import read_files

    return islice(read_files(inputs, tally, **options), None if limit is None else min(parse_count(limit), sys.maxsize))


def write(blocks: Iterator["Block"], destination: "Destination", tally: "Tally") -> dict[str, Any]:
    from runcast.blocks.formats.block_writer import write_blocks

    written, timed = write_blocks(blocks, destination, tally)
    outputs = [str(path) for path in destination.files]
    return {"blocks": written, "timed": timed, "unit": destination.unit, "outputs": outputs}


def finish(
    document: dict[str, Any],
    tally: "Tally",
    report: Callable[[Mapping[str, Any]], Report],
    as_json: bool,
    verbose: bool,
) -> None:
    print_report(report(document | {"left_out": dict(tally.counts)}), as_json=as_json, verbose=verbose)
    note_tally(tally)


def note_tally(tally: "Tally") -> None:
    if tally.counts:
        note(f"Left out: {', '.join(f'{count:,} {reason}' for reason, count in tally.counts.items())}.")
    if count := tally.reencoded:
        note(f"{count:,} records have no machine code. Each was read as the shortest code of its canonical form.")
    for source in sorted(tally.per_100):
        note(f'The timings of "{source}" were read as cycles per 100 iterations. If not, pass --from-per-iteration.')


def note_doubts(measured: Mapping[str, Any]) -> None:
    if measured["contended"]:
        note(
            f"{measured['contended']:,} blocks never had a core to themselves, and may read up to twice too slow. "
            "Stop other work, or try --workers 1 or a longer --patience."
        )
    if measured["worker_error"]:
        note(f"A worker failed: {measured['worker_error']}")

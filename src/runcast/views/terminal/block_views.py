"""Terminal views of the `runcast blocks` commands."""

from collections.abc import Iterable, Mapping
from typing import Any

from runcast.views.terminal.console import note, plain, show, table

Document = Mapping[str, Any]


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def show_written(document: Document) -> None:
    timed = f", {document['timed']:,} with a timing in {document['unit']}," if document["timed"] else ""
    show(f"Wrote {document['blocks']:,} blocks{timed} to {', '.join(document['outputs'])}.")


def note_left_out(counts: Mapping[str, int], reencoded: int) -> None:
    if counts:
        note(f"Left out: {_counted(counts)}.")
    if reencoded:
        note(f"{reencoded:,} records have no machine code. Each was read as the shortest code of its canonical form.")


def show_measured(document: Document) -> None:
    rate = f"{document['blocks_per_second']:,.0f} a second"
    resumed = f", {document['resumed']:,} of them in an earlier run" if document["resumed"] else ""
    show(f"Measured {document['measured']:,} of {document['blocks']:,} blocks{resumed} ({rate}).")
    rows = table("Outcome", ">Blocks")
    for setup, count in document["setups"].items():
        rows.add_row(f"measured: {setup}", f"{count:,}")
    for reason, count in document["failures"].items():
        rows.add_row(f"failed: {reason}", f"{count:,}")
    show(rows)
    if document["measured"]:
        show(f"Cycles per iteration on {', '.join(document['cpus'])}: {', '.join(document['outputs'])}")
        show(f"Vocabulary: {document['vocabulary']}")
    show(f"Failures: {document['failures_file']}")


def note_doubts(document: Document) -> None:
    if document["contended"]:
        note(
            f"{document['contended']:,} blocks never had a core to themselves, and may read up to twice too slow. "
            "Stop other work, or try --workers 1 or a longer --patience."
        )
    if document["worker_error"]:
        note(f"A worker failed: {document['worker_error']}")


def show_trained(document: Document) -> None:
    def figure(value: float | None, template: str) -> str:
        return "-" if value is None else template.format(value)

    rows = table("CPU", ">Trained on", ">Held out", ">Mean error", ">Kendall's tau")
    for cpu in document["cpus"]:
        scores = figure(cpu["mean_error_percent"], "{:.1f}%"), figure(cpu["kendall_tau"], "{:.3f}")
        rows.add_row(plain(cpu["cpu"]), f"{cpu['training_blocks']:,}", f"{cpu['held_out_blocks']:,}", *scores)
    verb = "Fine-tuned" if document["fine_tuned"] else "Trained"
    show(f"{verb} a {document['architecture']} model for {document['epochs']} epochs: {document['output']}", rows)
    if faults := document["x87_faults"]:
        note(f"Not learned: {faults:,} timings of x87 blocks are so long that their register stack must have faulted.")


def _listing(block: Document) -> Iterable[str]:
    place = f"{plain(block['symbol'])} {block['address']:#x}".lstrip() + ": " if "address" in block else ""
    loop = ", a loop" if block.get("loop") else ""
    yield f"{place}{block['cycles_per_iteration']:.2f} cycles per iteration on {plain(block['cpu'])}{loop}"
    for one in block["instructions"]:
        marks = "*" * one["on_critical_chain"] + "?" * one["unseen"]
        yield f"{one['address']:8x} {marks:2} {one['assembly']}"
    yield ""


def show_predictions(blocks: Iterable[Document]) -> None:
    """Plain lines, as they come: there may be millions."""
    marked = False
    for number, block in enumerate(blocks):
        if "instructions" in block:
            print(*_listing(block), sep="\n")
            marked |= any(one["on_critical_chain"] or one["unseen"] for one in block["instructions"])
            continue
        if not number:
            print(f"  cycles  block (per iteration on {plain(block['cpu'])})")
        print(f"{block['cycles_per_iteration']:8.2f}{'?' if block['extrapolated'] else ' '} {block['hex']}")
    if marked:
        print("* on the loop-carried dependency chain that limits the block\n? not among this CPU's training blocks")

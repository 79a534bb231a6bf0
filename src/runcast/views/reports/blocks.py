"""The reports of the `runcast blocks` commands. They take dicts, since `blocks` stands above this package."""

from collections.abc import Mapping
from typing import Any

from runcast.views.report import Cells, Report, Section, Text, table, table_of

Document = Mapping[str, Any]


def written_report(document: Document) -> Report:
    timed = f", {document['timed']:,} with a timing in {document['unit']}," if document["timed"] else ""
    line = f"Wrote {document['blocks']:,} blocks{timed} to {', '.join(document['outputs'])}."
    return Report(verdict=line, document=lambda: document)


def measured_report(document: Document) -> Report:
    rate = f"{document['blocks_per_second']:,.0f} a second"
    resumed = f", {document['resumed']:,} of them in an earlier run" if document["resumed"] else ""
    rows = [[f"measured: {setup}", f"{count:,}"] for setup, count in document["setups"].items()]
    rows += [[f"failed: {reason}", f"{count:,}"] for reason, count in document["failures"].items()]
    files = []
    if document["measured"]:
        files.append(f"Cycles per iteration on {', '.join(document['cpus'])}: {', '.join(document['outputs'])}")
        files.append(f"Vocabulary: {document['vocabulary']}")
    files.append(f"Failures: {document['failures_file']}")
    sections: list[Section] = [table(["Outcome", ">Blocks"], rows), Text(lines=files)]
    return Report(
        verdict=f"Measured {document['measured']:,} of {document['blocks']:,} blocks{resumed} ({rate}).",
        sections=sections,
        document=lambda: document,
    )


def trained_report(document: Document) -> Report:
    cells: Cells[Document] = {
        "CPU": lambda cpu: cpu["cpu"],
        ">Trained on": lambda cpu: f"{cpu['training_blocks']:,}",
        ">Held out": lambda cpu: f"{cpu['held_out_blocks']:,}",
        ">Mean error": lambda cpu: _figure(cpu["mean_error_percent"], "{:.1f}%"),
        ">Kendall's tau": lambda cpu: _figure(cpu["kendall_tau"], "{:.3f}"),
    }
    verb = "Fine-tuned" if document["fine_tuned"] else "Trained"
    trained = f"{verb} a {document['architecture']} model for {document['epochs']} epochs"
    return Report(
        verdict=f"{trained}, and saved it as {document['output']}.",
        sections=[table_of(document["cpus"], cells)],
        document=lambda: document,
    )


def _figure(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)

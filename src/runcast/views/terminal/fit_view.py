"""How well fitted parameters match the operator tables that they came from."""

from typing import Any

import numpy as np

from runcast.fit.observations import evaluate
from runcast.fit.operator_tables import Tables
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.views.terminal.console import plain, show, table


def fit_json(tables: Tables, parameters: Parameters, output: str | None) -> dict[str, Any]:
    errors: dict[str, list[float]] = {}
    for seen in tables.observations:
        errors.setdefault(seen.device.name, []).extend(np.abs(evaluate(seen, parameters).seconds / seen.seconds - 1))
    return {
        "output": output,
        "rows_read": tables.rows,
        "rows_left_out": dict(tables.left_out),
        "devices": [
            {"name": name, "timings_fitted": len(found), "median_error_in_fit": float(np.median(found))}
            for name, found in sorted(errors.items())
        ],
    }


def show_fit(summary: dict[str, Any]) -> None:
    rows = table("device", ">timings fitted", ">median error on them")
    for device in summary["devices"]:
        rows.add_row(plain(device["name"]), f"{device['timings_fitted']:,}", f"{device['median_error_in_fit']:.1%}")
    show(rows, "", f"Sampled from {summary['rows_read']:,} rows.")
    for reason, count in summary["rows_left_out"].items():
        show(f"Left out {count:,} rows: {reason}.")
    if summary["output"]:
        show(f"To predict with them, set RUNCAST_PARAMETERS={summary['output']}")
    else:
        show("Nothing was saved. Pass -o parameters.json to keep the result.")

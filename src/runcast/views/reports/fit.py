"""How well fitted parameters match the operator tables that they came from."""

import numpy as np

from runcast.fit.observations import evaluate
from runcast.fit.operator_tables import Tables
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.views.report import Report, Text, table


def fit_report(tables: Tables, parameters: Parameters, output: str | None) -> Report:
    errors: dict[str, list[float]] = {}
    for seen in tables.observations:
        errors.setdefault(seen.device.name, []).extend(np.abs(evaluate(seen, parameters).seconds / seen.seconds - 1))
    medians = {name: float(np.median(errors[name])) for name in sorted(errors)}
    document = {
        "output": output,
        "rows_read": tables.rows,
        "rows_left_out": dict(tables.left_out),
        "devices": [
            {"name": name, "timings_fitted": len(errors[name]), "median_error_in_fit": median}
            for name, median in medians.items()
        ],
    }
    rows = [[name, f"{len(errors[name]):,}", f"{median:.1%}"] for name, median in medians.items()]
    lines = [f"Sampled from {tables.rows:,} rows."]
    lines += [f"Left out {count:,} rows: {reason}." for reason, count in tables.left_out.items()]
    if output:
        lines.append(f"To predict with them, set RUNCAST_PARAMETERS={output}")
    else:
        lines.append("Nothing was saved. Pass -o parameters.json to keep the result.")
    return Report(
        sections=[table(["device", ">timings fitted", ">median error on them"], rows), Text(lines=lines)],
        document=lambda: document,
    )

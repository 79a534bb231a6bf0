"""How well fitted parameters match the operator tables that they came from."""

import numpy as np

from runcast.fit.observations import evaluate
from runcast.fit.operator_tables import Tables
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.views.report import Report, table
from runcast.views.wording import counted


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
    if output:
        next_step = f"To predict with them, set RUNCAST_PARAMETERS={output}"
    else:
        next_step = "Nothing was saved. Pass -o parameters.json to keep the result."
    median = np.median([error for own in errors.values() for error in own])
    return Report(
        verdict=(
            f"Fitted {counted(len(medians), 'device')} on a sample of {tables.rows:,} rows, "
            f"with a median error of {median:.1%} on the fitted timings themselves."
        ),
        sections=[table(["device", ">timings fitted", ">median error on them"], rows)],
        next_steps=[next_step],
        notes=[f"Left out {count:,} rows: {reason}." for reason, count in tables.left_out.items()],
        document=lambda: document,
    )

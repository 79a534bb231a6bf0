"""The reports of `predict` and `plan` for llama.cpp and MLX."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from runcast.base.units import format_bytes, format_money
from runcast.jobs.local.result import LocalPlan, LocalPrediction
from runcast.views import wording
from runcast.views.report import Cells, Code, Column, Report, Section, Table, table, table_of
from runcast.views.wording import bytes_text, counted, time_text

_MOST_NAMED = 4
_DEVICE, _ON_CPU = Column("Device", unbroken=True), Column("On the CPU", unbroken=True)


def local_prediction_report(predictions: Sequence[LocalPrediction]) -> Report:
    def document() -> list[dict[str, object]]:
        return [each.to_dict() for each in predictions]

    ran = [each for each in predictions if not each.error]
    if not ran:
        return Report(document=document, refusal=wording.joined_errors(predictions))
    first = ran[0]
    cells: Cells[LocalPrediction] = {
        _DEVICE: lambda each: each.device,
        "Fits": lambda each: "yes" if each.fits else "no",
        **_speed_cells(),
        Column("First token", numeric=True, wide_only=True): lambda each: time_text(
            each.prefill_seconds if each.fits else None
        ),
        _ON_CPU: _split_text,
    }
    costs: Cells[LocalPrediction] = {
        ">Cost/M tokens": lambda each: format_money(each.cost_per_million_tokens if each.fits else None),
        ">Job time": lambda each: time_text(each.job_hours and each.job_hours * 3600),
    }
    return Report(
        title=first.model,
        subtitle=f"{first.engine}, {first.quantize} ({bytes_text(first.file_bytes)}), {_lengths_text(first)}",
        verdict=_prediction_verdict(ran),
        sections=[
            table_of(ran, cells | wording.split_off(wording.filled(costs, ran)), title="Speed", terse=True),
            _memory_table(ran),
        ],
        notes=[*wording.error_notes(predictions), *_notes(ran)],
        document=document,
    )


def local_plan_report(plan: LocalPlan) -> Report:
    ran = [each for each in plan.candidates if not each.error]
    is_list = len({each.model for each in plan.candidates}) > 1
    errors = list(dict.fromkeys(wording.error_notes(plan.candidates)))
    report = Report(
        title="Presets that run" if is_list else ran[0].model,
        subtitle=", ".join([ran[0].engine, _lengths_text(ran[0]), *plan.limits]),
        notes=errors,
        document=plan.to_dict,
    )
    if plan.best is None:
        sections = [] if is_list else [_candidates_table(ran)]
        return replace(report, verdict=plan.reason, failure=plan.reason, sections=sections)
    if is_list:
        return replace(
            report,
            verdict=_list_verdict(plan),
            sections=[_presets_table(plan.choices)],
            notes=[*errors, *_list_notes(plan.choices)],
        )
    return replace(
        report,
        verdict=_plan_verdict(plan.best),
        sections=[*_commands(plan.choices), _candidates_table(ran, plan.choices), _memory_table(plan.choices)],
        notes=[*errors, *plan.notes, *_notes(plan.choices)],
    )


def _rate_text(rate: float | None) -> str:
    if rate is None:
        return "-"
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def _output_text(prediction: LocalPrediction) -> str:
    low, high = prediction.low_output_tokens_per_second, prediction.high_output_tokens_per_second
    return f"{_rate_text(low)}-{_rate_text(high)}"


def _speed_cells(*, is_narrow: bool = False) -> Cells[LocalPrediction]:
    """What does not fit has no speed."""
    return {
        ">Tok/s": lambda each: _rate_text(each.output_tokens_per_second if each.fits else None),
        Column("80% interval", numeric=True, unbroken=True, wide_only=is_narrow): lambda each: (
            _output_text(each) if each.fits else "-"
        ),
        ">Prompt tok/s": lambda each: _rate_text(each.prompt_tokens_per_second if each.fits else None),
    }


def _lengths_text(prediction: LocalPrediction) -> str:
    words = [f"{prediction.prompt_tokens:,} tokens in and {prediction.new_tokens:,} out"]
    if prediction.depth:
        words.append(f"after {prediction.depth:,} cached")
    if (prediction.batch or 1) > 1:
        words.append(f"in each of {prediction.batch} sequences")
    return " ".join(words)


def _split_text(prediction: LocalPrediction) -> str:
    if not prediction.fits:
        return "-"
    if not prediction.gpus:
        return "all"
    on_host = (prediction.layers or 0) - (prediction.n_gpu_layers or 0)
    if prediction.n_cpu_moe and on_host:
        return f"{counted(on_host, 'layer')}, experts"
    if prediction.n_cpu_moe:
        return f"{prediction.n_cpu_moe} layers' experts" if prediction.n_cpu_moe > 1 else "1 layer's experts"
    return counted(on_host, "layer") if on_host else "nothing"


def _speed_words(prediction: LocalPrediction) -> str:
    return (
        f"about {_rate_text(prediction.output_tokens_per_second)} tokens/s ({_output_text(prediction)} in 80% of runs)"
    )


def _prediction_verdict(predictions: Sequence[LocalPrediction]) -> str:
    fitting = [each for each in predictions if each.fits]
    if not fitting:
        first = predictions[0]
        full = next(use for use in first.buffers if not use.fits)
        return (
            f"It does not fit{' any of these' if len(predictions) > 1 else ''}: on {first.device} it needs "
            f"{format_bytes(full.total_bytes)} of the {full.memory}'s memory, and {format_bytes(full.available_bytes)} "
            "is free. `runcast plan` finds what does."
        )
    fastest = max(fitting, key=lambda each: each.output_tokens_per_second or 0)
    if len(predictions) == 1:
        return f"It fits {fastest.device}, and generates {_speed_words(fastest)}."
    return f"It fits {len(fitting)} of {len(predictions)}. {fastest.device} is fastest, at {_speed_words(fastest)}."


def _plan_verdict(best: LocalPrediction) -> str:
    full = _rate_text(best.full_output_tokens_per_second)
    later = "" if full == _rate_text(best.output_tokens_per_second) else f", and {full} once the context is full"
    return (
        f"Run {best.quantize} on {best.device} with a context of {best.ctx_size:,} tokens. "
        f"It generates {_speed_words(best)}{later}."
    )


def _list_verdict(plan: LocalPlan) -> str:
    assert plan.best is not None
    running, tried = ({each.model for each in predictions} for predictions in (plan.choices, plan.candidates))
    return (
        f"{len(running)} of {len(tried)} presets run. The largest is {plan.best.model}, which generates "
        f"{_speed_words(plan.best)} on {plan.best.device}."
    )


def _commands(choices: Sequence[LocalPrediction]) -> Iterator[Section]:
    for each in choices:
        yield Code(title=f"To start it on {each.device}", text=each.command or "", notes=each.command_notes)


def _device_cells(predictions: Sequence[LocalPrediction]) -> Cells[LocalPrediction]:
    return {_DEVICE: lambda each: each.device} if len({each.device for each in predictions}) > 1 else {}


def _candidates_table(candidates: Sequence[LocalPrediction], choices: Sequence[LocalPrediction] = ()) -> Table:
    chosen = {(each.device, each.quantize) for each in choices}
    cells: Cells[LocalPrediction] = {
        **_device_cells(candidates),
        Column("Type", unbroken=True): lambda each: each.quantize or "",
        Column("File", numeric=True, unbroken=True): lambda each: bytes_text(each.file_bytes),
        **_speed_cells(is_narrow=True),
        _ON_CPU: _split_text,
        **_cache_cells(candidates),
        "Verdict": lambda each: "chosen" if (each.device, each.quantize) in chosen else ", ".join(each.misses),
    }
    return table_of(candidates, cells, title="Quantisations, the most faithful first")


def _cache_cells(predictions: Sequence[LocalPrediction]) -> Cells[LocalPrediction]:
    is_usual = all(each.cache_type == "f16" for each in predictions)
    return {} if is_usual else {Column("Cache", unbroken=True): lambda each: each.cache_type or ""}


def _presets_table(choices: Sequence[LocalPrediction]) -> Table:
    cells: Cells[LocalPrediction] = {
        Column("Model", unbroken=True): lambda each: each.model,
        **_device_cells(choices),
        Column("Type", unbroken=True): lambda each: each.quantize or "",
        Column("File", numeric=True, unbroken=True): lambda each: bytes_text(each.file_bytes),
        **_speed_cells(is_narrow=True),
        _ON_CPU: _split_text,
        **_cache_cells(choices),
    }
    return table_of(choices, cells, title="The largest first", terse=True)


def _memory_table(predictions: Sequence[LocalPrediction]) -> Table:
    rows = []
    for prediction in predictions:
        device = prediction.device
        for use in prediction.buffers:
            sizes = (use.model_bytes, use.cache_bytes, use.compute_bytes, use.total_bytes, use.available_bytes)
            rows.append([device, use.memory, *map(format_bytes, sizes)])
            device = ""  # only its first row names it
    headers: list[str | Column] = [_DEVICE, "Memory", ">Model", ">Cache", ">Compute", ">Total", ">Available"]
    return table(headers, rows, title="Memory", terse=True)


def _notes(predictions: Sequence[LocalPrediction]) -> list[str]:
    return [
        *wording.by_device(predictions, lambda each: each.notes),
        *wording.by_device(predictions, wording.price_notes),
        *wording.by_device(predictions, lambda each: [each.basis or ""]),
    ]


def _list_notes(choices: Sequence[LocalPrediction]) -> Iterator[str]:
    """A note that only a few models have is led by their names."""
    models: dict[str, dict[str, None]] = {}
    for choice in choices:
        for note in (*choice.notes, choice.basis or ""):
            models.setdefault(note, {})[choice.model] = None
    for note, names in models.items():
        yield f"{', '.join(names)}: {note}" if len(names) <= _MOST_NAMED else note
    yield "`runcast plan MODEL --engine llama.cpp` finds the best setup for one of them."

"""The reports of `predict` and `plan` for llama.cpp and MLX."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from runcast.base.units import format_apart, format_bytes
from runcast.jobs.local.result import LocalPlan, LocalPrediction
from runcast.views import wording
from runcast.views.notes import Notes, error_notes, is_routine, joined, joined_errors, sorted_notes
from runcast.views.prediction_text import footnotes, job_cost_text, job_text, unit_cost_text
from runcast.views.report import Cells, Code, Column, Report, Section, Table, table, table_of
from runcast.views.wording import any_device, bytes_text, counted, some_devices, time_text

_MOST_NAMED = 4
_MOST_ROWS = 8
_MOST_PRESETS = 14
_NEIGHBOURS = 4
_TO_FIT = "`runcast plan MODEL --engine {engine}` looks for a quantisation and a split that fit."
_DEVICE, _ON_CPU = Column("Device", unbroken=True), Column("On the CPU", unbroken=True)


def local_prediction_report(predictions: Sequence[LocalPrediction]) -> Report:
    def document() -> list[dict[str, object]]:
        return [each.to_dict() for each in predictions]

    ran = [each for each in predictions if not each.error]
    if not ran:
        return Report(document=document, refusal=joined_errors(predictions))
    first, shown = ran[0], _shown(ran)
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
        ">Cost/M tokens": lambda each: unit_cost_text(each) if each.fits else "-",
        ">Job time": lambda each: job_text(each) if each.fits else "-",
    }
    cells |= wording.as_detail(wording.filled(costs, ran))
    notes = joined(error_notes(predictions), footnotes(ran, shown))
    return Report(
        title=first.model,
        subtitle=f"{first.engine}, {first.quantize} ({bytes_text(first.file_bytes)}), {_lengths_text(first)}",
        verdict=_prediction_verdict(ran, len(predictions)),
        sections=[
            table_of(ran, cells, title="Speed", terse=True, excerpt=wording.first_rows(ran, shown, "devices")),
            _memory_table(ran),
        ],
        next_steps=[] if all(each.fits for each in ran) else [_TO_FIT.format(engine=first.engine)],
        notes=notes.key,
        detail_notes=notes.details,
        document=document,
    )


def _shown(predictions: Sequence[LocalPrediction]) -> Sequence[LocalPrediction]:
    if len(predictions) <= _MOST_ROWS:
        return predictions
    return sorted(predictions, key=lambda each: (not each.fits, -(each.output_tokens_per_second or 0)))[:_MOST_ROWS]


def local_plan_report(plan: LocalPlan) -> Report:
    ran = [each for each in plan.candidates if not each.error]
    is_list = len({each.model for each in plan.candidates}) > 1
    notes = error_notes(plan.candidates)
    report = Report(
        title="Presets that run" if is_list else ran[0].model,
        subtitle=", ".join([ran[0].engine, _lengths_text(ran[0]), *plan.limits]),
        document=plan.to_dict,
    )
    if plan.best is None:
        sections = [] if is_list else [_candidates_table(ran)]
        next_steps = ["Loosen a limit, shorten the prompt with --seq, or try another machine with --on."]
        report = replace(report, verdict=plan.reason, failure=plan.reason, sections=sections, next_steps=next_steps)
    elif is_list:
        notes = joined(notes, _list_notes(plan.choices))
        next_steps = [f"`runcast plan MODEL --engine {ran[0].engine}` finds the best setup for one of them."]
        sections = [_presets_table(plan.choices)]
        report = replace(report, verdict=_list_verdict(plan), sections=sections, next_steps=next_steps)
    else:
        notes = joined(notes, sorted_notes(plan.notes), footnotes(plan.choices, plan.choices[:_MOST_ROWS]))
        report = replace(
            report,
            verdict=_plan_verdict(plan.best),
            sections=[_candidates_table(ran, plan.choices), *_commands(plan.choices), _memory_table(plan.choices)],
        )
    return replace(report, notes=notes.key, detail_notes=notes.details)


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
    return f"about {_rate_text(prediction.output_tokens_per_second)} tokens/s (80% interval {_output_text(prediction)})"


def _cost_words(prediction: LocalPrediction) -> str:
    if prediction.job_hours:
        cost = f" for {job_cost_text(prediction)}" if prediction.job_cost else ""
        return f", and the job takes {job_text(prediction)}{cost}"
    return f", for {unit_cost_text(prediction)} a million tokens" if prediction.cost_per_million_tokens else ""


def _prediction_verdict(predictions: Sequence[LocalPrediction], num_devices: int) -> str:
    model, fitting = predictions[0].model, [each for each in predictions if each.fits]
    if not fitting:
        first = predictions[0]
        full = next(use for use in first.buffers if not use.fits)
        needed, free = format_apart(format_bytes, full.total_bytes, full.available_bytes)
        where = f"{first.device}:" if num_devices == 1 else f"{any_device(num_devices)}: on {first.device}"
        return f"{model} does not fit on {where} it needs {needed} of the {full.memory}'s memory, and {free} is free."
    fastest = max(fitting, key=lambda each: each.output_tokens_per_second or 0)
    if num_devices == 1:
        return f"{model} fits on {fastest.device}: it generates {_speed_words(fastest)}{_cost_words(fastest)}."
    which = ", the fastest" if len(fitting) > 1 else ""
    return (
        f"{model} fits on {some_devices(len(fitting), num_devices)}: it generates "
        f"{_speed_words(fastest)} on {fastest.device}{which}{_cost_words(fastest)}."
    )


def _plan_verdict(best: LocalPrediction) -> str:
    full = _rate_text(best.full_output_tokens_per_second)
    later = "" if full == _rate_text(best.output_tokens_per_second) else f", and {full} once the context is full"
    return (
        f"Run {best.model} in {best.quantize} on {best.device}: it fits with a context of {best.ctx_size:,} tokens, "
        f"and generates {_speed_words(best)}{later}."
    )


def _list_verdict(plan: LocalPlan) -> str:
    assert plan.best is not None
    running, tried = ({each.model for each in predictions} for predictions in (plan.choices, plan.candidates))
    return (
        f"{len(running)} of {len(tried)} presets run: the largest is {plan.best.model}, which generates "
        f"{_speed_words(plan.best)} on {plan.best.device}."
    )


def _commands(choices: Sequence[LocalPrediction]) -> Iterator[Section]:
    """The first is that of the best."""
    for each in choices:
        title, is_other = f"To start it on {each.device}", each is not choices[0]
        yield Code(title=title, text=each.command or "", notes=each.command_notes, is_detail=is_other)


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
    excerpt = wording.first_rows(candidates, _round_the_choices(candidates, chosen), "that were tried")
    return table_of(candidates, cells, title="Quantisations, the most faithful first", excerpt=excerpt)


def _round_the_choices(
    candidates: Sequence[LocalPrediction], chosen: set[tuple[str, str | None]]
) -> Sequence[LocalPrediction]:
    """Each machine's choice, or one machine's with its neighbours. Without a choice, the smallest come closest."""
    numbers = [number for number, each in enumerate(candidates) if (each.device, each.quantize) in chosen]
    if len(numbers) > 1:
        return [candidates[number] for number in numbers[:_MOST_ROWS]]
    if not numbers:
        return candidates[-_NEIGHBOURS:]
    start = max(0, numbers[0] - 1)
    return candidates[start : start + _NEIGHBOURS + 1]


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
    return table_of(
        choices,
        cells,
        title="The largest first",
        terse=True,
        excerpt=wording.first_rows(choices, choices[:_MOST_PRESETS], "choices"),
    )


def _memory_table(predictions: Sequence[LocalPrediction]) -> Table:
    rows = []
    for prediction in predictions:
        device = prediction.device
        for use in prediction.buffers:
            sizes = (use.model_bytes, use.cache_bytes, use.compute_bytes, use.total_bytes, use.available_bytes)
            rows.append([device, use.memory, *map(format_bytes, sizes)])
            device = ""  # only its first row names it
    headers: list[str | Column] = [_DEVICE, "Memory", ">Model", ">Cache", ">Compute", ">Total", ">Available"]
    return table(headers, rows, title="Memory", terse=True, is_detail=True)


def _list_notes(choices: Sequence[LocalPrediction]) -> Notes:
    """A note that only a few models have is led by their names. It is a detail if none of them is printed."""
    models: dict[str, dict[str, None]] = {}
    for choice in choices:
        for note in (*choice.notes, choice.basis or ""):
            models.setdefault(note, {})[choice.model] = None
    printed = {each.model for each in choices[:_MOST_PRESETS]}
    key: list[str] = []
    details: list[str] = []
    for note, names in models.items():
        text = f"{', '.join(names)}: {note}" if len(names) <= _MOST_NAMED else note
        (key if printed & names.keys() and not is_routine(note) else details).append(text)
    return Notes(key, details)

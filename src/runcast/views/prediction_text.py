"""A prediction's figures in words, as its report, advice and a plan share them."""

from collections import Counter
from collections.abc import Sequence

from runcast.base.units import format_bytes, format_count, format_money
from runcast.jobs.prediction.result import Prediction
from runcast.trace.counting import work_of
from runcast.trace.describing import describe_options
from runcast.trace.trace import Trace
from runcast.views.notes import Notes, device_notes, joined, price_notes
from runcast.views.wording import time_text

_NAMED_SHARE = 0.1  # of the MACs
_UNMEASURED = "Datasheet only"
_MEMORY_PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activations_bytes": "activations",
    "kv_cache_bytes": "KV cache",
}


def describe_workload(trace: Trace) -> str:
    """A script may cast by hand, so the types that its products run in are named where its options do not."""
    words, options = describe_options(trace), trace.options
    if trace.loop is None or options.quantize:
        return words
    macs: Counter[str] = Counter()
    for segment in trace.segments:
        for call, count in Counter(op.call for op in segment.ops).items():
            if own := work_of(call).macs:
                macs[call.inputs[0].dtype] += own * count * segment.steps
    types = [name for name, own in macs.most_common() if own >= _NAMED_SHARE * macs.total()]
    stated = "fp32" if options.compute_dtype == "tf32" else options.compute_dtype
    if not types or types == [stated]:
        return words
    named = " and ".join(options.compute_dtype if name == stated else name for name in types)
    return words.replace(f", {options.dtype}", f", {options.storage_dtype} weights, products in {named}", 1)


def rate_unit(prediction: Prediction) -> str:
    return "tokens" if prediction.tokens_per_second else "samples"


def rate_text(prediction: Prediction) -> str:
    rate = prediction.tokens_per_second or prediction.samples_per_second
    return format_count(rate) if rate else "-"


def unit_cost(prediction: Prediction) -> float | None:
    """The cost of a million of its `rate_unit`."""
    return prediction.cost_per_million_tokens or prediction.cost_per_million_samples


def unit_cost_text(prediction: Prediction) -> str:
    return format_money(unit_cost(prediction), prediction.currency)


def job_cost_text(prediction: Prediction) -> str:
    return format_money(prediction.job_cost, prediction.currency)


def needed_bytes(prediction: Prediction) -> int:
    """What a device must have for it to fit."""
    return (prediction.peak_memory_bytes or 0) + (prediction.headroom_bytes or 0)


def job_text(prediction: Prediction) -> str:
    return time_text(None if prediction.job_hours is None else prediction.job_hours * 3600)


def memory_text(prediction: Prediction) -> str:
    sizes = {name: getattr(prediction.memory, field) for field, name in _MEMORY_PARTS.items()}
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size) or "nothing"


def footnotes(predictions: Sequence[Prediction], shown: Sequence[Prediction] | None = None) -> Notes:
    """What was assumed, what the times rest on, and the prices. `shown` are the rows that a terminal prints."""
    return joined(
        device_notes(predictions, lambda each: each.notes, shown),
        _basis_notes(predictions, predictions if shown is None else shown),
        price_notes(each.rental for each in predictions),
    )


def _basis_notes(predictions: Sequence[Prediction], shown: Sequence[Prediction]) -> Notes:
    """Devices that are known by their datasheets alone share one note."""
    notes = device_notes(predictions, lambda each: [each.basis or ""], shown)
    unmeasured = [note for note in notes.key if _UNMEASURED in note]
    if len(unmeasured) < 2:
        return notes
    names = ", ".join(each.device for each in shown if _UNMEASURED in (each.basis or ""))
    others = [note for note in notes.key if note not in unmeasured]
    summary = f"{names}: Predicted from the datasheet, with no measurement of the device itself."
    return Notes([*others, summary], [*unmeasured, *notes.details])

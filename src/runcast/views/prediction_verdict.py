"""The sentence that a prediction's report opens with: does it fit, how long, how much, how sure."""

from collections.abc import Sequence

from runcast.base.units import format_apart, format_bytes, format_count
from runcast.jobs.prediction.result import Prediction
from runcast.views import prediction_text as text
from runcast.views.wording import any_device, listed, some_devices, sure_time_text, time_text


def prediction_verdict(name: str, step: str, predictions: Sequence[Prediction], params: int | None = None) -> str:
    """`predictions` include those with an error, though not only those. `step` is such as "a forward pass"."""
    ran = [each for each in predictions if not each.error]
    subject = f"{name} ({format_count(params)} parameters)" if params else name
    fitting = [each for each in ran if each.fits] or [each for each in ran if each.fits is None]
    if not fitting:
        return f"{subject} {_does_not_fit(ran, len(predictions))}."
    fastest = min(fitting, key=lambda each: each.seconds or 0)
    takes = f"{step} takes {sure_time_text(fastest.seconds, fastest.low_seconds, fastest.high_seconds)}"
    if len(predictions) == 1:
        where = _where(fastest)
    else:
        where = some_devices(len(fitting), len(predictions))
        takes += f" on {_where(fastest)}" + (", the fastest" if len(fitting) > 1 else "")
    clauses = [takes, *_tokens(fastest, fitting), *_costs(fastest, fitting)]
    if fastest.fits is None:
        return f"{subject} may or may not fit on {where}; if it does, {listed(clauses)}."
    return f"{subject} fits on {where}: {listed(clauses)}."


def _where(prediction: Prediction) -> str:
    count = prediction.layout.devices
    return f"{count:,} x {prediction.device}" if count > 1 else prediction.device


def _does_not_fit(ran: Sequence[Prediction], num_devices: int) -> str:
    closest = min(ran, key=lambda each: text.needed_bytes(each) - (each.device_memory_bytes or 0))
    where = _where(closest) if num_devices == 1 else any_device(num_devices)
    if text.needed_bytes(closest) <= (closest.device_memory_bytes or 0):
        return f"does not fit on {where}: what it offloads needs more memory than the host has"
    needed, available = format_apart(format_bytes, text.needed_bytes(closest), closest.device_memory_bytes or 0)
    each = " on each device" if closest.layout.devices > 1 else ""
    holder = closest.device if num_devices == 1 else f"the closest, {closest.device},"
    return f"does not fit on {where}: it needs {needed}{each}, and {holder} has {available}"


def _tokens(fastest: Prediction, fitting: Sequence[Prediction]) -> list[str]:
    if fastest.prefill_seconds is None or len(fitting) > 1:
        return []
    return [f"its first token takes {time_text(fastest.prefill_seconds)}"]


def _costs(fastest: Prediction, fitting: Sequence[Prediction]) -> list[str]:
    priced = [each for each in fitting if each.job_cost or text.unit_cost(each)]
    if not priced:
        return [f"the job takes {text.job_text(fastest)}"] if fastest.job_hours else []
    cheapest = min(priced, key=lambda each: each.job_cost or text.unit_cost(each) or 0)
    if cheapest.job_cost:
        clause = f"the job takes {text.job_text(cheapest)} for {text.job_cost_text(cheapest)}"
    else:
        clause = f"a million {text.rate_unit(cheapest)} cost {text.unit_cost_text(cheapest)}"
    if len(fitting) == 1:
        return [clause]
    if cheapest is fastest:
        return [f"{clause} there" + (", the least of all" if len(priced) > 1 else "")]
    return [f"{clause} on {cheapest.device}" + (", the cheapest" if len(priced) > 1 else "")]

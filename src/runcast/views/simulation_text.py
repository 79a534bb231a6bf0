"""A simulation's figures in words, as its report and a plan for a rate share them."""

from collections.abc import Sequence
from math import inf

from runcast.base.units import format_apart, format_count, format_money
from runcast.hardware.price_list import Price
from runcast.jobs.serving.simulation import Simulation, run_of
from runcast.views.wording import listed, share_text, some_devices, sure_time_text, time_text


def rental_of(simulation: Simulation) -> Price | None:
    return run_of(simulation).replica.job.rental


def money_text(simulation: Simulation, amount: float | None) -> str:
    rental = rental_of(simulation)
    return format_money(amount, rental.currency if rental else None)


def cost_unit(simulation: Simulation) -> str:
    return "requests" if simulation.output_tokens_per_second is None else "tokens"


def unit_cost_text(simulation: Simulation) -> str:
    """The cost of a million of its `cost_unit`."""
    return money_text(simulation, getattr(simulation, f"cost_per_million_{cost_unit(simulation)}"))


def best_first(simulations: Sequence[Simulation]) -> list[Simulation]:
    """Those that keep up come first: by the share of requests within the limits, then by cost, then by latency."""

    def rank(each: Simulation) -> tuple[float, ...]:
        if each.overloaded:
            return 1, -(each.max_requests_per_second or 0)
        return (
            0,
            -round(_share_in_limits(each) or 0, 2),
            each.cost_per_million_requests or inf,
            each.e2el_seconds or inf,
        )

    return sorted(simulations, key=rank)


def _share_in_limits(simulation: Simulation) -> float | None:
    goodput = simulation.goodput_requests_per_second
    return None if goodput is None else goodput / (simulation.requests_per_second or inf)


def latency_text(simulation: Simulation) -> str:
    """The mean latencies, with how sure they are. It is empty where there is no steady latency."""
    if simulation.ttft_seconds is not None:
        first = sure_time_text(simulation.ttft_seconds, simulation.ttft_low_seconds, simulation.ttft_high_seconds)
        later = f" and each later one {time_text(simulation.tpot_seconds)}" if simulation.tpot_seconds else ""
        return f"on average the first token takes {first}{later}"
    if simulation.e2el_seconds is not None:
        whole = sure_time_text(simulation.e2el_seconds, simulation.e2el_low_seconds, simulation.e2el_high_seconds)
        return f"on average a request takes {whole}"
    return ""


def simulation_verdict(ran: Sequence[Simulation], num_devices: int) -> str:
    """`num_devices` also counts those that cannot serve the model at all."""
    best, keeping_up = best_first(ran)[0], [each for each in ran if not each.overloaded]
    where = f"{best.devices:,} x {best.device}" if best.devices > 1 else best.device
    if not keeping_up:
        offered_rate = run_of(best).traffic.offered_rate or 0
        offered, highest = format_apart(format_count, offered_rate, best.max_requests_per_second or 0)
        if num_devices == 1:
            return f"{best.model} is overloaded on {where}: it holds {highest} requests a second, and gets {offered}."
        return (
            f"{best.model} is overloaded on every device that it fits on: even {where} holds only {highest} requests "
            f"a second, and gets {offered}."
        )
    clauses = listed([*filter(None, [latency_text(best)]), *_outcomes(best)])
    does = "fits and keeps up" if best.max_requests_per_second else "fits"
    if num_devices == 1:
        return f"{best.model} {does} on {where}: {clauses}."
    which = f"best on {where}" if len(keeping_up) > 1 else f"namely {where}"
    return f"{best.model} {does} on {some_devices(len(keeping_up), num_devices)}, {which}: {clauses}."


def _outcomes(simulation: Simulation) -> list[str]:
    clauses = []
    if not simulation.max_requests_per_second and simulation.output_tokens_per_second:
        clauses.append(f"it generates {format_count(simulation.output_tokens_per_second)} tokens a second")
    if (share := _share_in_limits(simulation)) is not None:
        clauses.append(f"{share_text(share)} of requests meet the limits")
    if simulation.cost_per_million_requests:
        clauses.append(f"a million {cost_unit(simulation)} cost {unit_cost_text(simulation)}")
    return clauses

"""The time of each kernel of a local engine, over arrays of kernels. `fit/local_priors.toml` explains the numbers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.gpu import soft_max
from runcast.step.costs.local.work import ATTENTION, CROSSING, PRODUCT, SCAN, SMALL, STEP, UPLOAD

Columns = Any  # a `Work` or a `Rates` whose fields are arrays
Numbers = Mapping[str, Array]

_ACTIVATION_BYTES = 4
_TILE = 128  # of a GPU's matrix kernel, in outputs and in tokens
_VECTOR_WEIGHTS = 32  # that a CPU's vector of 256 bits holds once they are bytes
_VECTOR_FLOATS = 8
_USUAL_CORES = 8


class Times(NamedTuple):
    """The parts of each kernel's time."""

    compute: Array
    memory: Array
    fixed: Array  # to launch it, or for a CPU's threads to meet after it
    link: Array

    @property
    def seconds(self) -> Array:
        return self.fixed + self.link + _slower(self.compute, self.memory)


def kernel_times(work: Columns, rates: Columns, numbers: Numbers) -> Times:
    bandwidth, reached = _bandwidth(rates, numbers), _reached_experts(work, numbers)
    read_bytes = work.size_bytes * reached / work.experts
    is_product, is_attention, is_scan = (work.kind == kind for kind in (PRODUCT, ATTENTION, SCAN))

    product = np.where(
        rates.is_cpu, _cpu_product(work, rates, numbers, reached), _gpu_product(work, rates, numbers, reached)
    )
    compute = np.select(
        [is_product, is_attention, is_scan],
        [product, _attention(work, rates, numbers), work.macs * numbers["scan_cost"] / _float_rate(rates, numbers)],
    )
    # A query head that shares its key head may fetch the cache again.
    rereading = np.where(work.tokens > 1, 1, work.inputs ** numbers["cache_rereading"])
    memory_bytes = np.select(
        [is_product, is_attention, is_scan],
        [
            read_bytes * numbers["weights_traffic"],
            read_bytes * numbers["cache_traffic"] * rereading,
            read_bytes * numbers["state_traffic"],
        ],
    )
    # What goes through memory between kernels is hidden by nothing. The less it is, the more of it stays in the cache.
    between_bytes = np.select(
        [is_product, is_attention, work.kind == SMALL],
        [
            work.tokens * work.chosen * (work.inputs + work.outputs) * _ACTIVATION_BYTES,
            work.is_unfused * work.outputs * _ACTIVATION_BYTES,
            work.size_bytes,
        ],
    )
    uncached_share = between_bytes / (1 + between_bytes + numbers["cached_share"] * rates.cache_bytes)
    between_bytes *= uncached_share * np.where(is_attention, numbers["score_traffic"], numbers["activation_traffic"])
    sent_bytes = np.where((work.kind == UPLOAD) | (work.kind == CROSSING), 1, work.is_uploaded) * read_bytes
    return Times(
        compute=compute * _slower(1.0, np.sqrt(numbers["joules_per_mac"] * rates.macs_per_joule)),
        memory=memory_bytes / bandwidth,
        fixed=_fixed_seconds(work, rates, numbers) + between_bytes / bandwidth,
        link=sent_bytes / (rates.link_bytes_per_second * numbers["link_efficiency"]),
    )


def _slower(first: Array | float, second: Array) -> Array:
    """Two limits hide one another, but not wholly where they take about as long."""
    return soft_max(first, second, 4)


def _bandwidth(rates: Columns, numbers: Numbers) -> Array:
    """Each core, and each multiprocessor, can keep only so many reads in flight."""
    of_memory = np.minimum(
        rates.memory_bytes_per_second * numbers["bandwidth_efficiency"], rates.fabric_bytes_per_second
    )
    of_units = rates.units * numbers["unit_bytes_per_second"]
    return 1 / _slower(1 / of_memory, 1 / of_units)


def _reached_experts(work: Columns, numbers: Numbers) -> Array:
    """Those that get a token. Their popularity follows a gamma distribution, so later tokens find fewer new ones."""
    share, evenness = work.chosen / work.experts, numbers["routing_evenness"]
    missed = (1 - share) * (1 + (work.tokens - 1) * share / evenness) ** -evenness
    return np.asarray(work.experts * (1 - missed))


def _cpu_vector_rate(rates: Columns, numbers: Numbers) -> Array:
    peak = rates.vector_rate + numbers["slow_core_share"] * rates.slow_vector_rate
    cost = (
        numbers["core_cost"]
        * rates.vector_width ** numbers["width_loss"]
        * (rates.units / _USUAL_CORES) ** numbers["crowding"]
    )
    return np.asarray(peak / cost)


def _float_rate(rates: Columns, numbers: Numbers) -> Array:
    """Multiply-adds a second on ordinary cores."""
    return np.where(rates.is_cpu, _cpu_vector_rate(rates, numbers) * _VECTOR_FLOATS, rates.vector_rate)


def _cpu_product(work: Columns, rates: Columns, numbers: Numbers, reached: Array) -> Array:
    """The first token of each matrix pays for unpacking it, and the others run in tiles that share that."""
    weights = reached * work.outputs * work.inputs
    vectors = numbers["cpu_first_vectors"] * weights + numbers["cpu_further_vectors"] * np.maximum(
        work.macs - weights, 0
    )
    return np.asarray(vectors / _VECTOR_WEIGHTS / _cpu_vector_rate(rates, numbers))


def _gpu_product(work: Columns, rates: Columns, numbers: Numbers, reached: Array) -> Array:
    """The faster of two kernels: one for a few tokens on ordinary cores, and one in tiles on matrix cores."""
    weights = reached * work.outputs * work.inputs
    few = (numbers["gpu_unpack_operations"] * weights + numbers["gpu_token_operations"] * work.macs) / rates.vector_rate

    rows = work.tokens * work.chosen / reached
    padded_macs = weights * (np.hypot(rows, numbers["least_tile_tokens"]) + numbers["unpacking_tokens"])
    tiles = reached * np.maximum(work.outputs / _TILE, 1) * np.maximum(rows / _TILE, 1)
    idle = 1 + numbers["tail_waves"] * rates.units / tiles
    per_mac = 1 / rates.matrix_macs_per_second + numbers["scaling_operations"] / rates.vector_rate
    return np.minimum(few, padded_macs * idle * per_mac * numbers["matrix_cost"])


def _attention(work: Columns, rates: Columns, numbers: Numbers) -> Array:
    float_rate = _float_rate(rates, numbers)
    matrix_rate = np.where(rates.is_cpu, float_rate, np.sqrt(rates.matrix_macs_per_second * rates.vector_rate))
    return np.where(
        work.tokens > 1,
        work.macs * numbers["prompt_attention_cost"] / matrix_rate,
        work.macs * numbers["token_attention_cost"] / float_rate,
    )


def _fixed_seconds(work: Columns, rates: Columns, numbers: Numbers) -> Array:
    operator = numbers["operator_seconds"] * rates.threads ** numbers["barrier_growth"]
    return np.select(
        [work.kind == STEP, work.kind == CROSSING, work.kind == SMALL, work.kind == ATTENTION, work.kind == PRODUCT],
        [
            numbers["step_seconds"],
            numbers["crossing_seconds"],
            operator,
            operator * numbers["attention_operators"],
            operator * numbers["product_operators"],
        ],
        operator,
    )

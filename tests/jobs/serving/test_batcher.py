"""Dynamic batching against queueing theory."""

from math import exp

import numpy as np
import pytest
from scipy.stats import poisson

from runcast.jobs.serving.batcher import Batcher
from runcast.jobs.serving.scheduler import Policy, Request
from runcast.step.kv_cache import CacheShape


def served(arrivals, *, most, fixed=1.0, each=0.0, delay=0.0, tokens=10**6, prompt=1):
    """A batch takes `fixed` seconds, and `each` more for every request in it."""
    batcher = Batcher(Policy(tokens, most), CacheShape(1.0, ()), lambda _, __, batch: fixed + each * len(batch), delay)
    requests = [Request(arrival, prompt, 1) for arrival in arrivals]
    for request in requests:
        batcher.submit(request, request.arrival)
    batcher.run()
    latencies = np.array([request.finish - request.arrival for request in requests])
    return latencies, batcher.steps.columns["running"]


def arriving(rate, count=60_000):
    return np.random.default_rng(0).exponential(1 / rate, count).cumsum().tolist()


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_batches_of_one_wait_as_pollaczek_and_khinchine_say(load):
    latencies, _ = served(arriving(load), most=1)
    assert latencies.mean() == pytest.approx(1 + load / (2 * (1 - load)), rel=0.03)


@pytest.mark.parametrize("rate", [0.5, 4])
def test_unlimited_batches_of_one_duration_wait_for_half_of_the_running_one(rate):
    # After a batch the server idles if nothing came, which has a chance of exp(-rate), for 1 / rate on average.
    busy_share = 1 / (1 + exp(-rate) / rate)
    latencies, batches = served(arriving(rate), most=10**6)
    assert latencies.mean() == pytest.approx(1 + busy_share / 2, rel=0.01)
    assert batches.mean() == pytest.approx(rate + exp(-rate), rel=0.02)


def test_limited_batches_have_the_sizes_of_the_markov_chain_at_their_ends():
    rate, most, fixed, each, states = 2.0, 4, 1.0, 0.15, 200
    waiting = np.maximum(np.arange(states), 1)  # an idle server waits for one
    sizes = np.minimum(waiting, most)
    seconds = fixed + each * sizes
    moves = poisson.pmf(np.arange(states) - (waiting - sizes)[:, None], rate * seconds[:, None])
    steady = np.linalg.matrix_power(moves / moves.sum(axis=1, keepdims=True), 4096)[0]
    # Little's law, on the time that the requests of one cycle spend in the system.
    in_system = waiting * seconds + rate * seconds**2 / 2
    latencies, batches = served(arriving(rate, 150_000), most=most, fixed=fixed, each=each)
    assert batches.mean() == pytest.approx(steady @ sizes, rel=0.01)
    assert latencies.mean() == pytest.approx(steady @ in_system / (steady @ sizes), rel=0.03)


def test_a_delay_gathers_what_arrives_in_it():
    rate, delay = 3.0, 2.0
    latencies, batches = served(arriving(rate), most=10**6, fixed=1e-9, delay=delay)
    assert batches.mean() == pytest.approx(1 + rate * delay, rel=0.02)
    assert latencies.mean() == pytest.approx((delay + rate * delay**2 / 2) / (1 + rate * delay), rel=0.02)


def test_a_batch_that_is_full_of_requests_or_tokens_does_not_wait_out_the_delay():
    by_requests, _ = served([0.0, 1.0], most=2, delay=100)
    by_tokens, batches = served([0.0, 1.0, 1.0], most=8, delay=100, tokens=20, prompt=10)
    assert by_requests.tolist() == [2, 1]
    assert by_tokens.tolist() == [2, 1, 101]
    assert batches.tolist() == [2, 1]

from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.jobs.serving.prefix_cache import HostCache, PrefixCache
from runcast.jobs.serving.scheduler import Policy, Request, Scheduler
from runcast.jobs.serving.shared_text import Text
from runcast.step.kv_cache import CacheShape


def cache_of(tokens):
    return CacheShape(tokens, ((1.0, 0),))


def one_second(decoding, context, chunks):
    return 1.0


def by_work(decoding, context, chunks):
    return 1 + decoding * (0.1 + context / 1000) + sum(tokens for tokens, _ in chunks) / 50


def served(requests, policy, cache_tokens=1e9, seconds=one_second, kind=Scheduler, host_tokens=0):
    scheduler = kind(policy, cache_of(cache_tokens), seconds)
    if host_tokens:
        scheduler.host_cache = HostCache(PrefixCache(1.0), host_tokens, seconds_per_byte=0.01)
    for request in requests:
        scheduler.submit(request, request.arrival)
    scheduler.run(until=max(each.arrival for each in requests) + 10_000)
    return scheduler


def poisson(rate, outputs):
    arrivals = np.random.default_rng(0).exponential(1 / rate, len(outputs)).cumsum()
    return [Request(arrival, 1, output) for arrival, output in zip(arrivals.tolist(), outputs, strict=True)]


@pytest.mark.parametrize("lengths", [(10,), (2, 18)], ids=["M/D/1", "M/G/1"])
def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say(lengths):
    rate, outputs = 0.06, np.random.default_rng(1).choice(lengths, 30_000).tolist()
    requests = poisson(rate, outputs)
    served(requests, Policy(max_tokens=100, max_requests=1))
    expected = rate * np.mean(np.square(lengths)) / (2 * (1 - rate * np.mean(lengths)))
    assert np.mean([each.first_token - 1 - each.arrival for each in requests]) == pytest.approx(expected, rel=0.06)


def test_without_limits_the_number_in_a_step_is_poisson_as_in_an_infinite_server_queue():
    log = served(poisson(2, [10] * 10_000), Policy(10**6, 10**6)).log[20:-20]
    running, steps = np.array([(each.running, each.steps) for each in log]).T
    mean = np.average(running, weights=steps)
    assert mean == pytest.approx(20, rel=0.03)
    assert np.average((running - mean) ** 2, weights=steps) == pytest.approx(20, rel=0.15)


def test_decoding_requests_are_served_first_and_a_prompt_gets_the_rest_of_the_budget():
    first, second = Request(0, 4, 10), Request(0.5, 20, 1)
    log = served([first, second], Policy(max_tokens=8, max_requests=4)).log
    assert [(each.decoding, each.chunks) for each in log[:4]] == [
        *((0, ((4, 0),)), (1, ((7, 0),)), (1, ((7, 7),)), (1, ((6, 14),)))
    ]
    assert (first.first_token, first.finish, second.finish) == (1, 10, 4)


def test_an_engine_that_does_not_mix_makes_decoding_wait_for_a_prompt():
    first, second = Request(0, 4, 10), Request(0.5, 16, 1)
    served([first, second], Policy(max_tokens=8, max_requests=4, mixed_batches=False))
    assert (second.finish, first.finish) == (3, 12)


def test_a_full_cache_preempts_the_newest_request_which_computes_its_tokens_again():
    old, new = Request(0, 10, 30), Request(0, 10, 30)
    scheduler = served([old, new], Policy(100, 4), cache_tokens=16 + 50)  # each wastes half a page
    assert scheduler.preemptions == 1
    assert (old.finish, new.first_token) == (30, 1)
    assert [each.chunks for each in scheduler.log if each.chunks][-1] == ((10 + 16, 0),)


def test_an_engine_that_reserves_whole_answers_never_preempts():
    old, new = Request(0, 10, 30), Request(0, 10, 30)
    assert served([old, new], Policy(100, 4, reserve_full_kv=True), cache_tokens=66).preemptions == 0
    assert new.first_token == 31


def test_a_cached_prefix_is_not_computed_again_until_it_is_evicted():
    def chunks(between):
        first, second = Text(system := Text(), 16), Text(system, 16)
        requests = [Request(0, 40, 1, first, 32), Request(5, between, 1), Request(10, 40, 1, second, 32)]
        return served(requests, Policy(100, 4), cache_tokens=100).log[-1].chunks

    assert chunks(between=10) == ((24, 16),)
    assert chunks(between=90) == ((40, 0),)


def test_text_that_nobody_asks_for_again_pushes_a_prefix_out():
    def found(others):
        text = Text()
        requests = [Request(0, 40, 1, text, 32), *(Request(5 + 2 * n, 20, 1) for n in range(others))]
        served([*requests, last := Request(99, 40, 1, text, 32)], Policy(100, 4), cache_tokens=100)
        return last.cached_tokens

    assert (found(others=1), found(others=4)) == (32, 0)


def test_a_later_turn_finds_the_last_answer_but_for_its_last_token():
    text = Text()
    first, second = Request(0, 20, 29, text, 49), Request(50, 60, 1, text, 49)
    assert served([first, second], Policy(100, 4)).log[-1].chunks == ((12, 48),)


@pytest.mark.parametrize(("host_tokens", "loaded"), [(1000, 32), (100, 0)])
def test_an_evicted_prefix_comes_back_from_a_larger_host_after_its_copy(host_tokens, loaded):
    text = Text()
    requests = [Request(0, 40, 1, text, 32), Request(5, 90, 1), last := Request(10, 40, 1, text, 32)]
    served(requests, Policy(100, 4), cache_tokens=100, host_tokens=host_tokens)
    assert (last.cached_tokens, last.loaded_tokens) == (loaded, loaded)
    assert last.first_token == pytest.approx(11 + (0.01 * (loaded + 8) if loaded else 0))  # with half a page


SYSTEM = Text()
TEXTS = [None, SYSTEM, Text(SYSTEM, 16), Text(SYSTEM, 16), Text()]
requests = st.lists(
    st.builds(
        lambda arrival, prompt, output, text, shared: Request(
            arrival, prompt, output, text, 16 if text is SYSTEM else shared
        ),
        *(st.floats(0, 200), st.integers(1, 60), st.integers(1, 40), st.sampled_from(TEXTS), st.integers(17, 100)),
    ),
    min_size=1,
    max_size=30,
)
policies = st.builds(
    lambda *limits, **switches: Policy(*limits, **switches),  # or hypothesis would draw the other fields too
    *(st.integers(8, 100), st.integers(1, 8)),
    **dict.fromkeys(
        ("chunked", "mixed_batches", "reserve_full_kv", "async_scheduling", "prefix_caching"), st.booleans()
    ),
    max_waiting_steps=st.sampled_from([0, 5]),
)


@given(requests, policies, st.integers(110, 400), st.sampled_from([0, 200, 2000]))
def test_no_request_is_lost_and_no_limit_is_passed(requests, policy, cache_tokens, host_tokens):
    scheduler = served(requests, policy, cache_tokens, by_work, host_tokens=host_tokens)
    assert scheduler.used_bytes == 0
    assert all(each.arrival < each.first_token <= each.finish < np.inf for each in requests)
    assert all(each.num_output_tokens == each.output for each in requests)
    for steps in scheduler.log:
        assert steps.used_bytes <= cache_tokens + 0.5
        assert steps.running <= policy.max_requests
        assert not policy.chunked or steps.decoding + sum(size for size, _ in steps.chunks) <= policy.max_tokens
    decoded = sum(steps.steps * steps.decoding for steps in scheduler.log)
    assert 0 <= sum(each.output - 1 for each in requests) - decoded <= scheduler.preemptions


@given(requests, policies, st.integers(110, 400))
def test_littles_law_holds(requests, policy, cache_tokens):
    log = served(requests, policy._replace(async_scheduling=False), cache_tokens, by_work).log
    present = sum((each.waiting + each.running) * (each.end - each.start) for each in log)
    # A request that comes during a step is logged from the next one.
    unseen = sum(s.end - each.arrival for each in requests for s in log if s.start < each.arrival < s.end)
    assert present + unseen == pytest.approx(sum(each.finish - each.arrival for each in requests))


@given(requests, policies, st.integers(110, 400))
def test_taking_quiet_steps_together_changes_no_time(requests, policy, cache_tokens):
    class OneByOne(Scheduler):
        def _quiet_steps(self, *limits):
            return 1

    for request in requests:
        request.arrival = round(request.arrival) * 1.001
    twins = deepcopy(requests)
    served(requests, policy, cache_tokens)
    served(twins, policy, cache_tokens, kind=OneByOne)
    assert [each.finish for each in requests] == pytest.approx([each.finish for each in twins])

from dataclasses import replace

import pytest
from transformers import LlamaConfig

import runcast
from runcast.fit.serving import Benchmarked, fit_engines, prior_fit
from runcast.fit.serving_memory import LoggedMemory, fit_engine_memory
from runcast.fit.typical_steps import RunFigures, typical_steps
from runcast.jobs.serving.fleet import run_load
from runcast.jobs.serving.replica import replica_of
from runcast.jobs.serving.simulation import summarise
from runcast.jobs.serving.traffic import Targets
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.serving_fit import default_serving_fit


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return runcast.profile(str(folder / "config.json"), mode="generate", seq=64, new_tokens=4, dtype="bf16")


def fit_of(**values):
    """The priors, but for these values."""
    prior = prior_fit(default_serving_fit())
    return replace(prior, values={**prior.values, **values})


def simulate(profile, fit, **options):
    load = {"input_tokens": 500, "output_tokens": 20, "concurrency": 4, "num_requests": 32}
    (job,), traffic = parse_serving_jobs(profile, "h100-sxm", load | options)
    replica = replica_of(replace(job, serving_fit=fit))
    served = run_load(replica, traffic)
    return replica, served, summarise(replica, traffic, served, Targets(), None)


def slowed_runs(profile, origin, engine="vllm", **values):
    for concurrency in (1, 4, 16):
        real = simulate(profile, fit_of(**values), concurrency=concurrency, engine=engine)[2]
        measured = RunFigures(real.tpot_seconds, real.ttft_seconds, real.output_tokens_per_second)
        steps = typical_steps(*simulate(profile, fit_of(), concurrency=concurrency, engine=engine))
        yield Benchmarked(steps, measured, origin, (engine, concurrency))


def test_a_slow_scheduler_is_learned_from_the_runs_that_it_slowed(profile):
    fitted = fit_engines(list(slowed_runs(profile, "a", step_us=4000)), fit_of())
    assert fitted.values["step_us"] == pytest.approx(4000, rel=0.1)


def test_an_engine_gets_a_factor_of_its_own_only_from_two_origins(profile):
    runs = [*slowed_runs(profile, "a", "sglang"), *slowed_runs(profile, "b", step_us=4000)]
    assert not {"engine=vllm", "engine=sglang"} & fit_engines(runs, fit_of()).factors.keys()
    factors = fit_engines([*runs, *slowed_runs(profile, "c", step_us=4000)], fit_of()).factors
    assert factors["engine=vllm"]["step_us"] > 1.5
    assert "engine=sglang" not in factors


def test_the_memory_beside_the_cache_is_learned_from_the_logged_sizes(profile):
    start, real = fit_of(), fit_of(runtime_gib=1.5, peers_gib=3)
    logs = []
    for tp in (1, 2, 4):
        logged_tokens = simulate(profile, real, tp=tp)[0].cache.logged_tokens
        logs.append(LoggedMemory(simulate(profile, start, tp=tp)[0], logged_tokens, None))
    fitted = fit_engine_memory(logs, start)
    assert fitted.values["peers_gib"] == pytest.approx(3, rel=0.1)
    assert simulate(profile, fitted, tp=8)[0].cache.logged_tokens == pytest.approx(
        simulate(profile, real, tp=8)[0].cache.logged_tokens, rel=0.002
    )

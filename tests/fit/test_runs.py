from dataclasses import replace

import pytest
import torch
from torch import nn

import runcast
from runcast.fit.datasheet import fit
from runcast.fit.observations import evaluate
from runcast.fit.runs import Run, observe_runs
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of
from runcast.jobs.parsing import parse_jobs
from runcast.runtimes.choosing import runtime_for
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import lower
from runcast.runtimes.target import Target
from runcast.step.costs.datasheet.parameters import shipped_parameters, training_traits
from runcast.step.pricing import price
from runcast.trace.summary import trace_of

A10 = cluster_of(find_device("a10"))


@pytest.fixture(scope="module")
def step():
    model = nn.Sequential(
        *(layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU()))
    )
    return runcast.profile(model, (torch.ones(2, 1024),), mode="train", weight_free=True)


def run_of(profile, seconds=1.0, weight=1.0, engine="eager"):
    return Run(lower(trace_of(profile), Target(runtime_for(engine))), seconds, weight)


def test_the_fit_sees_the_times_that_predict_gives_whether_host_or_device_binds(step):
    asked = [
        (runcast.profile(step, batch=batch), engine) for batch in (2, 512, 65536) for engine in ("eager", "compiled")
    ]
    predictions = [runcast.predict(profile, on="a10", engine=engine) for profile, engine in asked]
    assert {"host", "compute"} <= {prediction.bound for prediction in predictions}
    seen = observe_runs(A10, [run_of(profile, engine=engine) for profile, engine in asked])
    assert evaluate(seen, shipped_parameters())[0] == pytest.approx([each.seconds for each in predictions])


def test_a_row_without_weight_cannot_move_the_fit(step):
    kept, left_out = run_of(runcast.profile(step, batch=8192), 0.02), run_of(step, 0.001, weight=0)
    one, other = (fit([observe_runs(A10, [kept, left_out._replace(seconds=s)])]) for s in (0.001, 50))
    assert one == other


def test_a_slow_host_is_learned_from_small_batches_and_spares_large_ones(step):
    large = runcast.profile(step, batch=65536)
    usual = fit([observe_runs(A10, [run_of(large, runcast.predict(large, on="a10").seconds)])])

    def seconds(profile, parameters):
        return price(replace(parse_jobs(profile, A10.device, {})[0], parameters=parameters)).seconds()

    small_seconds, large_seconds = seconds(step, usual), seconds(large, usual)
    slow = fit(
        [observe_runs(A10, [run_of(step, 2 * small_seconds, weight=10), run_of(large, large_seconds, weight=10)])]
    )
    assert seconds(runcast.profile(step, batch=4), slow) == pytest.approx(2 * small_seconds, rel=0.05)
    assert seconds(large, slow) == pytest.approx(large_seconds, rel=0.05)


@pytest.mark.parametrize("shard", ["none", "fsdp"])
def test_the_fit_sees_the_collectives_that_run_behind_the_launches(step, shard):
    profile = runcast.profile(step, batch=512)
    lowered = lower(trace_of(profile), Target(runtime_for(shard=shard), Layout(dp=16, shard=shard, accumulate=2)))
    prediction = runcast.predict(profile, on="a10", dp=16, shard=shard, accumulate=2)
    assert prediction.bound_seconds["link"] > 0.05 * prediction.seconds
    seen = observe_runs(A10, [run_of(profile), Run(lowered, 1.0, 1.0)], traits=training_traits(A10.device))
    assert evaluate(seen, shipped_parameters())[0][1] == pytest.approx(prediction.seconds)

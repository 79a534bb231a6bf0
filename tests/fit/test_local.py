from dataclasses import replace

import pytest

from runcast.fit.local import LocalRun, fit_local, launches_of, prior_local_parameters
from runcast.jobs.local.parsing import parse_local_jobs
from runcast.step.costs.local.parameters import default_local_parameters
from runcast.step.pricing import price

PRIOR = prior_local_parameters()
MACHINES = ("rtx-3060", "rtx-4090", "rtx-2080-ti", "rtx-5070", "rtx-3090")


def seconds(job, parameters):
    return price(replace(job, local_parameters=parameters)).seconds("decode")


def runs_of(truth, origin, on, slowdown=1.0):
    for model in ("llama-3.2-1b", "llama-3.1-8b", "qwen3-14b"):
        for job in parse_local_jobs(model, on, {"engine": "llama.cpp"}):
            launches = launches_of(replace(job, local_parameters=PRIOR), "decode")
            yield LocalRun(launches, slowdown * seconds(job, truth), origin, job.device.name, (model,))


def test_a_cause_that_all_tables_share_is_found_and_one_tables_own_is_left_out():
    truth = replace(PRIOR, values=PRIOR.values | {"bandwidth_efficiency": 0.7})
    runs = [run for number, on in enumerate(MACHINES) for run in runs_of(truth, f"table {number}", on)]
    fitted = fit_local([*runs, *runs_of(truth, "throttled", "rtx-4070", slowdown=2)])
    (unseen,) = parse_local_jobs("mistral-7b", "rtx-4080", {"engine": "llama.cpp"})
    assert seconds(unseen, PRIOR) < 0.87 * seconds(unseen, truth)
    assert seconds(unseen, fitted) == pytest.approx(seconds(unseen, truth), rel=0.08)


def test_the_shipped_numbers_are_those_of_the_priors_and_name_no_table_or_machine():
    shipped = default_local_parameters()
    assert shipped.values.keys() == PRIOR.values.keys()
    assert not [key for key in shipped.factors if "origin=" in key or "machine=" in key]
    assert all(low < 1 < high for low, high in shipped.intervals.values())
    assert len(shipped.intervals) == 12

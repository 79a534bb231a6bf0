from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import runcast
from runcast.step.costs.datasheet.parameters import shipped_parameters


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return lambda name: import_module(f"accuracy_suite.{name}")


def test_the_tables_give_the_published_rows_and_each_model_has_one_fold(suite, shared_data):
    cases = suite("cases").read_cases(shared_data / "gpu")
    rows = Counter(case.table for case in cases)
    assert [rows[table] for table in ("neusight nvidia", "neusight amd", "pipeweave", "energaizer")] == [
        38,
        43,
        24,
        503,
    ]
    anomalous = Counter(case.table for case in cases if case.anomalous)
    assert anomalous == {"neusight amd": 4, "energaizer": 13, "pipeweave": 4, "pipeweave as vllm": 4}
    assert len({(case.label.split()[0], case.fold) for case in cases}) == len({case.label.split()[0] for case in cases})
    published = [abs(case.published_seconds / case.seconds - 1) for case in cases if case.table == "neusight nvidia"]
    assert sum(published) / 38 == pytest.approx(0.098, abs=0.001)


def test_the_shipped_model_still_matches_rows_that_it_was_fitted_on(suite, shared_data, tmp_path):
    """No accuracy figure: this notices a change to tracing or lowering that calls for a new fit."""
    wanted = ("bert_large inference 8x512", "darknet21 256px")
    cases = [case for case in suite("cases").read_cases(shared_data / "gpu") if case.label.startswith(wanted)]
    assert not suite("profiles").trace_missing(tmp_path, cases)
    errors = []
    for case in cases:
        profile = suite("profiles").profile_of(tmp_path, case.workload, case.batch)
        errors.append(abs(runcast.predict(profile, on=case.device, engine=case.engine).seconds / case.seconds - 1))
    assert len(errors) > 15
    assert sum(errors) / len(errors) < 0.1


def test_an_engines_rows_are_scored_as_users_get_them(suite, shared_data, tmp_path):
    cases = suite("cases").read_cases(shared_data / "gpu")
    case = next(case for case in cases if case.table == "pipeweave")
    assert not suite("profiles").trace_missing(tmp_path, [case])
    shipped = shipped_parameters()
    fits = suite("fits").Fits(shipped, {case.fold: shipped}, {})
    (outcome,) = suite("outcomes").predict_all(suite("fits").prepare([case], tmp_path, 1), fits, tmp_path)
    profile = suite("profiles").profile_of(tmp_path, case.workload, case.batch)
    assert outcome.seconds == pytest.approx(
        runcast.predict(profile, on=case.device, engine="sglang", tp=case.tp).seconds
    )

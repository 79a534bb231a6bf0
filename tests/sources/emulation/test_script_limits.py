"""Limits and saved runs, as continuous integration uses them."""

import json

import pytest

import runcast
from runcast.base.errors import RuncastError

JOB = "from head import *\nimport sys\nfor step in range(1000):\n    train(int(sys.argv[1]))\n"


@pytest.fixture
def job(project):
    (project / "job.py").write_text(JOB)


def test_limits_are_judged_by_the_slow_end_and_not_fitting_fails_only_on_request(job):
    plain = runcast.run("job.py", [2**17], on="a10g", prices={"a10g": 2})
    slower = plain.high_seconds / plain.seconds
    figures = {
        "max_latency_seconds": plain.high_seconds,
        "max_memory_bytes": plain.peak_memory_bytes,
        "max_job_seconds": 1000 * plain.high_seconds,
        "max_job_cost": plain.job_cost * slower,
    }

    def check(factor, **more):
        limits = {name: factor * figure for name, figure in figures.items()}
        return runcast.run("job.py", [2**17], on="a10g", prices={"a10g": 2}, **limits, **more).check

    assert (plain.fits, plain.check) == (False, None)
    assert check(1.01).passed
    missed = " ".join(check(0.99, must_fit=True).missed)
    assert all(word in missed for word in ("latency limit", "memory limit", "deadline", "budget", "does not fit"))


def test_a_limit_that_cannot_be_checked_exits_with_2(project, cli):
    (project / "job.py").write_text("""
from head import *
import time
start = time.time()
while True:
    train()
    if time.time() - start > 3600:
        evaluate(2**20)
""")
    result = cli("run", "--json", "--on", "a10g", "--must-fit", "--budget", "5", "--max-memory", "20GB", "job.py")
    (found,) = json.loads(result.stdout)
    assert (result.status, found["fits"], found["check"]["passed"], found["check"]["missed"]) == (2, None, False, [])
    reasons = " ".join(found["check"]["unchecked"])
    assert all(words in reasons for words in ("job's length", "a price", "fits is unknown", "may pass the limit"))


def test_a_run_is_compared_with_its_saved_profile_or_its_json(job, project, cli):
    (project / "old.json").write_text(cli("run", "--json", "-o", "old.profile.json", "job.py", "4096").stdout)
    assert runcast.run("job.py", [4096], on="h100-sxm", against="old.json").check.passed
    assert runcast.run("job.py", [4096], on="l4", against=project / "old.profile.json").check.passed
    slower = cli("run", "--against", "old.profile.json", "--max-increase", "5%", "job.py", "8192")
    assert slower.status == 1
    assert "Failed on h100-sxm: step time, job time, peak memory grew" in slower.stdout
    assert runcast.run("job.py", [8192], on="h100-sxm", against="old.json", max_increase=1.5).check.passed


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ([], "is no saved run"),
        ({"macs": 1}, "is no saved run"),
        ([{"device": "t4", "seconds": 1, "peak_memory_bytes": 1}], "no figures for l4, only for t4"),
        ([{"device": "l4", "seconds": "1 s", "peak_memory_bytes": 1}], "seconds of l4 in old.json must be a number"),
    ],
)
def test_a_bad_saved_run_is_refused_before_the_script_runs(project, saved, message):
    (project / "job.py").write_text("raise SystemExit('it ran')")
    (project / "old.json").write_text(json.dumps(saved))
    with pytest.raises(RuncastError, match=message):
        runcast.run("job.py", on="l4", against="old.json")

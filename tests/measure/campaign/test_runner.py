import signal
import subprocess
import sys

import psutil
import pytest

from runcast.base.errors import RuncastError
from runcast.hardware.host import describe_host
from runcast.measure.campaign.journal import open_journal, read_outcomes
from runcast.measure.campaign.local import share_out
from runcast.measure.campaign.runner import run_campaign
from runcast.measure.campaign.worker import WorkerSpec


def test_outcomes_come_back_once_each_in_task_order_with_their_host(act, tmp_path):
    tasks = [(f"t{n}", {"n": n}) for n in (*range(30), 3, 29)]
    run_campaign(act, iter(tasks), tmp_path / "j", label="test", workers=2)
    outcomes = list(read_outcomes(tmp_path / "j"))
    assert [(o.key, o.value) for o in outcomes] == [(f"t{n}", n * n) for n in range(30)]
    assert {o.host["hardware_id"] for o in outcomes} == {describe_host().hardware_id}


def test_each_kind_of_failure_is_recorded_and_the_run_goes_on(act, tmp_path):
    tasks = [(do, {"do": do, "n": 3}) for do in ("raise", "allocate", "crash", "hang", "fine")]
    run_campaign(act, tasks, tmp_path / "j", label="test", workers=1, timeout_seconds=2)
    outcomes = {o.key: o for o in read_outcomes(tmp_path / "j")}
    assert [o.failure for o in outcomes.values()] == ["error", "out of memory", "crashed", "timed out", None]
    assert "no such thing" in outcomes["raise"].detail
    assert "signal 9" in outcomes["crash"].detail
    assert outcomes["fine"].value == 9


def test_workers_get_the_thread_count_and_end_with_the_run(act, tmp_path):
    run_campaign(act, [("a", {"do": "describe"})], tmp_path / "j", label="test", threads=3)
    (outcome,) = read_outcomes(tmp_path / "j")
    assert outcome.value["threads"] == "3"
    assert not psutil.pid_exists(outcome.value["pid"])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resuming_loses_and_repeats_no_finished_task(act, tmp_path, until, stop):
    log, gate, journal = tmp_path / "log", tmp_path / "gate", tmp_path / "j"
    tasks = [(str(n), {"n": n, "log": str(log), **({"gate": str(gate)} if n == 5 else {})}) for n in range(10)]
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from runcast.measure.campaign.runner import run_campaign\n"
        f"run_campaign({act!r}, {tasks!r}, {str(journal)!r}, label='test', workers=1)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as run:
        until(lambda: log.exists() and "5" in log.read_text())
        (worker,) = psutil.Process(run.pid).children()
        run.send_signal(stop)
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    gate.touch()

    assert run_campaign(act, tasks, journal, label="test", workers=1) == 5
    assert [o.value for o in read_outcomes(journal)] == [n * n for n in range(10)]
    assert log.read_text().split() == list("01234556789")  # only the task that was cut short ran again


def test_a_script_with_no_main_guard_runs_once_and_its_folder_shadows_no_library(act, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "json.py").write_text("raise SystemExit('imported from the current folder')")
    (tmp_path / "script.py").write_text(
        "from runcast.measure.campaign.runner import run_campaign\n"
        "print('ran', file=open('runs', 'a'), flush=True)\n"
        f"run_campaign({act!r}, [('a', {{'n': 3}})], 'j', label='test', workers=1)"
    )
    subprocess.run([sys.executable, tmp_path / "script.py"], cwd=folder, check=True)
    assert (folder / "runs").read_text() == "ran\n"
    assert [o.value for o in read_outcomes(folder / "j")] == [9]


def test_a_journal_of_other_settings_is_refused_and_kept(act, tmp_path):
    run_campaign(act, [("a", {"n": 2})], tmp_path / "j", label="test", identity="one thread")
    with pytest.raises(RuncastError, match="other inputs or settings"):
        run_campaign(act, [("a", {"n": 3})], tmp_path / "j", label="test", identity="two threads")
    assert [o.value for o in read_outcomes(tmp_path / "j")] == [4]


def test_two_runs_cannot_share_a_journal(act, tmp_path):
    with open_journal(tmp_path / "j", ""), pytest.raises(RuncastError, match="another run"):
        run_campaign(act, [("a", {"n": 2})], tmp_path / "j", label="test")


def test_a_file_that_is_no_journal_is_left_alone(act, tmp_path):
    (tmp_path / "j").write_text("my notes\n" * 100)
    with pytest.raises(RuncastError, match="not a database"):
        run_campaign(act, [("a", {"n": 2})], tmp_path / "j", label="test")
    assert (tmp_path / "j").read_text() == "my notes\n" * 100


def test_a_function_that_cannot_load_stops_the_run_rather_than_failing_every_task(tmp_path):
    with pytest.raises(RuncastError, match="No module named 'absent_module'"):
        run_campaign("absent_module:f", [("a", 1)], tmp_path / "j", label="test")
    assert list(read_outcomes(tmp_path / "j")) == []


def test_workers_get_cores_or_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr("runcast.measure.campaign.local.physical_cores", lambda: [0, 2, 4, 6])
    monkeypatch.setattr("runcast.measure.campaign.local.usable_cores", lambda: list(range(8)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    spec = WorkerSpec("m:f", 1.0)
    assert [s.cores for s in share_out(spec, workers=None, threads=2, gpus=0)] == [(0, 2), (4, 6)]
    on_gpus = share_out(spec, workers=None, threads=1, gpus=2)
    assert [s.environment["CUDA_VISIBLE_DEVICES"] for s in on_gpus] == ["3", "5"]

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import LocalCluster

from runcast.base.errors import RuncastError
from runcast.measure.campaign import dask_workers
from runcast.measure.campaign.journal import read_outcomes
from runcast.measure.campaign.runner import run_campaign


@pytest.fixture
def scheduler():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tcp://") as started:
        yield started


def test_a_worker_killed_midway_loses_nothing(act, tmp_path, scheduler, until):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--host", "127.0.0.1"]
    command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--local-directory", str(tmp_path)]
    workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    log, gate = tmp_path / "log", tmp_path / "gate"
    log.touch()
    tasks = [(str(n), {"n": n, "log": str(log), **({"gate": str(gate)} if n >= 20 else {})}) for n in range(30)]
    tasks.append(("crash", {"do": "crash"}))
    try:
        until(lambda: len(scheduler.scheduler.workers) == 2)
        with ThreadPoolExecutor() as pool:
            address = scheduler.scheduler_address
            run = pool.submit(run_campaign, act, tasks, tmp_path / "j", label="test", scheduler=address)
            until(lambda: run.done() or sum(int(n) >= 20 for n in log.read_text().split()) == 2)  # both are mid-task
            workers[0].kill()
            gate.touch()
            run.result()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    *squares, crash = read_outcomes(tmp_path / "j")
    assert [o.value for o in squares] == [n * n for n in range(30)]
    assert crash.failure == "crashed"
    assert all(o.host["hardware_id"] for o in squares)
    assert len({o.worker for o in squares}) == 2


def test_tasks_run_under_a_nanny_whose_worker_is_a_daemonic_process(act, tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **settings) as cluster:
        run_campaign(act, [("a", {"n": 3})], tmp_path / "j", label="test", scheduler=cluster.scheduler_address)
    assert [o.value for o in read_outcomes(tmp_path / "j")] == [9]


def test_an_unreachable_scheduler_is_refused_before_any_work(act, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_workers, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(RuncastError, match="cannot reach a Dask scheduler"):
            run_campaign(act, [("a", {"n": 1})], tmp_path / "j", label="test", scheduler=address)
    assert not (tmp_path / "j").exists()


def test_a_scheduler_without_workers_says_how_to_add_some(act, tmp_path, scheduler, monkeypatch):
    monkeypatch.setattr(dask_workers, "WORKER_WAIT_SECONDS", 0.2)
    with pytest.raises(RuncastError, match="has no workers"):
        run_campaign(act, [("a", {"n": 1})], tmp_path / "j", label="test", scheduler=scheduler.scheduler_address)

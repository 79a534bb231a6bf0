import json
import subprocess
import sys


def test_plan_in_forks_is_the_plan_of_one_process(cli):
    question = ["plan", "llama-3.2-1b", "--rate", "30", "--max-first-token", "1s", "--on", "l4,t4,a10g,l40s", "--json"]
    forked = subprocess.run([sys.executable, "-m", "runcast", *question], capture_output=True, text=True, check=True)
    assert json.loads(forked.stdout) == json.loads(cli(*question).stdout)


def test_results_come_in_order_from_other_processes_and_keep_what_is_shared():
    code = """
import os
from runcast.base import forking
os.sched_getaffinity = lambda pid: {0, 1}
forking.allowed.set(True)
shared = lambda: "cannot be pickled"
with forking.results_of(lambda item: (item * 2, os.getpid(), shared), range(6), shared=[shared]) as results:
    doubled, pids, objects = zip(*results)
assert doubled == (0, 2, 4, 6, 8, 10) and os.getpid() not in pids and set(objects) == {shared}
"""
    subprocess.run([sys.executable, "-c", code], check=True)

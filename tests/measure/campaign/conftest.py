import textwrap

import pytest

TASKS = """
import os, signal, time
from pathlib import Path

def act(payload):
    if "log" in payload:
        with open(payload["log"], "a") as log:
            print(payload["n"], file=log)
    while "gate" in payload and not Path(payload["gate"]).exists():
        time.sleep(0.02)
    print("chatter on stdout")
    action = payload.get("do")
    if action == "raise":
        raise KeyError("no such thing")
    if action == "allocate":
        bytearray(2**60)
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "hang":
        time.sleep(3600)
    if action == "describe":
        return {"threads": os.environ["OMP_NUM_THREADS"], "pid": os.getpid()}
    return payload["n"] ** 2
"""


@pytest.fixture
def act(tmp_path, monkeypatch):
    """The name of a task function that worker processes can import."""
    (tmp_path / "campaign_tasks.py").write_text(textwrap.dedent(TASKS))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return "campaign_tasks:act"


@pytest.fixture
def until():
    import time

    def wait(condition):
        for _ in range(6000):
            if condition():
                return
            time.sleep(0.02)
        pytest.fail("the awaited condition never came true")

    return wait

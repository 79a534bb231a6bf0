import json
import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "share_a_calibration.sh"


def test_a_calibration_predicts_its_machine_from_another_home(tmp_path, runcast_home):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["sh", SCRIPT, "alexnet", "--threads", "1", "--time", "10s"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"single operators +\d+ +[\d.]+%", done.stdout)
    assert re.search(r"^build-server +yes +[\d.]+ [MG]iB +[\d.]+ m?s", done.stdout, re.MULTILINE)
    assert "ran out" in done.stderr

    shared = (tmp_path / "build-server.json").read_text()
    assert json.loads(shared) == json.loads((runcast_home / "devices" / "build-server.json").read_text())
    assert str(tmp_path) not in shared
    assert list((runcast_home / "calibrations").iterdir()) == []

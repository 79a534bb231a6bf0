import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_choose_gpu_for_fine_tuning(capsys):
    runpy.run_path(str(EXAMPLES / "choose_gpu_for_fine_tuning.py"))
    output = capsys.readouterr().out
    hours = {name: float(value) for name, value in re.findall(r"([\w-]+): ([\d.]+) hours", output)}
    assert hours["l4"] > hours["a100-sxm-80gb"] > hours["h100-sxm"]
    assert "Rent " in output
    assert hours["each"] <= 2


def test_size_llm_deployment(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["sh", EXAMPLES / "size_llm_deployment.sh", "llama-3.2-1b"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The best plan" in result.stdout
    assert "a100-sxm-80gb: With no fp8 arithmetic" in result.stdout
    assert "Pareto front" in (tmp_path / "plan.html").read_text()

"""The architecture page's worked examples, run as they are printed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import runcast
from runcast.hardware.catalogue import find_device

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()


@pytest.fixture
def with_example(tmp_path):
    """with_example(file, *arguments) is the JSON of a command, with the page's one file added to its package."""

    def run(file, *arguments):
        (code,) = re.findall(rf"```python\n(# {file}\n.*?)```", PAGE, re.DOTALL)
        (tmp_path / Path(file).name).write_text(code)
        package = f"runcast.{Path(file).parent.as_posix().replace('/', '.')}"
        program = f"import {package} as p; p.__path__.append({str(tmp_path)!r}); import runcast.cli.main as m; m.main()"
        done = subprocess.run([sys.executable, "-c", program, *map(str, arguments), "--json"], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    return run


def test_a_new_runtime_is_one_file(with_example, llama, tmp_path):
    profile = llama(mode="generate", batch=2, seq=8, new_tokens=3)
    profile.save(saved := tmp_path / "profile.json")
    asked = (saved, "--on", "h100-sxm", "--engine", "plain-server")
    (predicted,) = with_example("runtimes/known/plain_server.py", "predict", *asked)
    (simulated,) = with_example("runtimes/known/plain_server.py", "simulate", *asked, "--concurrency", 2)
    plan = with_example("runtimes/known/plain_server.py", "plan", *asked, "--rate", 5)

    replayed = runcast.predict(profile, on="h100-sxm", engine="vllm")
    assert predicted["decode_step_seconds"] > 1.05 * replayed.decode_step_seconds
    assert simulated["itl_median_seconds"] == pytest.approx(predicted["decode_step_seconds"], rel=0.03)
    assert any("Too few measured runs check this engine" in note for note in simulated["notes"])
    assert (plan["best"]["engine"], plan["best"]["command"]) == ("plain-server", None)


def test_a_new_source_is_one_file(with_example):
    (predicted,) = with_example("sources/kinds/gemm.py", "predict", "gemm:8192,8192,8192", "--on", "h100-sxm")
    at_peak = 2 * 8192**3 / find_device("h100-sxm").flops_per_second["bf16"]
    assert at_peak < predicted["seconds"] < 2 * at_peak
    assert predicted["peak_memory_bytes"] == 3 * 2 * 8192**2


def test_every_file_that_the_page_names_exists():
    package = Path(runcast.__file__).parent
    named = set(re.findall(r"`([a-z_]+(?:/[a-z_]+)+\.py)`", PAGE))
    assert len(named) > 10
    assert [name for name in named if not any(package.glob(f"**/{name}"))] == []

"""`python=`: a script in an environment that has torch and nothing of runcast's."""

import os
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import runcast
from runcast.trace.summary import trace_of

SCRIPT = """
import importlib.util, sys
import torch
from torch.distributed.fsdp import fully_shard
assert sys.prefix == sys.argv[1], sys.prefix
assert not [name for name in ("pydantic", "rich", "scipy", "typer") if importlib.util.find_spec(name)]
torch.distributed.init_process_group("nccl")
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
"""


def environment(folder):
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/python*/site-packages"))


def link_distribution(name, site_packages):
    """With all that it requires."""
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (site_packages / top).exists():
            (site_packages / top).symlink_to(found.locate_file(top))
    for needed in map(Requirement, found.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            link_distribution(needed.name, site_packages)


@pytest.fixture
def only_torch(tmp_path):
    """CI also names an environment of old releases."""
    if named := os.environ.get("RUNCAST_TEST_PYTHON"):
        return Path(named)
    link_distribution("torch", environment(tmp_path / "env"))
    return tmp_path / "env/bin/python"


def test_a_command_trains_in_an_environment_without_runcast(project, only_torch):
    assert subprocess.run([only_torch, "-c", "import runcast"], capture_output=True).returncode == 1
    (project / "job.py").write_text(SCRIPT)
    (project / "go.sh").write_text(f"PYTHONPATH=. torchrun --nproc_per_node 4 job.py {only_torch.parents[1]}")
    ran = runcast.run("bash", ["go.sh"], on="h100-sxm", python=only_torch)
    layout = trace_of(ran.profile).loop.layout
    assert (ran.profile.params, ran.total_steps, layout.dp, layout.shard) == (64 * 64, 100, 4, "fsdp")


def test_a_console_script_and_the_environments_own_start_up_code_are_found_there(project, tmp_path):
    site_packages = environment(tmp_path / "env")
    (site_packages / "torch").mkdir()
    (site_packages / "torch/__init__.py").write_text("__version__ = '2.9.0'")
    (site_packages / "sitecustomize.py").write_text("import builtins; builtins.STATUS = 7")
    (tmp_path / "env/bin/trainer").write_text("#!/bin/sh\npython -c 'exit(STATUS)'")
    (tmp_path / "env/bin/trainer").chmod(0o755)
    with pytest.raises(runcast.RuncastError, match="exited with status 7"):
        runcast.run("trainer", on="t4", python=tmp_path / "env")
    assert sorted(each.name for each in site_packages.glob("*.pth")) == []


@pytest.mark.parametrize(
    ("python", "torch", "message"),
    [
        ("missing/python", None, "missing/python, which is no program"),
        ("/bin/true", None, "does not answer as a Python does"),
        ("env", None, "env has no torch"),
        ("env/bin/python", "2.4.1+cu121", r"has torch 2\.4\. A script needs 2\.9 or newer"),
        (3, None, "python must be a path"),
    ],
)
def test_an_environment_that_cannot_run_a_script_is_refused(project, python, torch, message):
    site_packages = environment(project / "env")
    if torch:
        (site_packages / "torch").mkdir()
        (site_packages / "torch/__init__.py").touch()
        (site_packages / "torch/version.py").write_text(f"__version__ = '{torch}'")
    with pytest.raises(runcast.RuncastError, match=message):
        runcast.run("train.py", on="t4", python=python)

import shutil
from pathlib import Path
from textwrap import dedent

import pytest

import runcast


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with a copy of the scripts."""
    folder = shutil.copytree(Path(__file__).with_name("scripts"), tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run_loop(project):
    """Runs these lines as a script, with all the names of head.py."""

    def run(lines, on="a10g", **options):
        (project / "job.py").write_text(f"from head import *{dedent(lines)}")
        return runcast.run("job.py", on=on, **options)

    return run

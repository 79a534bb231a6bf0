import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    """example("name.py", *arguments) runs that file of examples/ in this process, and gives its variables."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))

    return run

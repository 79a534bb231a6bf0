"""Prints, as constraints for pip, the oldest minor release of each requirement in pyproject.toml."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, _, oldest = requirement.partition(">=")
    major, minor, *_ = [*oldest.split("."), "0"]
    print(f"{name}=={major}.{minor}.*")

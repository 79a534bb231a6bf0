"""Whole packages that are replaced, whether they are installed or not."""

import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from runcast.sources.emulation.user_code import UserCode, frames, module_of


class StandInPackage(NamedTuple):
    fill: Callable[[ModuleType], None]  # is given the empty package, and each of its modules
    # If it is not installed, only the user's own code finds it, and libraries go on without it. With a version, it
    # passes for installed everywhere.
    version: str | None = None


class _Release(Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)


class _Finder(DistributionFinder):
    def __init__(self, code: UserCode, packages: dict[str, StandInPackage]) -> None:
        self._code, self._packages = code, packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = self._packages.get(name.partition(".")[0])
        if package is None:
            return None
        if "." not in name and not package.version and not is_installed(name) and not is_asked_by(self._code):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._packages[module.__name__.partition(".")[0]].fill(module)

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        name = getattr(context, "name", None) or ""
        if (package := self._packages.get(name)) and package.version and not is_installed(name):
            yield _Release(name, package.version)


def replace_packages(code: UserCode, packages: dict[str, StandInPackage]) -> None:
    sys.meta_path.insert(0, _Finder(code, packages))


def is_installed(package: str) -> bool:
    """A folder of that name with no `__init__.py`, such as one of logs or configs, is no package."""
    return getattr(PathFinder.find_spec(package), "origin", None) is not None


def is_asked_by(code: UserCode) -> bool:
    """Whether the user's own code is importing a package, or asking whether it is there."""
    return bool(code.name_of(asking_frame().f_code.co_filename))


def asking_frame() -> FrameType:
    machinery = ("importlib", "_frozen_importlib", "runcast.")
    return next(frame for frame in frames() if not module_of(frame).startswith(machinery))

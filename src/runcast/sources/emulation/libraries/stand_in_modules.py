"""Whole packages that are replaced: experiment loggers, which must not report a made-up run, and flash-attn."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from runcast.sources.emulation.libraries import flash_attention
from runcast.sources.emulation.patching import Inert, assign
from runcast.sources.emulation.user_code import UserCode, frames

LOGGERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "swanlab", "trackio", "dvclive", "codecarbon")


class _Settings(dict[str, Any]):
    """Scripts read their settings back from `wandb.config`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def update(self, values: Any = None, *args: Any, **options: Any) -> None:  # type: ignore[override]
        super().update(values if hasattr(values, "keys") else getattr(values, "__dict__", {}))


def _fill_logger(module: ModuleType) -> None:
    run, settings = Inert(), _Settings()

    def init(*args: Any, config: Any = None, **kwargs: Any) -> Any:
        settings.update(config)
        return run

    assign(run, config=settings, id="disabled", name="disabled", dir=".")
    assign(module, __getattr__=Inert().__getattr__, __version__="99.0.0")
    if "." not in module.__name__:
        assign(module, init=init, config=settings)


class _Finder:
    """A package that is not installed is offered to the user's own code only. Libraries go on without it."""

    def __init__(self, code: UserCode, fillers: Mapping[str, Callable[..., None]]) -> None:
        self._code, self._fillers = code, fillers

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._fillers:
            return None
        if "." not in name and getattr(PathFinder.find_spec(name), "origin", None) is None:
            files = (frame.f_code.co_filename for frame in frames())
            importer = next(file for file in files if file != __file__ and "importlib" not in file)
            if not self._code.name_of(importer):
                return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._fillers[module.__name__.partition(".")[0]](module)


def replace_packages(code: UserCode, refuse: Callable[[str], Any]) -> None:
    def fill_flash(module: ModuleType) -> None:
        flash_attention.fill(module, refuse)

    fillers = dict.fromkeys(LOGGERS, _fill_logger) | dict.fromkeys(("flash_attn", "flash_attn_interface"), fill_flash)
    sys.meta_path.insert(0, _Finder(code, fillers))

"""Experiment loggers, which must not report a made-up run."""

from types import ModuleType
from typing import Any

from runcast.sources.emulation.patching import Inert, assign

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


def fill_logger(module: ModuleType) -> None:
    run, settings = Inert(), _Settings()

    def init(*args: Any, config: Any = None, **kwargs: Any) -> Any:
        settings.update(config)
        return run

    assign(run, config=settings, id="disabled", name="disabled", dir=".")
    assign(module, __getattr__=Inert().__getattr__, __version__="99.0.0")
    if "." not in module.__name__:
        assign(module, init=init, config=settings)

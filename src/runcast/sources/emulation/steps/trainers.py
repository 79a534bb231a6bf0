"""What a library's trainer knows of the job, and asking it to evaluate and stop."""

import re
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

from runcast.sources.emulation.ahead.iterators import length_of
from runcast.sources.emulation.user_code import UserCode, frames, module_of, running_modules, variables_of

UNFREEZES = re.compile(r"unfreez|requires_grad", re.IGNORECASE)

# A framework's name among those of `predict`, by a module or package that is running during its steps.
_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "composer.trainer": "composer",
    "nemo_automodel.recipes": "automodel",
    "megatron.training": "megatron",
}
# The loops of these lie in the file that is run. They show in what it imports to read its settings.
_FRAMEWORKS_BY_IMPORT = {
    **dict.fromkeys(("torchtitan.config", "torchtitan.config_manager"), "torchtitan"),
    "torchtune.recipe_interfaces": "torchtune",
}
_PLAIN_TRAINING = ("torch", "runcast", "accelerate")
# What frameworks' own `self` knows.
_TRAINERS = (
    "state.max_steps",
    "trainer.estimated_stepping_batches",
    "config.training.steps",
    "job_config.training.steps",
)
_NAMES = (
    *("max_train_steps", "max_iters", "max_steps", "num_training_steps", "total_steps", "train_steps"),
    *("num_train_steps", "num_iterations", "num_iters", "total_iters", "max_iter"),
)
_EVALUATION_LOADERS = ("val_loader", "test_loader")
_SETTINGS = ("args", "config", "cfg", "opt", "hparams", "training_args")


class StepCount(NamedTuple):
    steps: int
    source: str


class Epochs(NamedTuple):
    batches: int  # in all of them
    evaluates: bool


class RunningTrainer(NamedTuple):
    owner: Any
    path: str  # from the owner to its steps
    steps: int

    @property
    def length(self) -> StepCount:
        return StepCount(self.steps, f"the trainer's {self.path.removeprefix('trainer.')}")

    @property
    def can_stop(self) -> bool:
        return self._control is not None or self._lightning is not None

    @property
    def evaluates(self) -> bool:
        if self._lightning is not None:
            return bool(self._lightning.enable_validation)
        has_data = _follow(self.owner, "eval_dataset") is not None
        return has_data and _follow(self.owner, "args.eval_strategy") not in (None, "no")

    @property
    def may_unfreeze(self) -> bool:
        callbacks = _follow(self.owner, "trainer.callbacks") or _follow(self.owner, "callback_handler.callbacks")
        owners = (*(callbacks or ()), _follow(self.owner, "trainer.lightning_module"))
        hooks = (hook for each in owners for name, hook in vars(type(each)).items() if name.startswith("on_"))
        words = [word for hook in hooks for word in _follow(hook, "__code__.co_names") or ()]
        kinds = [kind.__name__ for each in callbacks or () for kind in type(each).__mro__]
        return any(map(UNFREEZES.search, (*words, *kinds))) or any("Finetuning" in kind for kind in kinds)

    def stop(self) -> None:
        """Asks the trainer to stop after this step, and after an evaluation if it has one."""
        if self._lightning is not None:
            self._lightning.should_stop, self._lightning.check_val_every_n_epoch = True, 1
            self._lightning.fit_loop.min_epochs = self._lightning.fit_loop.epoch_loop.min_steps = None
        else:
            self._control.should_training_stop = True  # which ends the epoch
            self._control.should_evaluate = self.evaluates and self.owner.args.eval_strategy == "steps"

    @property
    def _control(self) -> Any:
        """The `TrainerControl` of transformers' trainer, or None for any other."""
        return _follow(self.owner, "control") if self.path == "state.max_steps" else None

    @property
    def _lightning(self) -> Any:
        return self.owner.trainer if self.path.startswith("trainer.") else None


def running_framework() -> str:
    """The framework whose training loop the script is in. Call it from inside a step."""
    packages = (".".join(module.split(".")[:2]) for module in running_modules())
    running = (_FRAMEWORKS[package] for package in packages if package in _FRAMEWORKS)
    imported = (name for module, name in _FRAMEWORKS_BY_IMPORT.items() if module in sys.modules)
    return next(chain(running, imported), "pytorch")


def running_library(code: UserCode) -> str:
    """The innermost library that is running, other than torch and its like. Call it from inside a step."""
    packages = (module_of(frame).partition(".")[0] for frame in frames() if not code.name_of(frame.f_code.co_filename))
    return next((each for each in packages if each not in (*_PLAIN_TRAINING, *sys.stdlib_module_names, "__main__")), "")


def running_trainer() -> RunningTrainer | None:
    return next(_trainers(), None)


def running_epochs() -> Epochs | None:
    """Of a trainer that counts no steps, such as that of ultralytics."""
    for owner in _owners():
        epochs, batches = _count(_follow(owner, "epochs")), length_of(_follow(owner, "train_loader"), None)
        if epochs and batches:
            return Epochs(epochs * batches, any(_follow(owner, name) is not None for name in _EVALUATION_LOADERS))
    return None


def _owners() -> Iterator[Any]:
    """The objects whose methods are running, where they may be trainers."""
    for frame in frames():
        may_be_one = "train" in frame.f_code.co_filename.lower() or "lightning" in module_of(frame)
        if may_be_one and (owner := variables_of(frame).get("self")) is not None:
            yield owner


def _trainers() -> Iterator[RunningTrainer]:
    for owner in _owners():
        for path in _TRAINERS:
            if steps := _count(_follow(owner, path)):
                yield RunningTrainer(owner, path, steps)


def length_in_settings(code: UserCode) -> StepCount | None:
    """The job's steps as the script's settings name them, for steps that run in a loop of some other library."""
    return next((found for frame in code.frames() for found in _settings(frame)), None)


def _settings(frame: FrameType) -> Iterator[StepCount]:
    scope = {**frame.f_globals, **variables_of(frame)}
    for path in (f"{holder}.{name}".lstrip(".") for name in _NAMES for holder in ("", *_SETTINGS)):
        if steps := _count(_follow(scope, path)):
            yield StepCount(steps, f"the script's {path}")


def _follow(value: Any, path: str) -> Any:
    try:
        for name in path.split("."):
            value = value[name] if isinstance(value, Mapping) else getattr(value, name)
    except Exception:  # a property may fail in any way
        return None
    return value


def _count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 1 <= value < 1e15 else None

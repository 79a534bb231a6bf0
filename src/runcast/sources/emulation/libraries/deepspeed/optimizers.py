"""DeepSpeed's optimizers and schedules. Each optimizer is the one of torch's that keeps the same state."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfig, DeepSpeedConfigError
from runcast.sources.emulation.patching import Inert

SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


class _TwoMoments(torch.optim.AdamW):
    def __init__(self, params: Any = None, lr: float = 1e-3, *args: Any, **settings: Any) -> None:
        super().__init__(settings.get("model_params", params), lr=lr)


class _OneMoment(torch.optim.SGD):
    def __init__(self, params: Any = None, lr: float = 1e-3, *args: Any, **settings: Any) -> None:
        super().__init__(settings.get("model_params", params), lr=lr, momentum=0.9)


class FusedAdam(_TwoMoments):
    """Its step is one kernel, also where the script calls it without the engine."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for group in (self.defaults, *self.param_groups):
            group["fused"] = True


OPTIMIZER_CLASSES: dict[str, type[torch.optim.Optimizer]] = {
    "FusedAdam": FusedAdam,
    **{name: type(name, (_TwoMoments,), {}) for name in ("DeepSpeedCPUAdam", "FusedLamb")},
    **{name: type(name, (_OneMoment,), {}) for name in ("FusedLion", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad")},
}
_BY_TYPE = {
    **{"adam": "FusedAdam", "adamw": "FusedAdam", "lamb": "FusedLamb"},
    **{"lion": "FusedLion", "adagrad": "DeepSpeedCPUAdagrad"},
}


class DeepSpeedOptimizer:
    """What the engine wraps round the script's optimizer. No gradient overflows."""

    overflow = False
    cur_scale = loss_scale = 1.0
    parameter_offload = loss_scaler = Inert()

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    def step(self, closure: Any = None) -> None:
        self.optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        return None


class _Schedule:
    """The learning rate changes no cost, so it stays where it is."""

    def __init__(self, optimizer: Any, *args: Any, **settings: Any) -> None:
        self.optimizer, self.last_batch_iteration = optimizer, -1

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration += 1

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


SCHEDULE_CLASSES = {name: type(name, (_Schedule,), {}) for name in SCHEDULES}


def configured_optimizer(
    config: DeepSpeedConfig, parameters: Any, refuse: Callable[[str], NoReturn]
) -> torch.optim.Optimizer | None:
    if (name := config.get("optimizer.type")) is None:
        return None
    if own := _BY_TYPE.get(str(name).lower()):
        return OPTIMIZER_CLASSES[own](parameters, **_parameters_of(config, "optimizer"))
    if name == "Muon" or not hasattr(torch.optim, name):  # DeepSpeed's Muon is not torch's
        refuse(f"DeepSpeed's optimizer {name}")
    return getattr(torch.optim, name)(parameters, **_parameters_of(config, "optimizer"))


def configured_schedule(config: DeepSpeedConfig, optimizer: torch.optim.Optimizer) -> Any:
    if (name := config.get("scheduler.type")) is None:
        return None
    kind = SCHEDULE_CLASSES.get(name) or getattr(torch.optim.lr_scheduler, name, None)
    if kind is None:
        raise DeepSpeedConfigError(f"DeepSpeed has no scheduler {name}. It has {', '.join(SCHEDULES)} and torch's.")
    return kind(optimizer, **_parameters_of(config, "scheduler"))


def _parameters_of(config: DeepSpeedConfig, section: str) -> dict[str, Any]:
    return {name: value for name, value in config.get(f"{section}.params", {}).items() if value != "auto"}

"""TorchScript, torch.export and ONNX. No graph is made under emulation, so a file only names what it stands for."""

import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from runcast.sources.emulation.patching import Inert, always, around, assign, nothing, on_import

_MARK = b"a model that runcast did not export: "


def stand_in_for_exports() -> None:
    saved: list[Any] = []

    def save(model: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        saved.append(model)
        content = _MARK + str(len(saved) - 1).encode()
        if isinstance(f, str | os.PathLike):
            Path(f).write_bytes(content)
        else:
            f.write(content)

    @around(torch.jit, "script", "trace", "trace_module")
    def compile_to_script(original: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript is switched off, so the original hands its argument back."""
        model = original(*args, **kwargs)
        if isinstance(model, nn.Module) and not hasattr(model, "save"):
            assign(type(model), save=save)  # among the model's own attributes, it would keep it from being pickled
        elif isinstance(model, FunctionType):
            assign(model, save=MethodType(save, model))
        return model

    @around(torch.jit, "load")
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        start = _start_of(f)
        return saved[int(start.removeprefix(_MARK))] if start.startswith(_MARK) else original(f, *args, **kwargs)

    def unchanged(model: Any, *args: Any, **kwargs: Any) -> Any:
        return model

    assign(torch.jit, save=save, freeze=unchanged, optimize_for_inference=unchanged)
    _stand_in_for_other_formats(save, load)


def _stand_in_for_other_formats(save: Callable[..., None], load: Callable[..., Any]) -> None:
    @on_import("torch.onnx")
    def onnx(module: Any) -> None:
        def export(model: Any, args: Any = (), f: Any = None, *more: Any, **options: Any) -> Inert:
            if f is not None:
                save(model, f)
            return Inert()

        assign(module, export=export)

    @on_import("torch.export")
    def programs(module: Any) -> None:
        def export(mod: Any, *args: Any, **options: Any) -> Inert:
            program = Inert()
            assign(program, module=always(mod))
            return program

        assign(module, export=export, save=save)
        around(module, "load")(load)

    @on_import("torch.utils.tensorboard.writer")
    def tensorboard(module: Any) -> None:
        assign(module.SummaryWriter, add_graph=nothing)


def _start_of(f: Any) -> bytes:
    size = len(_MARK) + 20
    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            return file.read(size)
    position, start = f.tell(), f.read(size)
    f.seek(position)
    return bytes(start)

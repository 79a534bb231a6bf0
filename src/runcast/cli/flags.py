"""Arguments and options that several commands share, declared once."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field
from functools import wraps
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, typed
from runcast.sources.workloads.pipeline_presets import PIPELINES
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.workload_options import Options

Command = Callable[..., None]


def _completing(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [choice for choice in choices if choice.startswith(incomplete)]

    return complete


_MODEL = typer.Argument(
    metavar="MODEL",
    help="A preset, a Hugging Face id, a config.json or its folder, a GGUF, timm:NAME, file.py:factory or a profile.",
    autocompletion=_completing(PRESETS),
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
RunnableModel = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A preset, a Hugging Face id, a config.json or its folder, timm:NAME or file.py:factory.",
        autocompletion=_completing(PRESETS),
    ),
]
Loss = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="For training: cross-entropy, mse or file.py:function. Default: the model's own."
    ),
]
Steps = Annotated[int | None, typer.Option(metavar="N", help="Of a diffusion pipeline. Default: its own.")]
Guidance = Annotated[float | None, typer.Option(metavar="X", help="Its guidance scale. 1 or less turns guidance off.")]
Images = Annotated[int | None, typer.Option(metavar="N", help="In each prompt of a vision-language model.")]

_PRESETS_HELP = "\b\n" + textwrap.fill("Presets: " + ", ".join([*PRESETS, *PIPELINES]), 76, break_on_hyphens=False)


def input_options(loss: str | None, steps: int | None, guidance: float | None, images: int | None) -> dict[str, Any]:
    """The flags that shape a model's inputs and loss, as keywords of `profile`."""
    settings = {"num_inference_steps": steps, "guidance_scale": guidance, "images": images}
    kwargs = {name: value for name, value in settings.items() if value is not None}
    return {name: value for name, value in (("loss", loss), ("kwargs", kwargs)) if value}


def declare_flags(wrapper: Command, replaced: str, flags: Mapping[str, Any]) -> None:
    """Show typer `flags`, by name and annotation, where the wrapped command has its parameter `replaced`."""
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(wrapper).parameters.values():
        if parameter.name == replaced:
            parameters += [inspect.Parameter(name, kind, default=None, annotation=flags[name]) for name in flags]
        else:
            parameters.append(parameter.replace(kind=kind))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _flag_name(field: Field[Any]) -> str:
    return field.metadata["flag"] or f"--{field.name.replace('_', '-')}"


def _parsed(field: Field[Any], text: Any) -> Any:
    if (kind := typed(field)) is None:
        return text
    flag = _flag_name(field)
    try:
        return kind.parse(text)
    except RuncastError as error:
        raise RuncastError(str(error) if flag in str(error) else f"{flag}: {error}") from None
    except ValueError:
        raise RuncastError(f'{flag} must be a {"whole " if kind.parse is int else ""}number, not "{text}".') from None


def _flag(field: Field[Any]) -> Any:
    name, kind = _flag_name(field), typed(field)
    if kind is None:  # a switch whose default is None can be turned either way
        names = name if field.default is False else f"{name}/--no-{name[2:]}"
        return Annotated[bool | None, typer.Option(names, help=field.metadata["about"], show_default=False)]
    choices = f"{', '.join(kind.choices)}." if kind.choices else ""
    default = "" if field.default is None else f"Default: {field.default}."
    about = " ".join(filter(None, (choices, field.metadata["about"], default)))
    info = typer.Option(name, metavar=kind.metavar, help=about, autocompletion=_completing(kind.choices))
    return Annotated[str | None, info]


def flags_of(parameter: str, *classes: Any, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each declared option. Its `parameter` gets those that were set, by Python name.

    Units are read here. The values are checked later, once, when they are parsed into jobs.
    """
    fields = {
        name: field
        for name, field in options_of(*classes).items()
        if name not in without and field.metadata["about"] is not None
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**values: Any) -> None:
            given = {name: value for name in fields if (value := values.pop(name)) is not None}
            options = {name: _parsed(fields[name], text) for name, text in given.items()}
            command(**values, **{parameter: options})

        declare_flags(with_options, parameter, {name: _flag(field) for name, field in fields.items()})
        return with_options

    return decorate


def workload_options(*, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """The workload's flags, as the parameter `options`."""

    def decorate(command: Command) -> Command:
        result = flags_of("options", Options, without=without)(command)
        result.__doc__ = f"{inspect.cleandoc(command.__doc__ or '')}\n\n{_PRESETS_HELP}"
        return result

    return decorate

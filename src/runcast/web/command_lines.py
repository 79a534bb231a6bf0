"""The command that gives the same answer as a page."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import Field
from typing import Any

from runcast.base.options import typed
from runcast.jobs.local.parsing import LLAMA_CPP
from runcast.web.question_fields import declared_for
from runcast.web.questions import Question
from runcast.web.web_forms import WebForm


def command_line(question: Question, form: WebForm, implied: Mapping[str, str]) -> str:
    words = ["runcast", "plan" if question.command == "local" else question.command]
    if question.model or question.config is not None:
        words.append(question.model or "config.json")
    if question.command == "local" and "engine" not in form.typed:
        words += ["--engine", LLAMA_CPP]
    if question.devices:
        words += ["--on", ",".join(device.name for device in question.devices)]
    for name, text in implied.items():
        words += [f"--{name}", text]
    declared = declared_for(question.command)
    for name, value in form.values().items():
        if name not in ("model", "config", "on"):
            words += _flag(name, value, form.typed[name], declared.get(name))
    return shlex.join(words)


def _flag(name: str, value: Any, text: str, declared: Field[Any] | None) -> Iterator[str]:
    """A value is given as it was typed, unless a form reads it more freely than a flag does, as it does "0,5"."""
    flag = (declared and declared.metadata["flag"]) or f"--{name.replace('_', '-')}"
    if value is True:
        yield flag
    elif value is False:
        if declared and declared.default is None:  # the others are off by default, and have no such flag
            yield f"--no-{flag.removeprefix('--')}"
    elif name == "price":
        yield from (flag, ",".join(f"{device}={price!r}" for device, price in value.items()))
    elif isinstance(value, float) and _is_plain_number(declared):
        yield from (flag, repr(value).removesuffix(".0"))
    else:
        yield from (flag, text)


def _is_plain_number(declared: Field[Any] | None) -> bool:
    """Whether its flag takes a number with no unit."""
    kind = typed(declared) if declared else None
    return kind is None or kind.parse is float

"""A command as a shell takes it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

Flags = dict[str, Any]  # by their names without dashes. True stands for a switch


def command_line(program: Sequence[str], flags: Flags, environment: Mapping[str, object] | None = None) -> str:
    words = [*(f"{name}={value}" for name, value in (environment or {}).items()), *program]
    for flag, value in flags.items():
        words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return shlex.join(words)

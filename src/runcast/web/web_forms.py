"""Forms: their fields, and what was typed into them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from runcast.base.errors import RuncastError

_MAX_CHARACTERS = 400


def whole(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise RuncastError(f'write a whole number in plain digits, such as 8, not "{text[:40]}".')
    return int(text)


@dataclass(frozen=True, slots=True)
class Field:
    """`kind` is "text" (its choices are suggestions), "short", "number", "select" or "area"."""

    name: str
    title: str
    kind: str = "text"
    choices: Sequence[str] = ()
    blank: str | None = "any"  # what an empty value means; None if one must be chosen
    parse: Callable[[str], Any] = str
    about: str = ""
    fold: str = ""  # the title of the folded part that it is in
    flag: str = ""  # on the command line, where that is not its name with hyphens

    @property
    def as_flag(self) -> str:
        return self.flag or f"--{self.name.replace('_', '-')}"


@dataclass(frozen=True, slots=True)
class WebForm:
    fields: Sequence[Field]
    typed: dict[str, str]  # without the empty ones
    button: str
    method: str = "get"

    def values(self) -> dict[str, Any]:
        return {field.name: _parsed(field, self.typed[field.name]) for field in self.fields if field.name in self.typed}


def form_in(
    request: Request, fields: Sequence[Field], button: str, sent: Mapping[str, str] | None = None, method: str = "get"
) -> WebForm:
    """The form as the request filled it in. From now on, a refusal of the request shows it as typed."""
    sent = request.query_params if sent is None else sent
    typed = {field.name: text for field in fields if (text := sent.get(field.name, "").strip())}
    request.state.form = form = WebForm(fields, typed, button, method)
    return form


def _parsed(field: Field, text: str) -> Any:
    try:
        if field.kind != "area" and len(text) > _MAX_CHARACTERS:
            raise RuncastError(f"over the limit of {_MAX_CHARACTERS} characters.")
        return (whole if field.kind == "number" else field.parse)(text)
    except RuncastError as error:
        raise RuncastError(str(error) if field.as_flag in str(error) else f"{field.title}: {error}") from None

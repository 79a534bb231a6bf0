"""Keeping people and their machines out of records."""

import getpass
import hashlib
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

FACTORY = re.compile(r"(.*\.py)(:[^:]*)?", re.IGNORECASE)

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]")
_PART = r"""[^\s/\\'"`,;:()\[\]<>]+"""
_HOME = re.compile(rf"(?i)(?:(?<!\w)[a-z]:)?(?:(?<![\w>])|(?<=:))[/\\]{{1,2}}(?:home|users)[/\\]{{1,2}}{_PART}")
_PATH = re.compile(rf"""(?<![^\s'"`(\[=,])(?:~|[A-Za-z]:|\\|file://)?(?:[/\\]{{1,2}}{_PART})+""")
_CREDENTIALS = re.compile(r"(?<=://)[^\s/@]{1,200}@")
_EMAIL = re.compile(r"[\w.+-]{1,64}@[A-Za-z][\w-]{0,62}(?:\.[A-Za-z][\w-]{0,62}){1,5}")
_PRIVATE_ADDRESS = re.compile(r"(?<![\w.])(?:192\.168|172\.(?:1[6-9]|2\d|3[01]))\.\d{1,3}\.\d{1,3}(?![\w.])")
_HARDWARE = ("device", "host", "versions", "title", "calibration")
# Names that countless machines share, and that are also ordinary words.
_IMPERSONAL = frozenset(("root", "user", "host", "test", "admin", "app", "runner", "ubuntu", "debian", "localhost"))


def clean(text: str) -> str:
    """One line of text, with each absolute path cut to its last part and no e-mail or home-network address."""
    text = " ".join(_CONTROL.sub("", text).split())
    if "/" in text or "\\" in text:
        text = _PATH.sub(_last_part, _HOME.sub("~", text))
    if "@" in text:
        text = _EMAIL.sub("<email>", _CREDENTIALS.sub("", text))
    return _PRIVATE_ADDRESS.sub("<address>", text)


def clean_name(name: str) -> str:
    """Names that differ stay different: one that `clean` changes gets a short hash of what it was."""
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return name if (cleaned := clean(name[:4000])) == name else f"{cleaned} #{digest}"


def _last_part(path: re.Match[str]) -> str:
    return ".../" + re.split(r"[/\\]", path[0])[-1]


def clean_data(value: Any) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {clean_name(str(key)): clean_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [clean_data(item) for item in value]
    return value


def without_own_names(text: str) -> str:
    """Takes identifying names out of text made on this machine, such as an error message or a file's name."""
    text = clean(text)
    names = {socket.gethostname(): "host", socket.gethostname().split(".")[0]: "host"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "user"
    for name, kind in names.items():
        if len(name) > 2 and name.casefold() not in _IMPERSONAL:
            text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", kind, text)
    return text


def public_name(model: str) -> str:
    """A model's name without the folders that lead to it."""
    path = Path(model).expanduser()
    if factory := FACTORY.fullmatch(model):
        return without_own_names(Path(factory[1]).name + (factory[2] or ""))
    if os.path.isfile(path / "config.json"):
        path = path / "config.json"
    if not os.path.isfile(path):
        return clean(model)
    folder = path.resolve().parent.name + "/" if path.name == "config.json" else ""
    return without_own_names(folder + path.name)


def personal_field(values: Mapping[str, Any]) -> str | None:
    """The first field of a record or device that seems to hold a path, an address, or this user's or host's name."""
    for name, value in values.items():
        # Hardware and its makers share names with hosts and users, as in "a100" or "arm".
        scrub = clean if name in _HARDWARE else without_own_names
        if any(scrub(text) != " ".join(text.split()) for text in _texts(value)):
            return name
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)

"""The one error that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class RuncastError(ValueError):
    """Bad input. The message names the cause and the way out; the command line prints it and exits with status 2."""


class NoGenerate(RuncastError):
    """The model was asked to generate, and has no generate()."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, with a leading space; empty if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = [by_folded[match] for match in get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.5)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, to quote as a cause."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 400 else text[:400] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

"""One public script, and how it is started."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PublicScript:
    title: str  # for the table
    uses: str  # for the table, as "DDP, `torch.compile`"
    repository: str  # owner/name. Its clone is CHECKOUTS/name. If empty, the command starts in an empty folder
    commit: str  # or the release of an installed package
    command: str  # as its README gives it: the words after `runcast run`'s own options, quoted as for a shell
    options: str = ""  # runcast's own, as "--gpus 8"
    folder: str = ""  # within the repository, where the command starts
    # Writes made-up data and configs. It is given that folder, in a fresh copy of the commit.
    prepare: Callable[[Path], None] | None = None
    environment: str | None = None  # for --python: CHECKOUTS/environments/NAME
    requirements: tuple[str, ...] = ()  # what that environment needs beside torch, as arguments of `pip install`
    refusal: str | None = None  # a part of the message, where a refusal is the right answer

"""Copying the small part of a project: its code, settings and logs, without its data and checkpoints."""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

_MOST_ENTRIES = 5_000
LARGEST_COPY_BYTES = 2**24
_MOST_BYTES = 2**28


def copy_folder(source: Path, target: Path) -> list[Path]:
    """Copy level by level, within the limits above. Returns what was left out, relative to `source`."""
    left_out: list[Path] = []
    pending = deque([Path()])
    entries_left, bytes_left = _MOST_ENTRIES, _MOST_BYTES
    while pending:
        folder = pending.popleft()
        names = _names_in(source / folder, most=entries_left)
        is_project = folder == Path()
        if not is_project and (names is None or _holds_tools(source / folder) or source / folder in target.parents):
            left_out.append(folder)
            continue
        if names is None:
            names = os.listdir(source)
        entries_left -= len(names)
        (target / folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            original, copy = source / folder / name, target / folder / name
            with suppress(FileNotFoundError, PermissionError):  # the script could not have opened it either
                if original.is_symlink():
                    copy.symlink_to(original.readlink())
                elif original.is_dir():
                    pending.append(folder / name)
                elif original.is_file():
                    size_bytes = original.stat().st_size
                    if entries_left >= 0 and size_bytes <= min(LARGEST_COPY_BYTES, bytes_left):
                        shutil.copy2(original, copy)
                        bytes_left -= size_bytes
                    else:
                        left_out.append(folder / name)
    return left_out


def _names_in(folder: Path, *, most: int) -> list[str] | None:
    """The names in a folder, or None if there are more than `most` or the folder cannot be listed."""
    names = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                names.append(entry.name)
                if len(names) > most:
                    return None
    except OSError:
        return None
    return names


def _holds_tools(folder: Path) -> bool:
    return folder.name == ".git" or (folder / "pyvenv.cfg").exists()

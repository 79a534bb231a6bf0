"""Removing a script's scratch folder, which both runcast and the keeper do."""

import os
import shutil
from contextlib import suppress


def remove_scratch(scratch: str) -> None:
    """Overlays and scripts leave folders that nobody may enter. No link is followed, since it leads to real files."""
    for parent, folders, _ in os.walk(scratch):
        for name in folders:
            if not os.path.islink(folder := os.path.join(parent, name)):
                with suppress(OSError):
                    os.chmod(folder, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)

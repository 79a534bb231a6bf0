"""Where runcast keeps the user's store, devices and caches."""

import os
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    """Gives runcast's own folder, which may not exist yet."""
    chosen = os.environ.get("RUNCAST_HOME")
    return Path(chosen).expanduser() if chosen else user_data_path("runcast", appauthor=False)

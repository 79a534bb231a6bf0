"""Where the store is. Nothing here imports SQLAlchemy or touches the disk to write."""

import os
from pathlib import Path

from runcast.base.files.home import home


def store_location(chosen: str | os.PathLike[str] | None = None) -> str | Path:
    """A database URL, or the path of an SQLite file."""
    location = os.fspath(chosen or os.environ.get("RUNCAST_STORE") or home() / "results.db")
    return location if "://" in location else Path(location).expanduser()


def store_exists(chosen: str | None = None) -> bool:
    location = store_location(chosen)
    return isinstance(location, str) or location.exists()


def is_personal(chosen: str | None) -> bool:
    """Whether it is where `bench` and `import` put the user's records when no store is named."""
    named = str(store_location(chosen)).removeprefix("sqlite:///")
    return not chosen or Path(named).resolve() == (home() / "results.db").resolve()

"""Checks out a measured run's script, and records it with `runcast run`."""

import io
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from .projects import PREPARERS, Row, environment, write

_SOURCE_FILES = (".py", ".toml", ".yaml", ".yml", "version.txt")


def profile_path(row: Row, cache: Path) -> Path:
    return cache / f"{row['id'].replace('/', '+')}.json.gz"


def record(row: Row, repositories: Path, cache: Path, python: Path | None) -> str | None:
    """Saves the run's profile in the cache, beside its log. Returns the error if there is one."""
    profile = profile_path(row, cache)
    with TemporaryDirectory() as name:
        folder = Path(name)
        _check_out(row, repositories / row["repo"].replace("/", "+"), folder)
        made_up = PREPARERS[row["repo"]](folder, row)
        script = "train.py" if row["script_lines"] else row["script"]
        device = row["device"] or "h200-sxm"  # the other rows' H100s have more memory than the catalogue's
        command = [sys.executable, "-P", "-m", "runcast", "run", "--on", device, "--gpus", row["gpus"]]
        command += ["--output", str(profile), "--overwrite", *(["--python", str(python)] if python else [])]
        command += [*script.split(), *shlex.split(row["arguments"]), *made_up]
        with profile.with_suffix("").with_suffix(".log").open("w+") as log:
            done = subprocess.run(command, cwd=folder, env=environment(folder, row), stdout=log, stderr=log)
            log.seek(0)
            return " ".join(log.read().rpartition("error:")[2].split())[-400:] if done.returncode else None


def _check_out(row: Row, repository: Path, folder: Path) -> None:
    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=True).stdout

    def extract(tree: str) -> None:
        paths = git("ls-tree", "-r", "--name-only", tree).decode().splitlines()
        if sources := [path for path in paths if path.endswith(_SOURCE_FILES)]:
            with tarfile.open(fileobj=io.BytesIO(git("archive", tree, *sources))) as files:
                files.extractall(folder, filter="data")

    if not row["script_lines"]:
        extract(row["commit"])
        return
    # A log that holds its own script, with any modules that it imports beside it.
    extract(f"{row['commit']}:{Path(row['script']).parent}")
    first, last = map(int, row["script_lines"].split("-"))
    lines = git("show", f"{row['commit']}:{row['script']}").split(b"\n")
    write(folder / "train.py", b"\n".join(lines[first - 1 : last]))

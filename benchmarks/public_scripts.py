"""Reruns the table of docs/public-scripts.md.

Usage: python benchmarks/public_scripts.py CHECKOUTS [WORD...]

CHECKOUTS holds a git clone of each repository under its name, and under `environments/` those that some scripts need.
A row whose clone or environment is missing says what to set up. With WORDs, only titles that have one of them run.
The status is 1 unless every row ran as its entry says.
"""

import argparse
import importlib
import json
import os
import pkgutil
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import public_suite
from public_suite.entry import PublicScript

DEVICE = "h100-sxm"


def all_scripts() -> list[PublicScript]:
    modules = (
        importlib.import_module(f"public_suite.{each.name}") for each in pkgutil.iter_modules(public_suite.__path__)
    )
    return [script for module in modules for script in getattr(module, "SCRIPTS", ())]


def rerun(script: PublicScript, checkouts: Path) -> tuple[bool, str]:
    """Whether it did what its entry says, and the table's last cell."""
    clone = checkouts / script.repository.partition("/")[2]
    options = ["--json", "--on", DEVICE, *shlex.split(script.options)]
    if script.environment:
        environment = checkouts / "environments" / script.environment
        if not environment.exists():
            return False, f"not run: make {environment}, with `pip install torch {shlex.join(script.requirements)}`"
        options += ["--python", str(environment)]
    with tempfile.TemporaryDirectory() as copy:
        if script.repository and not copy_commit(clone, script.commit, copy):
            return False, f"not run: clone {script.repository} to {clone}, with commit {script.commit}"
        folder = Path(copy, script.folder)
        if script.prepare:
            script.prepare(folder)
        command = [sys.executable, "-P", "-m", "runcast", "run", *options, *shlex.split(script.command)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return script.refusal is None, f"yes: {json.loads(done.stdout)[0]['params']:,} parameters"
    message = " ".join(done.stderr.rpartition("error: ")[2].split())
    if script.refusal and script.refusal in message:
        return True, f"refused: {script.refusal}"
    print(done.stderr[-3000:], file=sys.stderr)
    return False, f"fails: {message[-200:]}"


def copy_commit(clone: Path, commit: str, folder: str) -> bool:
    """Large files that a partial clone lacks are left out."""
    git = ["git", "-C", clone, f"--work-tree={folder}"]
    own_index = os.environ | {"GIT_INDEX_FILE": f"{folder}/.index"}
    if subprocess.run([*git, "read-tree", commit], env=own_index, capture_output=True).returncode:
        return False
    subprocess.run([*git, "checkout-index", "--all"], env=own_index, capture_output=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("words", nargs="*")
    given = parser.parse_args()
    chosen = [each for each in all_scripts() if any(word.lower() in each.title.lower() for word in given.words or [""])]
    if not chosen:
        parser.error("no title has any of these words")
    print("| Script | At | With | Runs |\n|---|---|---|---|")
    successes = []
    for script in chosen:
        succeeded, result = rerun(script, given.checkouts.resolve())
        successes.append(succeeded)
        release = script.commit[:7] if script.repository else script.commit
        print(f"| {script.title} | {release} | {script.uses} | {result} |", flush=True)
    return 0 if all(successes) else 1


if __name__ == "__main__":
    sys.exit(main())

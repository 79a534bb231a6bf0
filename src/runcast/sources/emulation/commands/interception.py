"""The files and variables that bring a command's Python processes and launchers to runcast."""

import os
import shlex
import shutil
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

import runcast

# They are answered whether they are installed or not.
_PROGRAMS = ("torchrun", "deepspeed", "nvidia-smi", "srun", "sbatch", "scontrol", "module")
_SKIPPED_IF_MISSING = ("conda",)
# An environment may lack these scripts, as one does that borrows another's packages.
_MODULES = {"pip": "pip", "pip3": "pip", "accelerate": "accelerate.commands.accelerate_cli"}
_PYTHONS = ("python", "python3")


def start_file(scratch: Path) -> Path:
    return scratch / "start" / "sitecustomize.py"


def write_start_files(scratch: Path, python: str, environment: MutableMapping[str, str]) -> None:
    """Puts them in the scratch folder, and points the environment at them."""
    source = Path(__file__).with_name("start_up.py").read_text(encoding="utf-8")
    places = f"SCRATCH, PACKAGE = {str(scratch)!r}, {str(Path(runcast.__file__).parent)!r}"
    start_file(scratch).parent.mkdir()
    start_file(scratch).write_text(source.replace('SCRATCH = PACKAGE = ""', places), encoding="utf-8")
    folder = scratch / "bin"
    folder.mkdir()
    path = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
    missing = [name for name in _SKIPPED_IF_MISSING if not shutil.which(name, path=path)]
    for name in (*_PROGRAMS, *missing):
        _write_program(folder / name, ["python", str(start_file(scratch)), "--program", name])
    for name, module in _MODULES.items():
        if not Path(python).with_name(name).exists():
            _write_program(folder / name, ["python", "-m", module])
    for name in _PYTHONS:
        if Path(python).with_name(name).resolve() != Path(python).resolve():
            _write_program(folder / name, [python])
    environment["PATH"] = os.pathsep.join([str(folder), path])
    # A login shell's own `module` is a function, which would come before the program.
    environment.pop("BASH_FUNC_module%%", None)
    keep_on_python_path(scratch, environment)


def _write_program(path: Path, words: list[str]) -> None:
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n', encoding="utf-8")
    path.chmod(0o755)


def keep_on_python_path(scratch: Path, environment: MutableMapping[str, str]) -> None:
    own, rest = str(start_file(scratch).parent), environment.get("PYTHONPATH", "")
    if not rest.startswith(own):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (own, rest)))


def catch_without_python_path(scratch: Path, site_packages: str) -> None:
    """For a command that sets PYTHONPATH itself. Call it under the overlay only, where the file does not last."""
    line = f"import sys; exec(open({str(start_file(scratch))!a}, 'rb').read(), {{'__name__': 'runcast_start'}})\n"
    for folder in (Path(site_packages), *_nearby_site_packages()):
        with suppress(OSError):
            Path(folder, "0-runcast.pth").write_text(line, encoding="utf-8")


def _nearby_site_packages() -> list[Path]:
    """Those of the environments that a shell file is likely to activate."""
    active = [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ]
    own = [each for each in (Path(".venv"), Path("venv"), Path("env")) if (each / "pyvenv.cfg").exists()]
    return [folder for each in (*active, *own) for folder in each.glob("lib/python3*/site-packages")]

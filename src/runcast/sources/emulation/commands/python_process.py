"""A Python process of the command. It stays plain and cheap until it shows that it may use a GPU."""

import gc
import os
import re
import signal
import sys
import threading
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runcast.base.errors import RuncastError
from runcast.sources.emulation.commands import launchers
from runcast.sources.emulation.commands.gpu_counts import Launch
from runcast.sources.emulation.commands.interception import keep_on_python_path
from runcast.sources.emulation.commands.interpreter import why_torch_is_too_old
from runcast.sources.emulation.commands.nvml import NVML_PACKAGES, fill_nvml
from runcast.sources.emulation.commands.python_program import PythonProgram
from runcast.sources.emulation.isolation.inside import adapt_to_isolation
from runcast.sources.emulation.libraries.loggers import LOGGERS
from runcast.sources.emulation.patching import around, before_import
from runcast.sources.emulation.process_records import ProcessRecord
from runcast.sources.emulation.script_errors import failure_of, print_traceback, status_of
from runcast.sources.emulation.script_job import FIRST_VARIABLE
from runcast.sources.emulation.user_code import UserCode

if TYPE_CHECKING:
    from runcast.sources.emulation.script_process import Emulation

# Each has a stand-in. The hub's client and the loggers need theirs even in a step that uses no GPU.
_WAKING_PACKAGES = ("torch", "huggingface_hub", "deepspeed", "flash_attn", "flash_attn_interface", "kernels", *LOGGERS)
# Such a file needs its probes, so the emulation must be there before it is compiled.
_MAY_TRAIN = re.compile(r"\b(import|from) torch\b|\bbackward\(|\bin range\(.*(epoch|steps|iters)")
_ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli")
_YOUNG_OBJECTS = 200_000


def main(scratch: str, words: list[str]) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)  # it would outlive an exec
    launch, is_first = Launch(Path(scratch)), bool(os.environ.pop(FIRST_VARIABLE, None))
    if not is_first and any(os.environ.get(name, "0") not in ("0", "-1", "") for name in ("RANK", "LOCAL_RANK")):
        return  # rank 0 stands for it
    keep_on_python_path(launch.scratch, os.environ)
    adapt_to_isolation(launch.scratch, allow_network=launch.job.allow_network)
    if words[0] == "--program":
        _stand_in_for_program(launch, words[1], words[2:])
        return
    program = PythonProgram(words)
    if not _stand_in_for_program(launch, program.name, program.args):
        PythonProcess(launch, program, is_first=is_first).run()


def _stand_in_for_program(launch: Launch, name: str, args: list[str]) -> bool:
    """Returns whether that took the program's place, if it returns at all."""
    if name in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        launchers.torchrun(launch, args, passes_rank=name.endswith("launch"))
    elif name in ("deepspeed", "deepspeed.launcher.runner"):
        launchers.deepspeed(launch, args)
    elif name in ("sbatch", "srun", "scontrol"):
        getattr(import_module("runcast.sources.emulation.commands.slurm"), name)(launch, args)
    elif name == "nvidia-smi":
        import_module("runcast.sources.emulation.commands.nvidia_smi").nvidia_smi(launch, args)
    elif name in ("module", "conda"):
        launch.note(f"`{name}` lines were skipped. --python names the environment to run in.")
        return True
    elif re.fullmatch(r"pip[\d.]*", name) and "install" in args and not launch.job.allow_network:
        launch.note("`pip install` was skipped, so the command ran with the libraries that are installed.")
        return True
    elif name in ("accelerate-launch", "accelerate.commands.launch") or (
        name in _ACCELERATE and args[:1] == ["launch"]
    ):
        launchers.prepare_accelerate(launch, args)
    return False


class PythonProcess:
    def __init__(self, launch: Launch, program: PythonProgram, *, is_first: bool) -> None:
        self._launch, self._program, self._is_first = launch, program, is_first
        self._record = ProcessRecord(program.name, *launch.count(), program.is_snippet)
        self._code = UserCode()
        self._emulation: Emulation | None = None
        self._has_woken = False

    def run(self) -> None:
        try:
            source = self._program.prepare(self._code, self._launch.note)
        except RuncastError as error:
            if not self._is_first:
                print(error, file=sys.stderr)
            self._record_failure(str(error))
            sys.exit(2)
        launchers.follow_elastic_launches(self._launch)
        before_import(*NVML_PACKAGES)(self._replace_nvml)
        try:
            if self._is_first or _MAY_TRAIN.search(source):
                self._wake()
            else:
                self._wake_on_demand()
            self._program.run()
        except BaseException as error:
            sys.exit(self._end(error))
        sys.exit(self._end(None))

    def _wake_on_demand(self) -> None:
        before_import(*_WAKING_PACKAGES)(self._wake)

        @around(SourceFileLoader, "get_code")
        def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
            if self._has_woken or not self._code.name_of(loader.path):
                return original(loader, name)
            if _MAY_TRAIN.search(loader.get_data(loader.path).decode(errors="replace")):
                self._wake()
            return loader.get_code(name) if self._has_woken else original(loader, name)

    def _wake(self) -> None:
        if self._has_woken or threading.current_thread() is not threading.main_thread():
            return
        self._has_woken = True
        if (torch_file := getattr(find_spec("torch"), "origin", None)) is None:
            return
        if reason := why_torch_is_too_old(sys.executable, torch_file):
            self._launch.refuse(reason)
        record, program = self._record, self._program
        record.pid = os.getpid()
        record.save(self._launch.scratch, "running")
        job = replace(self._launch.job, script=program.name, is_module=True, args=program.args)
        job = replace(job, gpus=record.gpus, node_gpus=record.node_gpus)
        # A file of the user's, such as random.py, must not take the place of a module that the emulation imports.
        own_path = list(sys.path)
        if program.folder in sys.path:
            sys.path.remove(program.folder)
        gc.disable()  # importing torch makes no garbage, and looking for some would take a tenth of its time
        from runcast.sources.emulation.script_process import Emulation

        emulation = Emulation(self._launch.scratch, job, self._code, record, is_whole_command=self._is_first)
        emulation.install()
        self._emulation = emulation
        sys.path[:] = [*own_path, *(each for each in sys.path if each not in own_path)]
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()

    def _replace_nvml(self) -> None:
        from runcast.sources.emulation.libraries.stand_in_modules import StandInPackage, replace_packages

        def used_bytes() -> int:
            return self._emulation.gpu.allocated_bytes() if self._emulation else 0

        package = StandInPackage(partial(fill_nvml, self._launch, used_bytes))
        replace_packages(self._code, dict.fromkeys(NVML_PACKAGES, package))

    def _end(self, error: BaseException | None) -> int:
        """Returns the exit status, unless the emulation ends the process."""
        if self._emulation is not None:
            return self._emulation.end(error)
        if error is not None and (status := status_of(error)):
            print_traceback(error, self._code)
            self._record_failure(f"{self._record.name} {failure_of(error, self._code)}")
            return status
        return 0

    def _record_failure(self, message: str) -> None:
        self._record.failure = message
        self._record.save(self._launch.scratch, "failed")

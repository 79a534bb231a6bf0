"""Starting a script in a process of its own, which takes all the stand-ins with it when it ends."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.sources.emulation.commands.answering import answer_in, may_lack_a_steps_files
from runcast.sources.emulation.commands.command_line import Command, find_command, leading_variables
from runcast.sources.emulation.commands.gpu_counts import COUNT_VARIABLE
from runcast.sources.emulation.commands.interception import write_start_files
from runcast.sources.emulation.commands.interpreter import Interpreter, find_interpreter, own_interpreter
from runcast.sources.emulation.isolation.isolated import Isolation, own_python
from runcast.sources.emulation.isolation.request import Ending
from runcast.sources.emulation.script_job import (
    JOB_FILE,
    RANK_VARIABLES,
    GaveUpOnMemory,
    GpuCount,
    ScriptJob,
    rank_variables,
    save,
)
from runcast.sources.emulation.script_outcome import ScriptOutcome
from runcast.trace.trace import Trace
from runcast.trace.trace_file import read_trace

# As CUDA numbers them, and ROCm for AMD's.
_CAPABILITIES = {
    **{"maxwell": (5, 2), "pascal": (6, 1), "volta": (7, 0), "turing": (7, 5), "ampere": (8, 0)},
    **{"ampere-rtx": (8, 6), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "blackwell-rtx": (12, 0)},
    **{"gcn5": (9, 0), "cdna1": (9, 0), "cdna2": (9, 0), "cdna3": (9, 4), "cdna4": (9, 5)},
    **{"rdna3": (11, 0), "rdna4": (12, 0)},
}
_QUIET = {
    **{"WANDB_MODE": "disabled", "COMET_MODE": "DISABLED", "NEPTUNE_MODE": "debug", "SWANLAB_MODE": "disabled"},
    **{"CLEARML_OFFLINE_MODE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"},
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
_SUPERVISE = "from runcast.sources.emulation.commands.supervisor import main; main()"
# The command is a job of its own, on other GPUs than this machine's.
_NOT_INHERITED = (*RANK_VARIABLES, "CUDA_VISIBLE_DEVICES", COUNT_VARIABLE)
# These must be writable under weak isolation too.
_SCRATCH_FOLDERS = ("TMPDIR", "HF_MODULES_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_MOST_HOSTS_NAMED = 8


def facts_of(device: Device) -> dict[str, Any]:
    if device.calibration is not None and not device.flops_per_second:
        raise RuncastError(f"a script is run for a GPU, and {device.name} is a calibrated CPU.")
    bf16 = device.supports("bf16")
    major, minor = _CAPABILITIES.get(device.architecture, (8, 0) if bf16 else (7, 0))
    return {
        **{"name": device.title or device.name, "major": major, "minor": minor, "bf16": bf16},
        **{"total_memory": device.memory_bytes, "multi_processor_count": device.multiprocessors},
        **{"L2_cache_size": device.l2_bytes, "tf32": "tf32" in device.flops_per_second},
    }


class Launched(NamedTuple):
    trace: Trace | None
    outcome: ScriptOutcome
    gpus: GpuCount  # that the process which answered was given
    may_lack_files: bool


def launch(job: ScriptJob, *, output_to_stderr: bool) -> tuple[Trace, ScriptOutcome, GpuCount]:
    """A Python program on several GPUs gets torchrun's variables. Anything else does only if it needs them."""
    if os.name != "posix":
        raise RuncastError("running a script needs Linux or macOS. On Windows, use WSL.")
    python = find_interpreter(job.python) if job.python else own_interpreter()
    _compile_imports(python)
    launched = _attempt(job, python, None, output_to_stderr)
    if launched.may_lack_files:
        print("runcast: starting again, to let the steps before the training run in full.", file=sys.stderr)
        job = replace(job, runs_steps_in_full=True)
        launched = _attempt(job, python, None, output_to_stderr)
    if launched.outcome.needs_torchrun:
        launched = _attempt(job, python, launched.gpus, output_to_stderr)
    trace, outcome, count, _ = launched
    if trace is None and outcome.gave_up_on_memory:
        raise GaveUpOnMemory(outcome.error)
    if trace is None:
        raise RuncastError(outcome.error)
    return trace, outcome, count


def _attempt(job: ScriptJob, python: Interpreter, ranks: GpuCount | None, output_to_stderr: bool) -> Launched:
    with Isolation(allow_network=job.allow_network, allow_weak_isolation=job.allow_weak_isolation) as isolation:
        scratch, count = isolation.scratch, GpuCount(job.gpus, job.node_gpus)
        save(job, scratch / JOB_FILE)
        command, environment = _prepare(job, python, scratch)
        if ranks or (command.is_python and job.gpus > 1):
            environment |= rank_variables(ranks or count)
        sys.stdout.flush()
        start = monotonic()
        kind = "python" if command.is_python else "other"
        ending = isolation.run(
            [*own_python(_SUPERVISE), str(scratch), python.site_packages, kind, *command.words],
            environment,
            [job.script, *job.args, python.site_packages],
            stdout=2 if output_to_stderr else None,
        )
        outcome, record, trace_file, own_notes = answer_in(scratch, job, monotonic() - start)
        count = GpuCount(record.gpus, record.node_gpus) if record else count
        notes = [*own_notes, *_isolation_notes(ending)]
        if trace_file is None or (outcome.error and not ending.refused_hosts):
            error = " ".join([_sentence(outcome.error or ""), *notes])
            return Launched(None, replace(outcome, error=error), count, may_lack_a_steps_files(scratch))
        if outcome.error:
            notes.append(f"{_sentence(outcome.error)} The answer is from the steps before that.")
        if record and not command.is_python and record.state == "final" and _runs_a_shell_file(command, scratch):
            notes.append(f"The answer is for {record.name}, the command's first step that trains. No later one ran.")
        trace = read_trace(trace_file)
        loop = trace.loop and replace(trace.loop, memory_outlook=outcome.memory_outlook)
        trace = replace(trace, loop=loop, notes=(*notes, *trace.notes))
        return Launched(trace, replace(outcome, error=None), count, may_lack_a_steps_files(scratch))


def _runs_a_shell_file(command: Command, scratch: Path) -> bool:
    return not any(word.startswith(str(scratch)) for word in command.words)


def _prepare(job: ScriptJob, python: Interpreter, scratch: Path) -> tuple[Command, dict[str, str]]:
    variables, words = leading_variables([job.script, *job.args])
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment = {name: value for name, value in inherited.items() if not name.startswith("SLURM_")} | variables
    (scratch / "tmp").mkdir()
    environment |= _QUIET | dict.fromkeys(_SCRATCH_FOLDERS, str(scratch / "tmp"))
    write_start_files(scratch, python.executable, environment)
    if job.is_module or words[0] == "-m":
        return Command([python.executable, *(["-m"] if job.is_module else []), *words], is_python=True), environment
    return find_command(words, python.executable, environment, keeps_to_python=bool(job.python)), environment


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _isolation_notes(ending: Ending) -> Iterator[str]:
    if hosts := list(dict.fromkeys(ending.refused_hosts)):
        named = ", ".join(hosts[:_MOST_HOSTS_NAMED])
        if len(hosts) > _MOST_HOSTS_NAMED:
            named += f" and {len(hosts) - _MOST_HOSTS_NAMED} more"
        yield f"The script was kept from reaching {named}. --allow-network lets it, and what it sends is then made up."
    if ending.not_isolated_because:
        yield f"The script ran in a copy of its folder, under weak isolation ({ending.not_isolated_because})."


def _compile_imports(python: Interpreter) -> None:
    """Some installers leave that to the first import. In isolation the result would be thrown away at every run."""
    if sys.dont_write_bytecode or not python.torch_file:
        return
    folder = Path(python.torch_file).parent
    if not (folder / "__pycache__").exists() and os.access(folder, os.W_OK):
        imports = "import sys; del sys.path[0]; import torch, torch._dynamo, torch.distributed.tensor"
        subprocess.run([python.executable, "-c", imports], check=False, stderr=subprocess.DEVNULL)

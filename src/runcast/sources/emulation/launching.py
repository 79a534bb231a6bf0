"""Starting a script in a process of its own, which takes all the stand-ins with it when it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from time import monotonic
from typing import Any

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.sources.emulation.isolation.isolated import Isolation
from runcast.sources.emulation.isolation.request import Ending
from runcast.sources.emulation.script_job import (
    JOB_FILE,
    OUTCOME_FILE,
    RANK_VARIABLES,
    TRACE_FILE,
    GaveUpOnMemory,
    ScriptJob,
    save,
)
from runcast.sources.emulation.script_outcome import ScriptOutcome, outcome_in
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
# Importing torch makes no garbage, and looking for some would take a tenth of its time.
_START = "import gc; gc.disable(); from runcast.sources.emulation.script_process import main; main()"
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


def launch(job: ScriptJob, *, output_to_stderr: bool) -> tuple[Trace, ScriptOutcome]:
    """One GPU gets plain `python`, unless the script turns out to need torchrun's variables."""
    if os.name != "posix":
        raise RuncastError("running a script needs Linux or macOS. On Windows, use WSL.")
    _compile_imports()
    trace, outcome = _attempt(job, job.gpus > 1, output_to_stderr)
    if outcome.needs_torchrun:
        trace, outcome = _attempt(job, True, output_to_stderr)
    if trace is None and outcome.gave_up_on_memory:
        raise GaveUpOnMemory(outcome.error)
    if trace is None:
        raise RuncastError(outcome.error)
    return trace, outcome


def _attempt(job: ScriptJob, torchrun: bool, output_to_stderr: bool) -> tuple[Trace | None, ScriptOutcome]:
    with Isolation(allow_network=job.allow_network, allow_weak_isolation=job.allow_weak_isolation) as isolation:
        scratch = isolation.scratch
        save(job, scratch / JOB_FILE)
        (scratch / "tmp").mkdir()
        environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
        environment |= _QUIET | dict.fromkeys(_SCRATCH_FOLDERS, str(scratch / "tmp"))
        environment |= _torchrun_variables(job) if torchrun else {}
        sys.stdout.flush()
        start = monotonic()
        command = [sys.executable, "-P", "-c", _START, str(scratch)]
        ending = isolation.run(command, environment, [job.script, *job.args], stdout=2 if output_to_stderr else None)
        if (scratch / OUTCOME_FILE).exists():
            outcome = outcome_in(scratch / OUTCOME_FILE)
        else:
            outcome = ScriptOutcome(error=_sudden_end(job, ending.status or 0, monotonic() - start))
        notes = list(_isolation_notes(ending))
        if outcome.error and not (ending.refused_hosts and (scratch / TRACE_FILE).exists()):
            return None, replace(outcome, error=" ".join([_sentence(outcome.error), *notes]))
        if outcome.error:
            notes.append(f"{_sentence(outcome.error)} The answer is from the steps before that.")
        trace = read_trace(scratch / TRACE_FILE)
        loop = trace.loop and replace(trace.loop, memory_outlook=outcome.memory_outlook)
        return replace(trace, loop=loop, notes=(*notes, *trace.notes)), replace(outcome, error=None)


def _sudden_end(job: ScriptJob, status: int, seconds: float) -> str:
    if status == 1 and seconds > job.timeout_seconds:  # its own watchdog
        how = f"was stuck in native code past the limit of {job.timeout_seconds:g} s"
    elif status < 0:
        how = f"was ended by {signal.strsignal(-status)}"
    else:
        how = f"ended with status {status}"
    return f"{job.name} {how}, before it had shown a step."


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


def _compile_imports() -> None:
    """Some installers leave that to the first import. In isolation the result would be thrown away at every run."""
    torch = find_spec("torch")
    if sys.dont_write_bytecode or not (torch and torch.origin and torch.cached) or os.path.exists(torch.cached):
        return
    if os.access(os.path.dirname(torch.origin), os.W_OK):
        subprocess.run([sys.executable, "-P", "-c", "import runcast.sources.emulation.script_process"], check=False)


def _torchrun_variables(job: ScriptJob) -> dict[str, str]:
    values = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), 0),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        **{"WORLD_SIZE": job.gpus, "ROLE_WORLD_SIZE": job.gpus, "LOCAL_WORLD_SIZE": job.node_gpus},
        **{"GROUP_WORLD_SIZE": -(-job.gpus // job.node_gpus), "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500},
    }
    return {name: str(value) for name, value in values.items()}

"""Slurm's sbatch, srun and scontrol, for the first task of a job whose first node is this machine."""

import os
import shlex
import sys
from codecs import BOM_UTF8
from pathlib import Path
from typing import NoReturn

from runcast.sources.emulation.commands.command_line import interpreter_of, why_no_shell_reads
from runcast.sources.emulation.commands.gpu_counts import Launch
from runcast.sources.emulation.commands.launchers import start, whole_number
from runcast.sources.emulation.commands.options import split_options
from runcast.sources.emulation.script_job import GpuCount

_SHORT = {
    **{"N": "nodes", "n": "ntasks", "G": "gpus", "c": "cpus-per-task", "J": "job-name", "a": "array", "D": "chdir"},
    **{"l": "label", "u": "unbuffered", "K": "kill-on-bad-exit", "v": "verbose", "O": "overcommit", "Q": "quiet"},
    **{"s": "oversubscribe", "k": "no-kill", "H": "hold"},
}
_SWITCHES = (
    *("label", "unbuffered", "kill-on-bad-exit", "verbose", "overcommit", "quiet", "oversubscribe", "no-kill", "hold"),
    *("exclusive", "exact", "overlap", "pty", "requeue", "no-requeue", "parsable", "contiguous", "spread-job", "nice"),
    *("get-user-env", "preserve-env", "test-only", "use-min-nodes", "container-writable", "container-remap-root"),
    *("no-container-mount-home", "container-mount-home", "no-container-entrypoint"),
)


def sbatch(launch: Launch, words: list[str]) -> NoReturn:
    given, command = split_options(words, (*_SWITCHES, "wait"), _SHORT)
    if "wrap" in given:
        options, command = given, ["sh", "-c", given["wrap"]]
    elif command and os.path.isfile(command[0]):
        options = _directives(launch, Path(command[0])) | given
        options.setdefault("job-name", os.path.basename(command[0]))
        command = [*(interpreter_of(command[0]) or ["bash"]), *command]
    else:
        launch.refuse(f"sbatch cannot read {command[0]}." if command else "sbatch is given no file.")
    _allocate(launch, "The batch file", options)
    start(launch, command)


def _directives(launch: Launch, path: Path) -> dict[str, str]:
    """As in Slurm, they end at the first command."""
    if reason := why_no_shell_reads(str(path)):
        launch.refuse(reason)
    text = os.fsdecode(path.read_bytes().removeprefix(BOM_UTF8))
    options: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith("#SBATCH"):
            try:
                words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                launch.refuse(f"cannot read {path}:{number}: {error}.")
            options |= split_options(words, (*_SWITCHES, "wait"), _SHORT)[0]
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return options


def srun(launch: Launch, words: list[str]) -> NoReturn:
    options, command = split_options(words, _SWITCHES, _SHORT)
    if not command:
        launch.refuse("srun is given no command.")
    if "SLURM_JOB_ID" not in os.environ:
        _allocate(launch, "srun", options)
    elif options.keys() & {"ntasks", "ntasks-per-node"} and options.get("ntasks") != "1":
        _set_tasks(launch, options, launch.count(), _stated_gpus(launch, options))
    os.environ.setdefault("SLURM_NTASKS", os.environ["SLURM_NNODES"])
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NODELIST=os.environ["SLURM_JOB_NODELIST"])
    start(launch, command)


def scontrol(launch: Launch, words: list[str]) -> NoReturn:
    if len(words) > 1 and words[0] == "show" and words[1].startswith("hostname"):
        print(*(words[2] if words[2:] else os.environ.get("SLURM_JOB_NODELIST", "")).split(","), sep="\n")
    sys.exit(0)


def _allocate(launch: Launch, source: str, options: dict[str, str]) -> None:
    stated = _stated_gpus(launch, options)
    count = launch.settle(source, stated and stated.node_gpus, _nodes(launch, options))
    hosts = ",".join(["localhost", *(f"node{number}" for number in range(2, count.nodes + 1))])
    values = {
        **dict.fromkeys(("JOB_ID", "JOBID"), 1),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), count.nodes),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST"), hosts),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), count.node_gpus),
        **{"GPUS": count.gpus, "JOB_GPUS": ",".join(map(str, range(count.node_gpus)))},
        **{"JOB_NAME": options.get("job-name", "job"), "SUBMIT_DIR": os.getcwd()},
        **dict.fromkeys(("CPUS_PER_TASK", "CPUS_ON_NODE"), options.get("cpus-per-task", 1)),
    }
    if array := options.get("array"):
        first = array.replace(",", "-").replace("%", "-").partition("-")[0]
        values |= {"ARRAY_JOB_ID": 1, "ARRAY_TASK_ID": first}
        launch.note(f"Of the job array, only task {first} is predicted.")
    os.environ.update({f"SLURM_{name}": str(value) for name, value in values.items()}, SLURMD_NODENAME="localhost")
    _set_tasks(launch, options, count, stated)


def _set_tasks(launch: Launch, options: dict[str, str], count: GpuCount, stated: GpuCount | None) -> None:
    """A job with one task for each GPU keeps that, however many GPUs it is given."""
    tasks = _node_tasks(launch, options)
    if tasks is None:
        tasks = 1
    elif tasks == (stated.node_gpus if stated else tasks) and (tasks > 1 or "gpus-per-task" in options):
        tasks = count.node_gpus
    os.environ.update(dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks * count.nodes)))
    os.environ.update(dict.fromkeys(("SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), str(tasks)))


def _nodes(launch: Launch, options: dict[str, str]) -> int | None:
    if nodes := options.get("nodes"):
        return whole_number(launch, "Slurm's --nodes", nodes.rpartition("-")[2])
    total, each = (_number(launch, options, name) for name in ("ntasks", "ntasks-per-node"))
    return -(-total // each) if total and each else None


def _node_tasks(launch: Launch, options: dict[str, str]) -> int | None:
    total = _number(launch, options, "ntasks")
    nodes = _nodes(launch, options) or int(os.environ.get("SLURM_NNODES", 1))
    return _number(launch, options, "ntasks-per-node") or (total and -(-total // nodes))


def _stated_gpus(launch: Launch, options: dict[str, str]) -> GpuCount | None:
    nodes, node_gpus = _nodes(launch, options) or 1, _number(launch, options, "gpus-per-node")
    for resource in options.get("gres", "").lower().split(","):
        if resource.removeprefix("gres/").partition(":")[0] == "gpu":
            last = resource.rpartition(":")[2]
            node_gpus = whole_number(launch, "Slurm's --gres", last if last.isdecimal() else "1")
    if not node_gpus and (total := _number(launch, options, "gpus")):
        node_gpus = -(-total // nodes)
    if not node_gpus and (each := _number(launch, options, "gpus-per-task")):
        node_gpus = each * (_node_tasks(launch, options) or 1)
    return GpuCount(node_gpus * nodes, node_gpus) if node_gpus else None


def _number(launch: Launch, options: dict[str, str], name: str) -> int | None:
    """A count of GPUs may come after their type, as in `h100:8`."""
    return whole_number(launch, f"Slurm's --{name}", options[name].rpartition(":")[2] if name in options else None)

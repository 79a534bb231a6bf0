"""torchrun and the launchers of accelerate and DeepSpeed. Each starts rank 0 alone."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from runcast.sources.emulation.commands.gpu_counts import Launch
from runcast.sources.emulation.commands.options import split_options
from runcast.sources.emulation.patching import always, around, assign, on_import
from runcast.sources.emulation.script_job import rank_variables

_TORCHRUN_SWITCHES = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank", "help")
_DEEPSPEED_SWITCHES = (
    *("module", "no-python", "no-local-rank", "no-ssh", "no-ssh-check", "force-multi", "save-pid", "quiet", "help"),
    *("elastic-training", "bind-cores-to-rank"),
)


def torchrun(launch: Launch, words: list[str], *, passes_rank: bool = False) -> NoReturn:
    """`passes_rank` is for torch.distributed.launch, which also gives the rank as an argument."""
    given, command = split_options(words, _TORCHRUN_SWITCHES, {"m": "module", "h": "help"})
    options = {name[4:].lower().replace("_", "-"): os.environ[name] for name in os.environ if name.startswith("PET_")}
    options |= given
    # Its parser takes the start of a name too, as in --nproc.
    processes = next((value for name, value in reversed(options.items()) if name.startswith("np")), None)
    nodes = next((value for name, value in reversed(options.items()) if name.startswith("nn")), None)
    node_gpus = None if processes in ("gpu", "auto") else whole_number(launch, "torchrun's --nproc-per-node", processes)
    most_nodes = whole_number(launch, "torchrun's --nnodes", nodes and nodes.rpartition(":")[2])
    if processes is None and not launch.job.given_gpus:
        node_gpus = 1
    _become_rank_0(launch, "torchrun", node_gpus, most_nodes)
    rank = ["--local-rank=0"] if passes_rank and "use-env" not in options else []
    _start(launch, "torchrun", options, command, rank)


def deepspeed(launch: Launch, words: list[str]) -> NoReturn:
    short = {"H": "hostfile", "i": "include", "e": "exclude", "q": "quiet", "h": "help"}
    options, command = split_options(words, _DEEPSPEED_SWITCHES, short)
    hosts = _deepspeed_hosts(options)
    gpus = options.get("num-gpus") or options.get("num-accelerators")
    node_gpus = whole_number(launch, "deepspeed's --num_gpus", gpus) or next(iter(hosts.values()), None)
    nodes = whole_number(launch, "deepspeed's --num_nodes", options.get("num-nodes")) or len(hosts) or None
    _become_rank_0(launch, "deepspeed", node_gpus, nodes)
    os.environ.update(CROSS_RANK="0", CROSS_SIZE=os.environ["GROUP_WORLD_SIZE"])
    os.environ.update(LOCAL_SIZE=os.environ["LOCAL_WORLD_SIZE"])
    _start(launch, "deepspeed", options, command, [] if "no-local-rank" in options else ["--local_rank=0"])


def _deepspeed_hosts(options: dict[str, str]) -> dict[str, int | None]:
    """The GPUs of each host, from lines such as `worker-1 slots=8` and from `--include worker-1:0,1@worker-2`."""
    hosts: dict[str, int | None] = {}
    if (hostfile := Path(options.get("hostfile", "/job/hostfile"))).is_file():
        for line in hostfile.read_text(encoding="utf-8-sig").splitlines():
            host, _, slots = line.partition("#")[0].partition("slots=")
            if slots.strip().isdigit():
                hosts[host.strip()] = int(slots)
    if included := options.get("include"):
        parts = (each.partition(":") for each in included.split("@"))
        return {host: len(slots.split(",")) if slots else hosts.get(host) for host, _, slots in parts}
    for host, _, slots in (each.partition(":") for each in options.get("exclude", "").split("@")):
        if not slots:
            hosts.pop(host, None)
        elif count := hosts.get(host):
            hosts[host] = count - len(slots.split(","))
    return hosts


def prepare_accelerate(launch: Launch, words: list[str]) -> None:
    """Its own code goes on to read its config, and turns that into variables. It must first see the GPUs it names."""
    flat = [part for word in words for part in word.replace("-", "_").split("=", 1)]
    values = dict(zip(reversed(flat[:-1]), reversed(flat[1:]), strict=True))  # the first of two wins: the launcher's
    processes = whole_number(launch, "accelerate's --num_processes", values.get("__num_processes"))
    machines = whole_number(launch, "accelerate's --num_machines", values.get("__num_machines"))
    if processes and not (machines is None and processes > launch.count().node_gpus and "__config_file" in values):
        launch.settle("accelerate", max(1, processes // (machines or 1)), machines)
    if launch.job.given_gpus and launch.job.gpus > 1:  # for a config of one process, which would start no torchrun
        os.environ.update(rank_variables(launch.count()))

    @on_import("accelerate.commands.config.config_args")
    def fill_in_processes(module: Any) -> None:
        @around(module, "load_config_from_file")
        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            config = original(*args, **kwargs)
            if getattr(config, "num_processes", None) == -1:  # the config does not say
                config.num_processes = launch.count().gpus
            return config


def follow_elastic_launches(launch: Launch) -> None:
    """For programs that call torchrun's code in their own process, as accelerate and torchtune do."""

    @on_import("torch.distributed.launcher.api")
    def start_rank_0_alone(api: Any) -> None:
        def launch_agent(config: Any, entrypoint: Any, args: list[Any], *rest: Any, **options: Any) -> dict[int, Any]:
            if callable(entrypoint):  # it runs in this process, whose GPUs are settled
                os.environ.update(rank_variables(launch.count()))
                return {0: entrypoint(*args)}
            node_gpus = config.nproc_per_node if config.nproc_per_node > 0 else None
            _become_rank_0(launch, "The launcher", node_gpus, config.max_nodes)
            words = [entrypoint, *(str(each).replace("${local_rank}", "0") for each in args)]
            if status := subprocess.run(words, check=False).returncode:
                sys.exit(status)
            return {0: None}

        assign(api, launch_agent=launch_agent)

    @on_import("accelerate.utils.other")
    def leave_the_port_untried(module: Any) -> None:
        """The try would be reported as a refused connection."""
        assign(module, is_port_in_use=always(False))


def whole_number(launch: Launch, what: str, text: str | None) -> int | None:
    if text is not None and not (text.strip().isdecimal() and int(text) > 0):
        launch.refuse(f'{what} is "{text}", and must be a whole number of at least 1.')
    return None if text is None else int(text)


def _become_rank_0(launch: Launch, launcher: str, node_gpus: int | None, nodes: int | None) -> None:
    os.environ.update(rank_variables(launch.settle(launcher, node_gpus, nodes)))


def _start(launch: Launch, launcher: str, options: dict[str, str], command: list[str], rank: list[str]) -> NoReturn:
    if not command:
        launch.refuse(f"{launcher} is given no script.")
    script, *args = command
    python = [] if "no-python" in options else [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
    start(launch, [*python, *(["-m"] if "module" in options else []), script, *rank, *args])


def start(launch: Launch, words: list[str]) -> NoReturn:
    """In this process's place."""
    try:
        os.execvp(words[0], words)
    except OSError as error:
        launch.refuse(f"cannot run {words[0]}: {error.strerror}.")

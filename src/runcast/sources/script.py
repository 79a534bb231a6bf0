"""A script, which is run with stand-ins for its GPUs. What it does may depend on the GPU that it believes it has."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import Duration, Typed, Whole, checked, declared, option
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.runtimes.caching_allocator import RUNTIME_BYTES
from runcast.runtimes.layout import MAX_DEVICES
from runcast.sources.emulation.launching import facts_of, launch
from runcast.sources.emulation.script_job import GaveUpOnMemory, GpuCount, ScriptJob
from runcast.sources.emulation.script_outcome import ScriptOutcome
from runcast.sources.kinds.saved_profile import SavedProfile


def _path_text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise RuncastError(f"{name} must be a path, not {value!r}.")
    return os.fsdecode(value)


@declared
class ScriptLaunch:
    python: Annotated[str, checked(_path_text), Typed("PATH")] | None = option(
        None, "The Python of the environment to run in. It needs no runcast. Default: runcast's own."
    )
    gpus: Whole | None = option(
        None, "How many GPUs the script runs on, in all. Default: as many as the command says, or 1."
    )
    nodes: Whole | None = option(None, "How many machines hold those GPUs. Default: as few as is usual for the device.")
    steps: Whole | None = option(
        None, "How many steps to record in a row, after the first. Default: 1 to 24, as the script needs."
    )
    total_steps: Whole | None = option(
        None, "How many optimizer steps the whole job takes. Default: the script's own number, if runcast finds it."
    )
    timeout: Duration = option(120, "How many seconds the script may go without a backward pass or other progress.")
    allow_network: bool = option(False, "Let the script reach any host. What it sends there is made up.")
    allow_weak_isolation: bool = option(False, "Run the script even where the kernel cannot isolate it.")

    def __post_init__(self) -> None:
        if self.gpus and self.gpus > MAX_DEVICES:
            raise RuncastError(f"gpus is {self.gpus:,}, over the limit of {MAX_DEVICES:,} devices.")
        if self.gpus and self.gpus % (self.nodes or 1):
            raise RuncastError(f"{self.gpus:,} GPUs do not divide among {self.nodes:,} nodes. gpus counts all of them.")
        if self.timeout > 1e6:
            raise RuncastError("timeout is over the limit of a million seconds.")


@dataclass(eq=False)
class ScriptRun(SavedProfile):
    """The source of one run's steps, with what the run showed beside them."""

    launched: ScriptJob
    outcome: ScriptOutcome
    count: GpuCount  # which the command may have settled


class Script:
    """It runs again only for a device that would have answered one of its questions differently."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        args: Iterable[Any],
        asked: ScriptLaunch,
        *,
        module: bool,
        output_to_stderr: bool,
    ) -> None:
        if isinstance(args, str):
            raise RuncastError('args must be a list of the script\'s arguments, such as ["--batch", "8"].')
        self.path, self.args, self.asked = os.fspath(path), [str(each) for each in args], asked
        self._module, self._output_to_stderr = module, output_to_stderr
        self._runs: list[ScriptRun] = []

    def launch_on(self, device: Device, wiring: Wiring) -> ScriptJob:
        """How it is started there. Raises RuncastError for a device that it cannot be told that it has."""
        asked = self.asked
        if asked.nodes and wiring.gpus_per_node and not asked.gpus:
            asked = replace(asked, gpus=asked.nodes * wiring.gpus_per_node)
        return ScriptJob(
            self.path,
            self._module,
            self.args,
            asked.gpus or asked.nodes or 1,
            _node_gpus(asked, device, wiring),
            facts_of(device),
            asked.steps,
            asked.timeout,
            allow_network=asked.allow_network,
            allow_weak_isolation=asked.allow_weak_isolation,
            memory_limit_bytes=device.memory_bytes - RUNTIME_BYTES,
            python=asked.python,
            given_gpus=asked.gpus is not None,
            given_nodes=asked.nodes,
            given_node_gpus=wiring.gpus_per_node,
            most_gpus=MAX_DEVICES,
        )

    def run(self, launched: ScriptJob) -> ScriptRun:
        for earlier in self._runs:
            same_answers = all(launched.gpu[name] == earlier.launched.gpu[name] for name in earlier.outcome.asked)
            if same_answers and launched.node_gpus == earlier.launched.node_gpus:
                return earlier
        self._runs.append(self._first_run(launched))
        return self._runs[-1]

    def run_with_less_memory(self, launched: ScriptJob, limit_bytes: int) -> ScriptRun:
        """So that a script which catches an out-of-memory error meets one."""
        limit_bytes = min(launched.memory_limit_bytes or 0, limit_bytes)
        return self._run(replace(launched, memory_limit_bytes=limit_bytes))

    def _first_run(self, launched: ScriptJob) -> ScriptRun:
        """A script that cannot get over an out-of-memory error runs again without one, to show how much it needs."""
        try:
            return self._run(launched)
        except GaveUpOnMemory:
            run = self._run(replace(launched, memory_limit_bytes=None))
        return replace(run, outcome=replace(run.outcome, asked=[*run.outcome.asked, "total_memory"]))

    def _run(self, launched: ScriptJob) -> ScriptRun:
        trace, outcome, count = launch(launched, output_to_stderr=self._output_to_stderr)
        if (nodes := self.asked.nodes or 1) > 1 and not launched.given_gpus and trace.loop and count.node_gpus == 1:
            note = f"Neither --gpus nor the command says how many GPUs the {nodes:,} nodes have, so each has one."
            trace = replace(trace, notes=(note, *trace.notes))
        if total_steps := self.asked.total_steps:
            if trace.loop is None:
                raise RuncastError(f"{trace.name} only generates, so it has no steps to count. Size the job in tokens.")
            trace = replace(trace, loop=replace(trace.loop, total_steps=total_steps))
            outcome = replace(outcome, total_steps_source="", saw_last_step=False)
        return ScriptRun(trace, launched, outcome, count)


def _node_gpus(asked: ScriptLaunch, device: Device, wiring: Wiring) -> int:
    gpus, nodes, given = asked.gpus, asked.nodes, wiring.gpus_per_node
    if gpus is None:
        return 1
    if not nodes:
        return min(gpus, given or device.node_devices)
    if given and given * nodes != gpus:
        raise RuncastError(f"{nodes:,} nodes of {given:,} GPUs are not {gpus:,}. Leave out gpus_per_node.")
    return gpus // nodes

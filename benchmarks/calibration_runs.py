"""Real runs for the calibration benchmark.

A shared machine changes speed from second to second. So each workload stays loaded in a process of its own, with the
default allocator, and they take short turns, which spreads each one's samples over the whole run.
"""

import itertools
import multiprocessing
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from calibration_workloads import workload

from runcast.base.timing.cores import physical_cores, pin
from runcast.base.timing.sampling import time_once
from runcast.measure.device_clocks import torch_threads
from runcast.measure.operators.machine_speed import MachineSpeed
from runcast.sources.workloads.stepping import RunnableStep, running

_TURN_SECONDS = 0.1
_MOST_SECONDS_PER_ROUND = 0.7

Turn = dict[str, Any]


def _turn(step: RunnableStep, machine_speed: MachineSpeed) -> Turn:
    """The machine's speed is read during the steps, and the time that this takes is subtracted."""
    step()  # the others' turns have emptied the caches, and the system has taken back this one's free pages
    samples: list[float] = []
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with machine_speed.throughout() as clock:
        while sum(samples) < _TURN_SECONDS:
            samples.append(time_once(step, clock=clock))
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    return {"samples_seconds": samples, "pace_seconds": machine_speed.take(), "page_faults": faults / len(samples)}


def _serve(label: str, threads: int, parent: Connection) -> None:
    machine_speed = MachineSpeed()
    with torch_threads(threads), running(workload(label, weights=True)) as step:
        step()
        pin(physical_cores()[:threads])
        parent.send(None)
        for _ in iter(parent.recv, "stop"):
            parent.send(_turn(step, machine_speed))


@contextmanager
def resident(labels: Sequence[str], threads: int) -> Iterator[Iterator[Turn]]:
    """Yields an endless supply of turns. A workload whose step is much longer than a turn sits out some rounds."""
    context = multiprocessing.get_context("forkserver")
    preload = ["calibration_runs", "transformers.modeling_utils", "transformers.generation", "timm", "torch._dynamo"]
    context.set_forkserver_preload(preload)
    pipes, spent = {}, dict.fromkeys(labels, 0.0)
    for label in labels:
        pipes[label], theirs = context.Pipe()
        context.Process(target=_serve, args=(label, threads, theirs), daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()

    def turns() -> Iterator[Turn]:
        for done in itertools.count(1):
            for label in (label for label in labels if spent[label] < done * _MOST_SECONDS_PER_ROUND):
                pipes[label].send("run")
                turn = pipes[label].recv()
                spent[label] += sum(turn["samples_seconds"])
                yield {"label": label, **turn}

    yield turns()
    for pipe in pipes.values():
        pipe.send("stop")

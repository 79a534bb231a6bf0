"""How many GPUs a process has. A command may state them, and runcast's own options come before that."""

import os
from pathlib import Path
from typing import NoReturn

from runcast.sources.emulation.process_records import Journal, end_command
from runcast.sources.emulation.script_job import GpuCount, job_in

COUNT_VARIABLE = "RUNCAST_GPUS"


class Launch:
    """What a process or a launcher within the command knows of the job."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.job, self.journal = scratch, job_in(scratch), Journal(scratch)

    def count(self) -> GpuCount:
        """As the nearest launcher above settled it."""
        if settled := os.environ.get(COUNT_VARIABLE):
            return GpuCount(*map(int, settled.split()))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(", ")) not in ("", "-1"):
            return self._settled("CUDA_VISIBLE_DEVICES", len(visible.split(",")), 1)
        return GpuCount(self.job.gpus, self.job.node_gpus)

    def settle(self, launcher: str, node_gpus: int | None, nodes: int | None) -> GpuCount:
        """Fixes the count for all that this process starts. None stands for what the launcher leaves open."""
        had = self.count()
        if node_gpus is None and (nodes is None or self.job.given_gpus):
            count = had
        else:
            count = self._settled(launcher, node_gpus or had.node_gpus, nodes or 1)
        if count.gpus < had.gpus:
            self.note(f"{launcher} uses {count.gpus:,} of the {had.gpus:,} GPUs that the command asks for.")
        os.environ[COUNT_VARIABLE] = f"{count.gpus} {count.node_gpus}"
        return count

    def _settled(self, source: str, node_gpus: int, nodes: int) -> GpuCount:
        job, stated = self.job, GpuCount(node_gpus * nodes, node_gpus)
        if job.given_gpus:
            has_own_nodes = job.given_nodes or job.given_node_gpus
            count = stated if stated.gpus == job.gpus and not has_own_nodes else GpuCount(job.gpus, job.node_gpus)
        else:
            gpus = node_gpus * (job.given_nodes or nodes)
            count = GpuCount(gpus, min(gpus, job.given_node_gpus or node_gpus))
        if count.gpus > job.most_gpus:
            self.refuse(f"{source} asks for {count.gpus:,} GPUs, over the limit of {job.most_gpus:,} devices.")
        if count != stated:
            self.note(f"{source} asks for {stated}. The script was given {count}, as runcast's own options say.")
        return count

    def note(self, text: str) -> None:
        self.journal.add("note", text)

    def fact(self, name: str) -> int | str:
        """Of the device. A device that differs in it gets a run of its own."""
        self.journal.add("asked", name)
        value: int | str = self.job.gpu[name]
        return value

    def refuse(self, message: str) -> NoReturn:
        self.journal.add("refusal", message)
        end_command(self.scratch)
        os._exit(2)

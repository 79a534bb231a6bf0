"""What runcast asks of the process that keeps a script, and what that answers."""

import os
import select
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread


@dataclass(frozen=True, slots=True)
class IsolationRequest:
    command: list[str]
    scratch: str
    work_folders: list[str]  # where the script is likely to write, with the working folder first
    allow_network: bool
    allow_weak_isolation: bool
    lifeline: int  # a pipe, which becomes readable when runcast has no more use for the script, or has died
    answer: int  # a pipe, for the `Ending`


@dataclass(frozen=True, slots=True)
class Ending:
    status: int | None = None  # as subprocess gives it. None if the command was not started
    refused_hosts: list[str] = field(default_factory=list)
    not_isolated_because: str = ""


def run_command(request: IsolationRequest, environment: dict[str, str], working_folder: str | None = None) -> int:
    """Run it until it ends or the lifeline is cut, and then end the workers that it left behind."""
    process = subprocess.Popen(request.command, env=environment, cwd=working_folder, start_new_session=True)

    def end_all() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def watch_lifeline() -> None:
        wait_for_lifeline(request)
        end_all()

    Thread(target=watch_lifeline, daemon=True).start()
    status = process.wait()
    end_all()
    return status


def wait_for_lifeline(request: IsolationRequest) -> None:
    watch = select.poll()
    watch.register(request.lifeline, select.POLLIN)
    watch.poll()


def environment_behind_gateway(port: int) -> dict[str, str]:
    """A proxy could not be reached, and a note would name it in place of the host behind it."""
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return direct | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_DISABLE_XET": "1"}

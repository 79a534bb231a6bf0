"""Each command on a small and a large input, through each interface that has it, against `import torch`.

    python benchmarks/command_speed.py DATA [--only WORD]

The command line and Python are whole processes. The page is one request to a server that has answered nothing like it.
Every question starts with an empty cache. Commands that measure, such as `bench`, take as long as they are told to.
"""

import argparse
import compileall
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
from process_usage import usage_of

import runcast

SCRIPT = Path(__file__).parents[1] / "examples" / "train_gpt.py"


class Asked(NamedTuple):
    command: str
    subject: str | Path | None
    options: dict[str, Any]
    page: str = ""

    def words(self) -> list[object]:
        flags = [word for name, value in self.options.items() for word in (f"--{name.replace('_', '-')}", value)]
        return [*self.command.split(), *flags, *filter(None, [self.subject])]

    def python(self) -> str | None:
        if self.command not in ("predict", "profile", "simulate", "plan", "explain", "run"):
            return None
        subject = self.subject and str(self.subject)
        return f"import runcast; str(runcast.{self.command}({subject!r}, **{self.options!r}))"


def questions(data: Path) -> Iterator[Asked]:
    long = {"mode": "generate", "batch": 16, "seq": 6000, "new_tokens": 1000, "engine": "vllm", "tp": 8}
    yield Asked("predict", "distilbert", {"on": "l4"}, "predict")
    yield Asked("predict", "glm-4.6", {**long, "on": "all"}, "predict")
    yield Asked("profile", "resnet-18", {})
    yield Asked("profile", "kimi-k2", {"mode": "train", "seq": 1000})
    yield Asked("simulate", "llama-3.2-3b", {"rate": 2, "on": "l4"}, "simulate")
    yield Asked("simulate", "glm-4.6", {"rate": 40, "tp": 8, "dp": 4, "num_requests": 50_000, "on": "b200"}, "simulate")
    yield Asked("plan", "bert-large", {"max_devices": 2}, "plan")
    yield Asked("plan", "qwen2.5-72b", {"mode": "generate", "seq": 2000, "new_tokens": 500}, "plan")
    yield Asked("plan", "mixtral-8x7b", {"mode": "train", "global_batch": 512, "max_devices": 256}, "plan")
    yield Asked("plan", "llama-3.2-1b", {"rate": 5, "on": "l4"}, "plan")
    yield Asked("plan", "minimax-m2.5", {"rate": 100, "seq": 2000}, "plan")
    yield Asked("plan", "llama-3.2-3b", {"engine": "llama.cpp", "on": "m2"}, "local")
    yield Asked("plan", None, {"engine": "llama.cpp", "on": "rtx-3090"}, "local")
    yield Asked("explain", data / "traces/holistic-trace-analysis/a100-one-triton-kernel.json.gz", {})
    yield Asked("explain", data / "traces/tracelens/mi300x-owlv2-large.json.gz", {"on": "all"})
    yield Asked("run", SCRIPT, {"on": "l4"})
    yield Asked("run", SCRIPT, {"on": "all", "gpus": 64})
    yield Asked("devices", None, {})
    yield Asked("prices", None, {})
    yield Asked("results list", None, {})
    yield Asked("blocks predict", "480fafc04801d8", {"cpu": "skl"})
    yield Asked("--help", None, {})


@contextmanager
def empty_home() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as home:
        yield os.environ | {"RUNCAST_HOME": home}


def process_seconds(*words: object) -> float:
    with empty_home() as environment:
        return usage_of([sys.executable, *words], environment).wall_seconds


def page_seconds(asked: Asked) -> float | None:
    """None if the server's limits refuse it. The first request starts the server's worker, and is not timed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-m", "runcast", "serve", "--port", str(port)]
    query = {**asked.options, **({"model": asked.subject} if asked.subject else {})}
    transport = httpx.HTTPTransport(retries=8)
    with (
        empty_home() as environment,
        subprocess.Popen(serve, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1/answers/", transport=transport, timeout=600) as client,
    ):
        try:
            client.get("predict", params={"model": "alexnet", "on": "t4"}).raise_for_status()
            start = time.perf_counter()
            is_answered = client.get(asked.page, params=query).is_success
            return time.perf_counter() - start if is_answered else None
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", metavar="WORD", help="Only the questions that hold it.")
    arguments = parser.parse_args()
    compileall.compile_dir(runcast.__path__[0], quiet=1)  # as pip does when it installs
    torch_seconds = median(process_seconds("-c", "import torch") for _ in range(5))
    print(f"Times `import torch`, which takes {torch_seconds:.2f} s\ncommand  Python    page")
    for asked in questions(arguments.data):
        text = " ".join(each.name if isinstance(each, Path) else str(each) for each in asked.words())
        if arguments.only not in text:
            continue
        times = [
            process_seconds("-m", "runcast", *asked.words()),
            (code := asked.python()) and process_seconds("-c", code),
            asked.page and page_seconds(asked),
        ]
        print(*(f"{each / torch_seconds:7.2f}" if each else f"{'-':>7}" for each in times), "", text, flush=True)


if __name__ == "__main__":
    main()

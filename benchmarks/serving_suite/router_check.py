"""Parses each command of vLLM's or SGLang's router that it is given. It runs in the router's own environment."""

import sys
from importlib import import_module

from verdicts import print_verdicts


def parse(words: list[str]) -> None:
    package = "vllm_router" if words[0] == "vllm-router" else "sglang_router"
    import_module(f"{package}.launch_router").parse_router_args(words[words.index("--policy") :])


if __name__ == "__main__":
    sys.exit(print_verdicts("The router", parse))

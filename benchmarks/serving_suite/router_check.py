"""Parses each command of vLLM's or SGLang's router that it is given. It runs in the router's own environment."""

import shlex
import sys
from importlib import import_module


def main() -> int:
    refused = 0
    for command in sys.argv[1:]:
        words = shlex.split(command)
        package = "vllm_router" if words[0] == "vllm-router" else "sglang_router"
        try:
            import_module(f"{package}.launch_router").parse_router_args(words[words.index("--policy") :])
            verdict = "accepts"
        except (ValueError, SystemExit) as error:
            verdict, refused = f"REFUSES ({error})", refused + 1
        print(f"{package} {verdict}: {command}", flush=True)
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Parses each command of an SGLang server that it is given. It runs in SGLang's own environment.

SGLang checks its settings against each other only once it has looked at a GPU, so that is not covered.
"""

import argparse
import shlex
import sys

import sglang
from sglang.srt.server_args import ServerArgs


def main() -> int:
    parser, refused = argparse.ArgumentParser(allow_abbrev=False), 0
    ServerArgs.add_cli_args(parser)
    for command in sys.argv[1:]:
        words = shlex.split(command)
        try:
            parser.parse_args(words[words.index("sglang.launch_server") + 1 :])
            verdict = "accepts"
        except SystemExit:
            verdict, refused = "REFUSES", refused + 1
        print(f"SGLang {sglang.__version__} {verdict}: {command}", flush=True)
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Parses each command of an SGLang server that it is given. It runs in SGLang's own environment.

SGLang checks its settings against each other only once it has looked at a GPU, so that is not covered.
"""

import argparse
import sys

import sglang
from sglang.srt.server_args import ServerArgs
from verdicts import print_verdicts


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)

    def parse(words: list[str]) -> None:
        parser.parse_args(words[words.index("sglang.launch_server") + 1 :])

    return print_verdicts(f"SGLang {sglang.__version__}", parse)


if __name__ == "__main__":
    sys.exit(main())

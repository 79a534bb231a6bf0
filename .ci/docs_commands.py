"""Runs the commands of the manual, and checks its samples of their output.

A page's `sh` blocks run top to bottom in an empty folder, with the runcast that stands beside this Python. So do the
README's `python` blocks. `shell` blocks are not run.

A `text` block that directly follows one of those blocks is a sample: it must be what that block prints on stdout.
A line of "..." stands for any lines. Put a sentence before output that depends on the machine, and it is no sample.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import SequenceMatcher, unified_diff
from pathlib import Path

ROOT = Path(__file__).parents[1]
# These pages time this machine, so nothing runs beside them.
TIMED_PAGES = {"blocks.md", "measure.md", "place.md", "results.md"}
GAP = "...\n"
END_OF_BLOCK = "--- the end of a block of the manual ---"
BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```\n(?:\n*```text\n(?P<sample>.*?)^```\n)?", re.MULTILINE | re.DOTALL
)


@dataclass(frozen=True)
class Block:
    commands: str
    sample: str | None
    sample_span: tuple[int, int]  # in the page's text


def blocks_of(text: str, runs_python: bool) -> list[Block]:
    blocks = []
    for match in BLOCK.finditer(text):
        if match["language"] == "sh":
            commands = match["code"]
        elif match["language"] == "python" and runs_python:
            commands = f"python - <<'END_OF_PYTHON'\n{match['code']}END_OF_PYTHON\n"
        else:
            continue
        blocks.append(Block(commands, match["sample"], match.span("sample")))
    return blocks


def run_blocks(blocks: list[Block], home: Path | None) -> subprocess.CompletedProcess[str]:
    script = "".join(f"{block.commands}echo '{END_OF_BLOCK}'\n" for block in blocks)
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RUNCAST_HOME": str(home or Path(folder, "home")),
            "COLUMNS": "100",
            "PYTHONIOENCODING": "utf-8",
        }
        command = ["bash", "-exc", script]
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8"
        )


def parts_of(sample: str) -> list[str]:
    """The runs of lines between a sample's gaps. One is empty where the sample starts or ends with a gap."""
    return re.split(f"^{re.escape(GAP)}", sample, flags=re.MULTILINE)


def is_true(sample: str, output: str) -> bool:
    pattern = r"(?:.*\n)*?".join(re.escape(part) for part in parts_of(sample))
    return re.fullmatch(pattern, output) is not None


def retaken(sample: str, output: str) -> str:
    """Each part of the sample becomes as many whole paragraphs of the output, from the one most like its first."""
    if len(parts := parts_of(sample)) == 1:
        return output
    paragraphs = output.rstrip("\n").split("\n\n")
    new_sample, taken = "", 0
    for number, part in enumerate(parts):
        if not part.strip() or taken == len(paragraphs):
            continue
        old = part.strip("\n").split("\n\n")
        start = 0
        if number > 0:
            start = max(range(taken, len(paragraphs)), key=lambda at: likeness(old[0], paragraphs[at]))
        if start > taken:
            new_sample += GAP
        elif new_sample:
            new_sample += "\n"
        new_sample += "\n\n".join(paragraphs[start : start + len(old)]) + "\n"
        taken = min(start + len(old), len(paragraphs))
    return new_sample + (GAP if taken < len(paragraphs) else "")


def likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one.split(), other.split()).ratio()


def check_page(page: Path, *, samples: str = "check", home: Path | None = None) -> bool:
    """Runs a page and prints what is wrong with it. `samples` is "check", "write" or "ignore"."""
    text = page.read_text(encoding="utf-8")
    blocks = blocks_of(text, runs_python=page.name == "README.md")
    result = run_blocks(blocks, home)
    if result.returncode:
        print(f"{page.name}: FAILED", result.stdout[-2000:], result.stderr[-4000:], sep="\n", flush=True)
        return False

    outputs = [output.strip("\n") + "\n" for output in result.stdout.split(f"{END_OF_BLOCK}\n")[:-1]]
    stale = [
        (block, retaken(block.sample, output))
        for block, output in zip(blocks, outputs, strict=True)
        if block.sample is not None and samples != "ignore" and not is_true(block.sample, output)
    ]
    if not stale:
        print(f"{page.name}: ran", flush=True)
    elif samples == "write":
        if page.read_text(encoding="utf-8") != text:
            print(f"{page.name}: FAILED, since it was edited while its commands ran", flush=True)
            return False
        for block, new_sample in reversed(stale):
            start, end = block.sample_span
            text = text[:start] + new_sample + text[end:]
        page.write_text(text, encoding="utf-8")
        print(f"{page.name}: retook {len(stale)} of its samples", flush=True)
    else:
        changes = [
            "".join(unified_diff(block.sample.splitlines(True), new_sample.splitlines(True), "sample", "output"))
            for block, new_sample in stale
        ]
        print(f"{page.name}: FAILED, since a sample is stale. --write retakes it.", *changes, sep="\n", flush=True)
        return False
    return True


def has_samples(page: Path) -> bool:
    blocks = blocks_of(page.read_text(encoding="utf-8"), runs_python=page.name == "README.md")
    return any(block.sample is not None for block in blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, help="default: the README and every page under docs/")
    parser.add_argument("--write", action="store_true", help="run only the pages with samples, and retake stale ones")
    parser.add_argument("--workers", type=int, default=2, help="how many pages run at once")
    arguments = parser.parse_args()

    pages = arguments.pages or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if arguments.write:
        pages = [page for page in pages if has_samples(page)]

    def check(page: Path) -> bool:
        return check_page(page, samples="write" if arguments.write else "check")

    with ThreadPoolExecutor(arguments.workers) as pool:
        passed = list(pool.map(check, [page for page in pages if page.name not in TIMED_PAGES]))
    passed += [check(page) for page in pages if page.name in TIMED_PAGES]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

"""The script that runs the manual's commands and keeps its samples true."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "docs_commands.py"
REPORT = r"printf 'It takes 2 s.\n\nGPU Time\nl4 2 s\n\nStart it with:\nserve --tp 2\n\n- A note.\n'"


def page_with(sample, command=REPORT):
    return f"# A page\n\n```sh\necho before\n```\n\n```sh\n{command}\n```\n\n```text\n{sample}```\n\nThe end.\n"


@pytest.fixture
def check(tmp_path):
    """check(text, *flags) gives the script's exit status on that page, and the page as the script leaves it."""

    def run(text, *flags, name="page.md"):
        (page := tmp_path / name).write_text(text)
        done = subprocess.run([sys.executable, SCRIPT, *flags, page], capture_output=True, text=True)
        assert not done.stderr
        return done.returncode, page.read_text()

    return run


@pytest.mark.parametrize(
    ("sample", "status"),
    [
        ("It takes 2 s.\n\nGPU Time\nl4 2 s\n...\n", 0),
        ("...\nl4 2 s\n...\n- A note.\n", 0),
        ("It takes 3 s.\n...\n", 1),
        ("It takes 2 s.\n", 1),  # lines are left out with no mark
        ("...\n- A note.\n...\nl4 2 s\n...\n", 1),  # in another order
        ("...\n4 2 s\n...\n", 1),  # a part of a line
        ("...\nbefore\n...\n", 1),  # another block's output
    ],
)
def test_a_sample_must_be_what_its_block_prints(check, sample, status):
    assert check(page_with(sample)) == (status, page_with(sample))


@pytest.mark.parametrize(
    ("stale", "fresh"),
    [
        ("It takes 9 s.\n\nGPU Time\nl4 9 s\n...\n", "It takes 2 s.\n\nGPU Time\nl4 2 s\n...\n"),
        ("It takes 9 s.\n...\nStart it with:\nserve\n...\n", "It takes 2 s.\n...\nStart it with:\nserve --tp 2\n...\n"),
        ("Old.\n", "It takes 2 s.\n\nGPU Time\nl4 2 s\n\nStart it with:\nserve --tp 2\n\n- A note.\n"),
    ],
)
def test_writing_retakes_the_paragraphs_that_a_sample_shows(check, stale, fresh):
    assert check(page_with(stale), "--write") == (0, page_with(fresh))
    assert check(page_with(fresh))[0] == 0


def test_a_command_that_fails_fails_its_page_and_writes_nothing(check):
    text = page_with("Old.\n", command="false\necho new")
    assert check(text, "--write") == (1, text)


def test_a_shell_block_is_not_run_and_text_after_a_sentence_is_no_sample(check):
    assert check("```shell\nfalse\n```\n\n```sh\necho 1 ms\n```\n\nHere it took:\n\n```text\n2 ms\n```\n")[0] == 0


def test_the_python_of_the_readme_runs(check):
    assert check("```python\nprint(1 + 1)\n```\n\n```text\n2\n```\n", name="README.md")[0] == 0
    assert check("```python\nraise ValueError\n```\n", name="README.md")[0] == 1

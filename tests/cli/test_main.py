"""What all commands have in common."""

import os
import signal
import subprocess
import sys

import pytest
import typer

from runcast.cli.command_tree import build_app


def leaves(command, path=()):
    children = getattr(command, "commands", {})
    return [leaf for name, child in children.items() for leaf in leaves(child, (*path, name))] or [(path, command)]


COMMANDS = dict(leaves(typer.main.get_command(build_app())))


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_shows_an_example_and_fits_80_columns(cli, path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(*path, "--help")
    assert result.status == 0
    assert f"runcast {' '.join(path)}" in result.stdout.split("\n", 1)[1]
    assert [line for line in result.stdout.splitlines() if len(line) > 80] == []


def test_every_command_that_prints_a_result_takes_json():
    flags = {path: {flag for each in command.params for flag in each.opts} for path, command in COMMANDS.items()}
    assert [path for path in COMMANDS if "--json" not in flags[path]] == [("serve",)]
    assert [path for path in COMMANDS if ("-o" in flags[path]) > ("--overwrite" in flags[path])] == []


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["devices"], ["results", "list"]], ids=" ".join)
def test_light_commands_never_import_torch(arguments):
    code = "import sys; sys.modules['torch'] = None; from runcast.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("profile gpt2 --batch 0", "batch must be"),
        ("profile gpt2 --measure --dtype fp7", "unknown dtype"),
        ("predict gpt2 --on t4 --mode fly", "unknown mode"),
        ("predict gpt2 --on t4 --tp 0", "tp must be"),
        ("predict gpt2 --on t4 --html .", "folder"),
        ("predict gpt2 --on t4 --measured l4=1s --advice", "leave --measured out"),
        ("simulate gpt2 --on t4 --rate 5 --quantize int3", "unknown quantize"),
        ("simulate gpt2 --on t4 --rate 5 --engine fast", "unknown engine"),
        ("simulate gpt2 --on t4 --rate 5 --concurrency 5", "concurrency"),
        ("plan gpt2 --max-devices 0", "--max-devices must be"),
        ("plan gpt2 --dtype fp7", "unknown dtype"),
        ("plan gpt2 --rate 5 --kv-cache-dtype fp7", "unknown --kv-cache-dtype"),
        ("run train.py", "train.py"),
        ("run --gpus 0 train.py", "gpus must be"),
        ("bench gpt2 --mode fly", "unknown mode"),
        ("place gpt2 --batch 0", "batch must be"),
        ("record --model gpt2 --batch 0 -o a.csv", "batch must be"),
    ],
)
def test_bad_options_are_refused_before_any_model_is_built(cli, monkeypatch, tmp_path, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.GPT2Config.__init__", lambda *_, **__: pytest.fail("it built the model"))
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *_, **__: pytest.fail("it started a process"))
    refused = cli(*arguments.split())
    assert (refused.status, cause in refused.stderr) == (2, True), refused.stderr


def test_the_shell_completes_commands():
    request = {"_RUNCAST_COMPLETE": "complete_bash", "COMP_WORDS": "runcast pl", "COMP_CWORD": "1"}
    result = subprocess.run([sys.executable, "-m", "runcast"], env=os.environ | request, capture_output=True, text=True)
    assert result.stdout.split() == ["plan", "place"]


def test_output_in_a_pipe_is_plain_and_survives_an_ascii_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(
        [sys.executable, "-m", "runcast", "devices"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "h100-sxm" in result.stdout
    assert all(line == line.rstrip() and len(line) <= 80 and "\x1b" not in line for line in result.stdout.splitlines())


def test_ctrl_c_ends_without_a_traceback(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import sys, time\ndef make():\n    print('building', file=sys.stderr, flush=True)\n    time.sleep(300)\n"
    )
    command = [sys.executable, "-m", "runcast", "profile", f"{tmp_path / 'slow.py'}:make"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        next(line for line in process.stderr if "building" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130


@pytest.mark.parametrize("group", [(), ("results",), ("blocks",)])
def test_no_summary_is_cut_short(cli, group, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in cli(*group, "--help").stdout.partition("Commands:")[2]


@pytest.mark.parametrize("becomes", ["raise", "raise ImportError from None"])
def test_ctrl_c_while_libraries_load_exits_quietly(tmp_path, becomes):
    lines = ["import signal", "try: signal.raise_signal(signal.SIGINT)", f"except KeyboardInterrupt: {becomes}"]
    (tmp_path / "typer.py").write_text("\n".join(lines))
    start = "import signal; signal.signal(2, signal.default_int_handler); from runcast.cli.main import main; main()"
    ended = subprocess.run([sys.executable, "-c", start, "devices"], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, "")

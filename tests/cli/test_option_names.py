"""A message names only options that its reader can give."""

import ast
import re
from pathlib import Path

import pytest
import typer

import runcast
from runcast.cli.command_tree import build_app
from runcast.views.option_names import with_flags

SOURCE = Path(runcast.__file__).parent
COMMANDS = typer.main.get_command(build_app()).commands

PRICING = ("predict", "run", "explain", "plan", "simulate")
BUILDING = ("predict", "plan", "simulate", "profile", "bench", "place")
# The commands that can show the messages of each part of the source. The longest prefix decides.
READERS = {
    "hardware/": PRICING,
    "hardware/catalogue.py": ("calibrate",),
    "jobs/explain": ("explain",),
    "jobs/local/": ("predict", "plan"),
    "jobs/measurements.py": ("predict", "run"),
    "jobs/planning/": ("plan",),
    "jobs/planning/advice.py": ("predict",),
    "jobs/planning/advice_": ("run",),
    "jobs/prediction/": ("predict", "run", "plan"),
    "jobs/prediction/script_prediction.py": ("run",),
    "jobs/prediction/trace_prediction.py": ("predict", "explain"),
    "jobs/run.py": ("run",),
    "jobs/saved_run.py": ("run",),
    "jobs/script_check.py": ("run",),
    "jobs/serving/": ("simulate", "plan"),
    "jobs/simulate.py": ("simulate", "plan"),
    "runtimes/local/outline.py": ("predict", "plan"),
    "runtimes/parallel/": ("predict", "run", "plan"),
    "runtimes/passes/": ("predict", "run", "plan"),
    "runtimes/passes/multi_token_prediction.py": ("predict", "plan"),
    "sources/emulation/": ("run",),
    "sources/profiler/": ("explain", "predict", "run"),
    "sources/script.py": ("run",),
    "sources/workloads/": BUILDING,
    "step/": PRICING,
    "step/job.py": ("predict", "plan"),
    "step/local.py": ("predict", "plan"),
    "views/reports/advice.py": ("predict",),
    "views/reports/explanation.py": ("explain",),
    "views/reports/local.py": ("predict", "plan"),
    "views/reports/plan": ("plan",),
    "views/reports/prediction.py": ("predict", "run"),
    "views/reports/script.py": ("run",),
    "views/reports/simulation.py": ("simulate",),
}
# Flags of other programs, and the one that `without_workload_flags` takes out for a script or a trace.
NOT_OURS = re.compile(
    r"`[^`]*`|vLLM's --[\w-]+|--max-concurrency|--split-mode|\[\"--batch\"|Try --dtype (fp16|fp32 or bf16|\(\.\+\)\\)\."
)


def flags_of(command):
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def named_flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]", NOT_OURS.sub("", text)))


def messages_in(path):
    """Its sentences, without docstrings and the help of options."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = [node for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    skipped += [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "option"]
    joined = [node for node in nodes if isinstance(node, ast.JoinedStr)]
    hidden = {id(inner) for node in skipped for inner in ast.walk(node)}
    parts = {id(part) for node in joined for part in node.values}
    for node in nodes:
        if id(node) in hidden or id(node) in parts:
            continue
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_no_message_names_a_flag_that_a_command_which_shows_it_lacks():
    flags, lacking, checked = {name: flags_of(command) for name, command in COMMANDS.items()}, [], 0
    for path in SOURCE.rglob("*.py"):
        place = path.relative_to(SOURCE).as_posix()
        if prefixes := [prefix for prefix in READERS if place.startswith(prefix)]:
            for message in messages_in(path):
                named = named_flags(message) if len(message.split()) > 2 else set()
                checked += bool(named)
                lacking += [(name, place, message) for name in READERS[max(prefixes, key=len)] if named - flags[name]]
    assert lacking == []
    assert checked > 30


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if not hasattr(command, "commands")])
def test_the_help_of_an_option_names_only_flags_of_its_command_and_is_never_empty(name):
    command = COMMANDS[name]
    helps = {each.opts[0]: each.help or "" for each in command.params if each.param_type_name == "option"}
    assert {flag: text for flag, text in helps.items() if named_flags(text) - flags_of(command)} == {}
    assert [flag for flag, text in helps.items() if not text or text.startswith("Default")] == []


def test_a_script_is_told_to_change_its_code_where_a_model_gets_a_flag(cli, tmp_path, llama):
    llama().save(saved := tmp_path / "saved.json")
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(8, 8).cuda().bfloat16()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for _ in range(3):\n"
        "    model(torch.ones(2, 8).cuda().bfloat16()).sum().backward()\n"
        "    optimizer.step()\n"
    )
    for refused in (cli("run", "--allow-weak-isolation", "--on", "t4", script), cli("predict", saved, "--on", "t4")):
        assert "t4 has no bf16" in refused.stderr
        assert ("--dtype" in refused.stderr, "own code to fp16" in refused.stderr) == (False, True)
    assert "Try --dtype fp16" in cli("predict", "distilgpt2", "--dtype", "bf16", "--on", "t4").stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("predict gpt2 --on l4 --mode train --shard fsdp", "Set --dp to 2 or more"),
        ("predict gpt2 --on l4 --lora-dropout 0.1", "--lora-dropout describe adapters. Give --lora-rank too"),
        ("profile gpt2 --new-tokens 4 --mode train", "--new-tokens needs --mode generate"),
        ("simulate gpt2 --on l4 --rate 1 --prefill-tp 2", "Give --prefill-replicas too"),
        ("plan distilgpt2 --on l4 --deadline 2d", "Give --tokens or --samples"),
    ],
)
def test_a_command_shows_pythons_keywords_as_its_flags(cli, arguments, expected):
    assert expected in cli(*arguments.split()).stderr


def test_python_keeps_its_keywords():
    with pytest.raises(runcast.RuncastError, match="Give lora_rank too"):
        runcast.predict("gpt2", on="l4", lora_dropout=0.1)


@pytest.mark.parametrize(
    "message",
    [
        "cannot read max_devices.csv, nor data/max_devices.",
        'unknown column "max_devices".',
        "model.py failed: TypeError: max_devices is not defined. Set tp first.",
        "Give the model's tp and dp.",
        "Raise gpu_memory_utilization, which this command lacks.",
    ],
)
def test_other_peoples_text_and_plain_words_stay_as_they_are(message):
    assert with_flags(message, {"max_devices": "--max-devices", "tp": "--tp"}) == message


def test_a_keyword_becomes_the_flag_that_it_really_has():
    flags = {"max_job_seconds": "--deadline", "tp": "--tp"}
    assert with_flags("tp=3 misses max_job_seconds.", flags) == "--tp 3 misses --deadline."

"""Every report opens with one sentence. One table follows, and --verbose has the rest."""

import json
import re
from pathlib import Path

import pytest
import typer

import runcast
from runcast.base.units import format_seconds
from runcast.cli.command_tree import build_app
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.prediction.predictor import predict_job
from runcast.views.notes import ROUTINE
from runcast.views.reports.prediction import prediction_report

SCRIPT = """
import torch
model = torch.nn.Linear(4096, 4096, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(100):
    model(torch.ones(64, 4096).cuda()).sum().backward()
    optimizer.step()
    print("the script's own line")
"""
TIME = r"about [\d.]+ [mu]?s \(80% interval [^)]+\)"
LOAD = "--rate 5 --seq 128 --new-tokens 16"
QUESTIONS = {
    "predict {forward} --on l4": rf"fits on l4: a forward pass takes {TIME}, and a million tokens cost \$",
    "predict {generate} --on l4,t4": rf"fits on 1 of 2 devices: a whole generation takes {TIME} on l4",
    "predict {forward} --on all": rf"fits on \d+ of \d+ devices: a forward pass takes {TIME} on \S+, the fastest",
    "predict {large} --on l4 --no-advice": r"does not fit on l4: it needs [\d.]+ GiB, and l4 has 22 GiB\.$",
    "predict qwen3-8b --engine llama.cpp --quantize q4_k_m --on m4-pro": r"fits on m4-pro: it generates about \d+ tok",
    "predict qwen3-32b --engine mlx --quantize mlx-8bit --on m1": r"does not fit on m1: it needs",
    "run --allow-weak-isolation --on l4 {script}": rf"train.py \(16.8 M parameters\) fits on l4: .*{TIME}.* for \$",
    f"simulate {{generate}} --on l4 {LOAD}": rf"fits and keeps up on l4: .*first token takes {TIME}.* cost \$",
    "simulate {generate} --on l4 --rate 5k --seq 2000": r"is overloaded on l4: it holds [\d.]+ requests a second",
    "plan {forward} --on l4,a10 --max-devices 1": rf"The best plan for .* it fits, and a forward pass takes {TIME}",
    "plan {forward} --on l4 --max-devices 1 --max-latency 1us": r"No plan with up to 1 device meets every limit: ",
    f"plan {{generate}} --on l4 {LOAD}": rf"The best plan for .* is 1 x l4, for \$[\d.]+ an hour: .*{TIME}",
    "plan qwen3-8b --engine llama.cpp --on rtx-3060": r"Run qwen3-8b in \S+ on rtx-3060: it fits .* \(80% interval",
    "profile {forward}": r"has [\d.]+ M parameters; a forward pass takes [\d.]+ G MACs",
    "devices show l4": r"l4 has 22 GiB of memory at 300 GB/s",
}


@pytest.fixture(scope="module")
def files(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    workloads = {
        "forward": {},
        "generate": {"mode": "generate", "batch": 2, "seq": 8, "new_tokens": 3},
        "large": {"mode": "train", "batch": 16, "seq": 4096},
    }
    for name, options in workloads.items():
        llama(**options).save(folder / f"{name}.json")
    (folder / "train.py").write_text(SCRIPT)
    return {name: folder / f"{name}.json" for name in workloads} | {"script": folder / "train.py"}


@pytest.fixture
def ask(cli, files, monkeypatch):
    """ask(question, *flags) puts the flags before any script. No line is wrapped unless `columns` is small."""

    def run(question, *flags, columns=1000):
        monkeypatch.setenv("COLUMNS", str(columns))
        *words, last = [word.format(**files) for word in question.split()]
        return cli(*([*words, *flags, last] if words[0] == "run" else [*words, last, *flags])).stdout

    return run


def figures_in(text):
    return set(re.findall(r"\d[\d.,]*\d|\d", text))


@pytest.mark.parametrize("question", QUESTIONS)
def test_one_sentence_answers_and_one_table_follows_on_a_single_screen(ask, question):
    first_line = ask(question).splitlines()[0]
    assert re.search(QUESTIONS[question], first_line)
    assert (first_line[-1], ". " in first_line) == (".", False)
    lines = ask(question, columns=80).splitlines()
    assert sum(line.startswith("───") for line in lines) == 1
    assert len(lines) <= 27


@pytest.mark.parametrize("question", [each for each in QUESTIONS if not each.startswith(("devices", "run"))])
def test_verbose_has_the_same_answer_and_more(ask, question):
    brief, whole = ask(question), ask(question, "-v")
    assert whole.splitlines()[0] == brief.splitlines()[0]
    assert len(whole) > len(brief)
    assert figures_in(re.sub(r"These are .*", "", brief)) <= figures_in(whole)
    assert ("--verbose" in brief, "--verbose" in whole) == (True, False)


def test_every_command_with_a_report_takes_verbose():
    def lacking(command, path):
        if children := getattr(command, "commands", None):
            return [each for name, child in children.items() for each in lacking(child, (*path, name))]
        return [] if any(each.opts == ["--verbose", "-v"] for each in command.params) else [" ".join(path)]

    without_a_report = ("serve", "results export", "results import", "results push", "results pull", "results retract")
    found = lacking(typer.main.get_command(build_app()), ())
    assert [name for name in found if not name.startswith((*without_a_report, "results token"))] == []


def test_what_does_not_fit_has_no_time_among_the_figures_that_head_a_page(files):
    results = [predict_job(job) for job in parse_jobs(str(files["large"]), ["l4", "b300"], {})]
    small, large = prediction_report(results).figures
    assert (small.value, large.value) == ("Does not fit", format_seconds(results[1].prediction.seconds))


def test_the_source_of_many_prices_stands_once(ask):
    brief, whole = ask("predict {forward} --on l4,a10,h100-sxm"), ask("predict {forward} --on l4,a10,h100-sxm", "-v")
    assert brief.count("US dollars") == 1
    assert all(
        re.search(rf"{name} costs \$[\d.]+ an hour \(US dollars on", whole) for name in ("l4", "a10", "h100-sxm")
    )


@pytest.mark.parametrize(
    "question",
    [
        "predict {forward} --on l4 --tokens 1B",
        "plan {forward} --on l4 --max-devices 1 --tokens 1B --budget 900",
        f"simulate {{generate}} --on l4 {LOAD}",
        f"plan {{generate}} --on l4 {LOAD}",
        "predict qwen3-8b --engine llama.cpp --quantize q4_k_m --on l4",
        "prices",
    ],
)
def test_a_price_in_another_currency_is_never_shown_as_dollars(ask, question):
    text = ask(f"{question} --price l4=0.70€", "-v")
    assert ("EUR " in text.splitlines()[0], "$" in text, "dollars" in text) == (True, False, False)


def test_json_names_the_currency(ask):
    for price, currency in (("l4=0.70", "USD"), ("l4=0.70€", "EUR")):
        (l4,) = json.loads(ask(f"predict {{forward}} --on l4 --price {price}", "--json"))
        assert (l4["price_per_hour"], l4["currency"]) == (0.7, currency)


def test_a_limit_that_is_barely_missed_never_reads_as_met(ask, files):
    found = runcast.predict(files["forward"], on="l4")
    limits = {
        "--max-latency": f"{found.high_seconds * 0.99999:.12f}s",
        "--max-memory": f"{found.peak_memory_bytes - 1}B",
        "--min-throughput": f"{found.tokens_per_second * found.seconds / found.high_seconds * 1.00001:.6f}",
    }
    for flag, limit in limits.items():
        text = ask("plan {forward} --on l4 --max-devices 1 --batch 1", flag, limit)
        allowed, reached = re.search(r"limit of ([\d.,]+) .*? with (?:up to |as few as )?([\d.,]+) ", text).groups()
        assert allowed != reached
        assert float(allowed.replace(",", "")) == pytest.approx(float(reached.replace(",", "")), rel=1e-3)


def test_a_near_miss_on_memory_and_a_doubt_are_noted_unasked(ask, files, tmp_path):
    found = runcast.predict(files["large"], on="b300")
    gibibytes = (found.peak_memory_bytes + found.headroom_bytes) / 2**30 * 1.02
    sheet = tmp_path / "gpu.toml"
    sheet.write_text(f'name = "snug"\nmem_gb = {gibibytes}\nmem_bw_gb_s = 900\nfp32_tflops = 50\nbf16_tflops = 200\n')
    ask(f"devices add {sheet}")
    text = ask("predict {large} --on snug --no-advice")
    assert ("It only just fits" in text, "Datasheet only" in text) == (True, True)
    assert "only just" not in ask("predict {large} --on b300 --no-advice")


def test_each_routine_note_is_still_written_somewhere():
    folder = Path(runcast.__file__).parent
    source = "".join(path.read_text() for path in folder.rglob("*.py") if path.name != "notes.py")
    assert [words for words in ROUTINE if words not in source] == []

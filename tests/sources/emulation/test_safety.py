import pytest
import torch

import runcast
from runcast.trace.summary import trace_of


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_a_busy_script_sees_its_gpus_and_changes_no_file(project):
    (project / "checkpoints").mkdir()
    torch.save(torch.nn.Linear(1024, 32).state_dict(), project / "checkpoints/best.pt")
    (project / "log.txt").write_text("kept")
    (project / "wandb.py").write_text("raise SystemExit('the real logger was imported')")
    before = contents(project)
    ran = runcast.run("busy.py", on="a100-sxm-40gb", gpus=8, nodes=2)
    assert contents(project) == before
    assert ran.profile.operators["optimizer_step"].calls == 2
    assert (ran.total_steps, trace_of(ran.profile).options.dtype) == (7 * 200, "amp-fp16")
    assert ran.loading_seconds >= 0.04
    assert any("loading is slower" in note for note in ran.notes)


@pytest.mark.parametrize(
    ("source", "message", "shown"),
    [
        ("def load():\n    return 1 / 0\nload()", r"failed at bad.py:2: ZeroDivisionError", 'bad.py", line 2, in load'),
        (
            "while True:\n    try: sum(range(99))\n    except BaseException: pass",
            r"no step within the limit of 1 s",
            "",
        ),
        ("import torch\ntorch.eye(2).to_sparse().cuda()", r"cannot stand in for at bad.py:2: sparse", ""),
        ("import torch\ntorch.optim.LBFGS([torch.ones(2).cuda()]).step(float)", r"at bad.py:2: L-BFGS", ""),
        ("import torch\ntorch.nn.Linear(999, 99)(torch.ones(999)).sum().backward()", r"on the CPU", ""),
    ],
)
def test_a_script_that_gives_no_step_gets_the_reason(project, capfd, source, message, shown):
    (project / "bad.py").write_text(source)
    with pytest.raises(runcast.RuncastError, match=message):
        runcast.run("bad.py", on="t4", timeout=1 if "limit" in message else None)
    output = capfd.readouterr().err
    assert shown in output
    assert "emulation" not in output


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("missing.py", {}, "no such file"),
        ("torchrun", {}, "torchrun is given no script"),
        ("train.py", {"gpus": 8, "nodes": 3}, "do not divide"),
        ("train.py", {"gpus": 10**6}, "over the limit"),
        ("train.py", {"tp": 2}, "the script decides"),
        ("train.py", {"args": "--batch 8"}, "must be a list"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(project, script, options, message):
    with pytest.raises(runcast.RuncastError, match=message):
        runcast.run(script, on="t4", **options)

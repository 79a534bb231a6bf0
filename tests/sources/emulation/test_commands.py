"""Each way to start training gives what the script gives by itself. The model's 64 x 64 weights show that it ran."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest

import runcast
from runcast.trace.summary import trace_of

WORKER = """
import json, os, sys
import torch
print("SEEN", json.dumps({"args": sys.argv[1:], "gpus": torch.cuda.device_count(), **os.environ}))
model = torch.nn.Linear(64, 64, bias=False).cuda()
if "RANK" in os.environ or "SLURM_PROCID" in os.environ:
    size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
    torch.distributed.init_process_group("nccl", rank=0, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
"""
# It needs no GPU, so the test takes no import of torch.
REPORTER = "import json, os, sys; print('SEEN', json.dumps({'args': sys.argv[1:], **os.environ}))"


@pytest.fixture
def files(project):
    def write(**texts):
        for name, text in texts.items():
            (project / ".".join(name.rsplit("_", 1))).write_text(dedent(text).lstrip("\n"))

    write(worker_py=WORKER, reporter_py=REPORTER)
    return write


def run(line, on="h100-sxm", **options):
    first, *args = line.split()
    return runcast.run(first, args, on=on, **options)


def seen_by_script(capfd):
    (line,) = [each for each in capfd.readouterr().err.splitlines() if each.startswith("SEEN ")]
    return json.loads(line.removeprefix("SEEN "))


def output_without_a_step(capfd, line, **options):
    with pytest.raises(runcast.RuncastError, match="took no step"):
        run(line, **options)
    return capfd.readouterr().err


def layout(prediction):
    return trace_of(prediction.profile).loop.layout


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("torchrun --standalone --nproc_per_node=4 reporter.py --nnodes 9", {}, (4, 4, ["--nnodes", "9"])),
        ("torchrun --nnodes 1:2 --nproc-per-node 8 --rdzv_backend c10d -m reporter", {}, (16, 8, [])),
        ("torchrun --nproc_per_node 8 reporter.py", {"nodes": 4}, (32, 8, [])),
        ("torchrun reporter.py", {"nodes": 2, "gpus_per_node": 4}, (8, 4, [])),
        ("torchrun --nproc_per_node 2 reporter.py", {"gpus": 16}, (16, 8, [])),
        ("CUDA_VISIBLE_DEVICES=0,1,5 torchrun --nproc_per_node gpu reporter.py", {}, (3, 3, [])),
        ("python -um torch.distributed.launch --nproc 2 reporter.py x", {}, (2, 2, ["--local-rank=0", "x"])),
        ("deepspeed --num_gpus 4 --num_nodes=2 reporter.py", {}, (8, 4, ["--local_rank=0"])),
        ("deepspeed --include localhost:2,3 --no_local_rank reporter.py", {}, (2, 2, [])),
        ("deepspeed --hostfile hosts.txt --exclude c reporter.py", {}, (12, 6, ["--local_rank=0"])),
    ],
)
def test_a_launcher_starts_rank_0_with_the_gpus_that_are_stated(files, capfd, line, options, expected):
    files(hosts_txt="a slots=6\nb slots=6 # new\nc slots=6\n")
    with pytest.raises(runcast.RuncastError, match="took no step"):
        run(line, **options)
    seen = seen_by_script(capfd)
    assert (int(seen["WORLD_SIZE"]), int(seen["LOCAL_WORLD_SIZE"]), seen["args"]) == expected


@pytest.mark.parametrize(
    ("directives", "options", "expected"),
    [
        ("--nodes=2\n#SBATCH --gres=gpu:h100:4  # four\n#SBATCH --ntasks-per-node 4", {}, "2 4 8"),
        ("-N 2 --gpus=8", {}, "2 4 2"),
        ("-N2 -n16\n\n# one each\n#SBATCH --gpus-per-task=1", {}, "2 8 16"),
        ("--gres gpu\ntrue\n#SBATCH --nodes=7", {}, "1 1 1"),
        ("--gpus-per-node=8 --ntasks-per-node=8", {"gpus": 32}, "4 8 32"),
    ],
)
def test_a_batch_file_gets_its_nodes_gpus_and_tasks(files, capfd, directives, options, expected):
    shown = "$(scontrol show hostnames $SLURM_JOB_NODELIST | wc -l) $(nvidia-smi -L | wc -l) $SLURM_NTASKS"
    files(job_sbatch=f"#!/bin/bash\n#SBATCH {directives}\nset -eu\nmodule load cuda\nsrun -l echo {shown}\n")
    assert output_without_a_step(capfd, "job.sbatch", **options).strip() == expected


def test_a_shell_file_is_followed_past_its_other_steps_and_changes_no_file(files, project, capfd):
    files(
        prepare_py="import sys; data = open('data.txt', 'w'); data.write(str('torch' in sys.modules))",
        go_sh="""
            set -e
            export PYTHONPATH=.
            pip install -r requirements.txt
            python prepare.py
            python -c 'import flash_attn_5' 2> /dev/null || true
            GPUS=$(python -c 'import torch; print(4 * torch.cuda.is_available())')
            nohup torchrun --nproc_per_node $GPUS worker.py $(cat data.txt) 2>&1 | tee log.txt &
            wait
            echo SEEN later
        """,
    )
    before = set(project.rglob("*"))
    ran = run("bash go.sh")
    seen = seen_by_script(capfd)
    assert (seen["args"], seen["gpus"], layout(ran).dp, ran.profile.params) == (["False"], 4, 4, 64 * 64)
    assert set(project.rglob("*")) == before
    assert not any("flash_attn_5" in note for note in ran.notes)


def test_a_console_script_that_starts_torchrun_itself_is_followed(files, project, capfd, monkeypatch):
    relaunch = "[sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node', '2', 'worker.py', *sys.argv[1:]]"
    (project / "bin").mkdir()
    (project / "bin/trainer").write_text(f"#!{sys.executable}\nimport subprocess, sys\nsubprocess.run({relaunch})")
    (project / "bin/trainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}")
    ran = run("RATE=3 trainer train x.yaml", gpus=8)
    seen = seen_by_script(capfd)
    assert (seen["args"], seen["RATE"], layout(ran).dp) == (["train", "x.yaml"], "3", 8)
    assert any("torchrun asks for 2 GPUs" in note and "given 8 GPUs" in note for note in ran.notes)


def test_an_accelerate_config_takes_effect(files):
    files(
        fsdp_yaml="""
            compute_environment: LOCAL_MACHINE
            distributed_type: FSDP
            fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: NO_WRAP, fsdp_reshard_after_forward: true}
            mixed_precision: bf16
            num_machines: 2
            num_processes: 8
            main_process_ip: 10.0.0.1
            main_process_port: 1234
        """,
        job_py="""
            import accelerate, torch
            accelerator = accelerate.Accelerator()
            model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False))
            model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            for step in range(4):
                accelerator.backward(model(torch.ones(8, 64, device="cuda")).sum())
                optimizer.step()
        """,
    )
    ran = run("accelerate launch --config_file fsdp.yaml job.py")
    assert (layout(ran).dp, layout(ran).shard, ran.profile.params) == (8, "fsdp", 64 * 64)
    assert not any("kept from reaching" in note for note in ran.notes)


def test_a_step_that_encodes_the_data_runs_in_full_for_the_one_that_trains(files):
    files(
        encode_py="""
            import torch
            model = torch.nn.Linear(8, 8).cuda().requires_grad_(False)
            print(len([model(torch.ones(4, 8).cuda()) for _ in range(99)]), file=open("count.txt", "w"))
        """,
        main_py="import os; os.mkdir('once'); assert open('count.txt').read() == '99\\n'; import worker",
        go_sh="python encode.py && python main.py",
    )
    ran = run("sh go.sh")
    assert (ran.profile.params, ran.total_steps) == (64 * 64, 4)


def test_the_other_ranks_that_a_script_starts_do_not_run(files, capfd):
    files(go_sh="for rank in 3 2 1 0; do RANK=$rank WORLD_SIZE=4 python reporter.py & done")
    with pytest.raises(runcast.RuncastError, match="took no step"):
        run("go.sh")
    assert seen_by_script(capfd)["RANK"] == "0"


def notebook(*cells):
    markdown = {"cell_type": "markdown", "source": ["# Title"]}
    return json.dumps({"cells": [markdown, *({"cell_type": "code", "source": cell} for cell in cells)], "nbformat": 4})


def test_a_notebook_runs_with_its_magics_and_its_lines_name_their_cells(files, project, capfd):
    cells = [
        ["%%capture\n", "!pip install \\\n", "  nothing-of-the-kind\n", "%matplotlib inline"],
        "size = (7\n% 4)\nif size:\n    words = !echo {size} $size\n%env WORDS={words}\nlen?",
        "%%writefile own.py\nWIDTH = 64",
        "%%time\nfrom own import WIDTH" + WORKER,
    ]
    (project / "job.ipynb").write_text(notebook(*cells))
    ran = run("job.ipynb")
    assert seen_by_script(capfd)["WORDS"] == "['3 3']"
    assert "job.ipynb, cell 5:13" in {op.line for op in trace_of(ran.profile).segments[0].ops}
    assert any("installs were skipped" in note for note in ran.notes)


def test_nvidia_smi_and_nvml_answer_for_each_device(files, capfd):
    files(
        ask_py="""
            from pynvml import *
            nvmlInit()
            print(nvmlDeviceGetCount(), nvmlDeviceGetMemoryInfo(nvmlDeviceGetHandleByIndex(1)).total > 39e9)
        """,
        go_sh="nvidia-smi -i 1 --query-gpu=index,compute_cap,memory.used --format=csv; python ask.py",
    )
    shown = output_without_a_step(capfd, "go.sh", on="a100-sxm-40gb", gpus=2)
    assert shown.splitlines() == ["index, compute_cap, memory.used [MiB]", "1, 8.0, 0 MiB", "2 True"]


def test_what_nvidia_smi_tells_counts_as_asked(files):
    files(
        job_py=WORKER.replace("64", "WIDTH").replace("import torch", "import torch; WIDTH = int(sys.argv[1]) // 10000"),
        go_sh="python job.py $(nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits)",
    )
    assert [each.profile.params for each in run("go.sh", on=["t4", "h100-sxm"])] == [1 * 1, 8 * 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bash fails.sh", r"second.py failed at second.py:1: KeyError.*Before that, first.py exited with status 3"),
        ("bash -c false", r"`bash -c false` ended with status 1"),
        ("sleep 99", r"`sleep 99` took no step within the limit of 1 s"),
        ("torchrun --nproc_per_node= worker.py", r'--nproc-per-node is "", and must be a whole number'),
        ("torchrun --nnodes 999999 --nproc_per_node 8 worker.py", r"over the limit"),
        ("torchrun missing.py", r"cannot run missing.py: there is no such file"),
        ("windows.sbatch", r"Windows line ends"),
        ("empty.ipynb", r"cannot read empty.ipynb as a Jupyter notebook"),
        ("python -m missing", r"missing is no module"),
        ("A=1", r"no command after the variables"),
    ],
)
def test_a_command_that_gives_no_step_gets_the_reason(files, project, line, message):
    files(first_py="exit(3)", second_py="{}[1]", fails_sh="python first.py; python second.py", empty_ipynb="{}")
    (project / "windows.sbatch").write_bytes(b"#!/bin/bash\r\n#SBATCH -N 2\r\nsrun python worker.py\r\n")
    with pytest.raises(runcast.RuncastError, match=message):
        run(line, timeout=1 if line.startswith("sleep") else None)


def test_under_weak_isolation_every_python_of_a_command_is_guarded(files, project, tmp_path):
    files(harm_py=f"open({str(tmp_path / 'beside')!r}, 'w')")
    no_namespaces = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
    words = ["unshare", "--user", "--map-root-user", "sh", "-ec", no_namespaces, "-", sys.executable, "-m", "runcast"]
    done = subprocess.run([*words, "run", "--allow-weak-isolation", "torchrun", "harm.py"], capture_output=True)
    assert b"under weak isolation, a script can write only" in done.stderr
    assert not (tmp_path / "beside").exists()

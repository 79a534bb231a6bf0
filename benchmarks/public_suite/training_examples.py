"""Scripts that train from scratch, and the examples that libraries ship, on made-up data."""

import json
from pathlib import Path

import numpy as np
from script_suite import projects

from public_suite.entry import PublicScript


def _token_files(folder: Path) -> None:
    for part in ("train", "val"):
        projects.write(folder / f"data/openwebtext/{part}.bin", np.zeros(10**6, np.uint16).tobytes())


def _token_shard(folder: Path) -> None:
    count = 10**6
    header = np.array([20240520, 1, count, *[0] * 253], np.int32)
    shard = header.tobytes() + np.zeros(count, np.uint16).tobytes()
    projects.write(folder / "dev/data/tinyshakespeare/tiny_shakespeare_val.bin", shard)
    projects.write(folder / "tiktoken.py", "get_encoding = str")  # the real one fetches its tables


def _pictures(paths: list[Path]) -> None:
    from PIL import Image

    for path in paths:
        Image.new("RGB", (256, 256)).save(projects.write(path, b""))


def _pictures_by_class(folder: Path) -> None:
    parts = {"train": 4096, "val": 512}
    _pictures([folder / f"imagenet/{part}/{at % 8}/{at}.jpg" for part, count in parts.items() for at in range(count)])


def _pets(folder: Path) -> None:
    _pictures([folder / f"images/breed{at % 37}_{at}.jpg" for at in range(4096)])


def _articles(folder: Path) -> None:
    """They have as many different words as WikiText-2."""
    for part, count in (("train", 200_000), ("valid", 20_000), ("test", 20_000)):
        projects.write(folder / f"data/wikitext-2/{part}.txt", " ".join(str(at % 33_277) for at in range(count)))


def _llama_and_texts(folder: Path) -> None:
    from runcast.sources.workloads.presets import PRESETS

    projects.torchtitan(folder, {})
    projects.write(folder / "assets/hf/Llama-3.1-8B/config.json", json.dumps(PRESETS["llama-3.1-8b"]))
    for name in ("texts", "allenai/c4"):  # the second lies under its name on the hub, where torchtitan looks for it
        projects.write(folder / name / "train.jsonl", "\n".join([json.dumps({"text": "word " * 1024})] * 512))
    projects.write(folder / "allenai/c4/README.md", "---\nconfigs: [{config_name: en, data_files: train.jsonl}]\n---\n")


_EXAMPLES = {"repository": "pytorch/examples", "commit": "77f55b912142e11fcfdf5b530231fb9c52f181e8"}

SCRIPTS = [
    PublicScript(
        title="nanoGPT `train.py`, 8 GPUs",
        uses="torchrun, DDP, `torch.compile`, accumulation",
        repository="karpathy/nanoGPT",
        commit="3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
        command="torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py",
        prepare=_token_files,
    ),
    PublicScript(
        title="llm.c `train_gpt2.py`, 4 GPUs",
        uses="DDP, `torch.compile`, `ZeroRedundancyOptimizer`",
        repository="karpathy/llm.c",
        commit="f1e2ace651495b74ae22d45d1723443fd00ecd3a",
        command="""torchrun --standalone --nproc_per_node=4 train_gpt2.py --write_tensors=0 --num_iterations=50
            --sequence_length=1024 --compile=1 --tensorcores=1 --dtype=bfloat16 --model=d12 --zero_stage=1
            --total_batch_size=16384""",
        prepare=_token_shard,
    ),
    PublicScript(
        title="torchtitan `run_train.sh`, 8 GPUs",
        uses="Llama 3 8B with FSDP 2 and selective checkpointing",
        repository="pytorch/torchtitan",
        commit="b5bcd76c66d0acb1a08b176d9639425bc55e0b2a",
        command="MODULE=llama3 CONFIG=llama3_8b ./run_train.sh",
        prepare=_llama_and_texts,
        environment="torchtitan",
        requirements=("-r", "requirements.txt"),
    ),
    PublicScript(
        title="timm `distributed_train.sh`, 4 GPUs",
        uses="SE-ResNet 34 with DDP, AMP and an averaged model",
        repository="huggingface/pytorch-image-models",
        commit="aa4b5850c1543fa488abf260f18390eda46cf85d",
        command="""./distributed_train.sh 4 --data-dir imagenet --model seresnet34 --sched cosine --epochs 150
            --warmup-epochs 5 --lr 0.4 --reprob 0.5 --remode pixel --batch-size 256 --amp -j 4 --model-ema""",
        prepare=_pictures_by_class,
    ),
    PublicScript(
        title="accelerate `cv_example.py`, 4 GPUs",
        uses="`accelerate launch`, bf16",
        repository="huggingface/accelerate",
        commit="16cb6eb80dd9aa8b4df1a63ef57863e455d53b83",
        folder="examples",
        command="accelerate launch --num_processes 4 ./cv_example.py --data_dir images --mixed_precision bf16",
        prepare=_pets,
    ),
    PublicScript(
        title="TRL `trl sft`",
        uses="Llama 3.1 8B with QLoRA",
        repository="",
        commit="1.21.0",
        command="""trl sft --model_name_or_path assets/hf/Llama-3.1-8B --dataset_name texts --use_peft --load_in_4bit
            --output_dir out""",
        prepare=_llama_and_texts,
        environment="trl",
        requirements=("trl==1.21.0", "peft", "bitsandbytes"),
    ),
    PublicScript(
        title="pytorch/examples `imagenet`, 8 GPUs",
        uses="ResNet 50, `mp.spawn`",
        folder="imagenet",
        options="--gpus 8",
        command="""python main.py -a resnet50 --dist-url tcp://127.0.0.1:23456 --dist-backend nccl
            --multiprocessing-distributed --world-size 1 --rank 0 --dummy""",
        **_EXAMPLES,
    ),
    PublicScript(
        title="pytorch/examples `dcgan`",
        uses="Two optimizers",
        folder="dcgan",
        command="python main.py --dataset fake --accel",
        **_EXAMPLES,
    ),
    PublicScript(
        title="pytorch/examples `word_language_model`",
        uses="An LSTM, an update by hand",
        folder="word_language_model",
        command="python main.py --accel --epochs 6",
        prepare=_articles,
        **_EXAMPLES,
    ),
    PublicScript(
        title="pytorch/examples `FSDP2`, 2 GPUs",
        uses="FSDP 2 in mixed precision",
        folder="distributed/FSDP2",
        command="torchrun --nproc_per_node 2 example.py --mixed-precision",
        **_EXAMPLES,
    ),
    PublicScript(
        title="pytorch/examples `run_example.sh`, 4 GPUs",
        uses="FSDP 2 over tensor parallelism",
        folder="distributed/tensor_parallelism",
        command="bash run_example.sh fsdp_tp_example.py 4",
        **_EXAMPLES,
    ),
    PublicScript(
        title="pytorch/examples `regression`",
        uses="No GPU",
        folder="regression",
        command="python main.py",
        refusal="it keeps its model on the CPU",
        **_EXAMPLES,
    ),
]

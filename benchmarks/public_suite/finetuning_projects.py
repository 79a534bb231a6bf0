"""Projects that people fine-tune with, each started as its README says, on a config and made-up data."""

import json
import random
import struct
from pathlib import Path

from public_suite.entry import PublicScript

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small, and with Qwen's chat format
_QWEN3_4B = {
    **{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 151936},
    **{"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144},
}
_LLAMA_7B = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float16", "vocab_size": 32000},
    **{"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32},
}
_WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "for", "on", "with", "as", "was", "by", "at", "from")


def _write_model(folder: Path, config: dict) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(_TOKENIZER, allow_patterns=["tokenizer*.json", "vocab.json", "merges.txt"], local_dir=folder)
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 1, "eos_token_id": 2}))


def _instructions() -> list[dict[str, str]]:
    draw = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(fewest, most)))

    return [{"instruction": text(20, 80), "input": "", "output": text(100, 400)} for _ in range(1000)]


def _qwen_and_instructions(folder: Path) -> None:
    """The model lies under its name on the hub, so the projects' own settings find it."""
    _write_model(folder / "Qwen/Qwen3-4B-Instruct-2507", _QWEN3_4B)
    (folder / "instructions").mkdir()
    (folder / "instructions/train.jsonl").write_text("\n".join(map(json.dumps, _instructions())))


def _llama_and_instructions(folder: Path) -> None:
    _write_model(folder / "llama-7b", _LLAMA_7B)
    (folder / "alpaca_data.json").write_text(json.dumps(_instructions()))


def _blank_digits(folder: Path) -> None:
    raw = folder / "data/MNIST/raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 60000), ("t10k", 10000)):
        images = struct.pack(">4I", 2051, count, 28, 28) + bytes(count * 28 * 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + bytes(count))


def _pictures_with_boxes(folder: Path) -> None:
    from PIL import Image

    for part, count in (("train", 256), ("val", 32)):
        images, labels = folder / "shapes/images" / part, folder / "shapes/labels" / part
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (640, 480)).save(images / f"{number}.jpg")
            boxes = (f"{box % 3} 0.{box + 2} 0.5 0.2 0.3" for box in range(1 + number % 6))
            (labels / f"{number}.txt").write_text("\n".join(boxes))
    settings = {"path": str(folder / "shapes"), "train": "images/train", "val": "images/val", "names": ["a", "b", "c"]}
    (folder / "shapes.yaml").write_text(json.dumps(settings))


_LLAMA_FACTORY_COMMIT = "ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30"
_LLAMA_FACTORY = {
    "repository": "hiyouga/LLaMA-Factory",
    "commit": _LLAMA_FACTORY_COMMIT,
    "prepare": _qwen_and_instructions,
    "environment": "llamafactory",
    "requirements": (f"git+https://github.com/hiyouga/LLaMA-Factory@{_LLAMA_FACTORY_COMMIT}",),
}
_HYDRA_TEMPLATE = {
    "repository": "ashleve/lightning-hydra-template",
    "commit": "bddbc24b82ab6ccfa6243e815a49dc5bfe8d4144",
    "prepare": _blank_digits,
    "environment": "lightning-hydra",
    "requirements": ("torchvision", "lightning==2.6.6", "hydra-core", "hydra-colorlog", "rootutils", "rich"),
}

SCRIPTS = [
    PublicScript(
        title="LLaMA-Factory `qwen3_lora_sft.yaml`",
        uses="Qwen3 4B with LoRA, on one GPU",
        command="llamafactory-cli train examples/train_lora/qwen3_lora_sft.yaml",
        **_LLAMA_FACTORY,
    ),
    PublicScript(
        title="LLaMA-Factory `qwen3_lora_sft.yaml`, 8 GPUs",
        uses="DDP, by starting torchrun itself",
        options="--gpus 8",
        command="llamafactory-cli train examples/train_lora/qwen3_lora_sft.yaml",
        **_LLAMA_FACTORY,
    ),
    PublicScript(
        title="LLaMA-Factory `qwen3_full_sft.yaml`, 8 GPUs",
        uses="ZeRO 3",
        options="--gpus 8",
        command="llamafactory-cli train examples/train_full/qwen3_full_sft.yaml",
        **_LLAMA_FACTORY,
    ),
    PublicScript(
        title="ms-swift `swift sft`",
        uses="Qwen3 4B with LoRA, 16 micro-batches",
        repository="",
        commit="4.6.0",
        command="""swift sft --model Qwen/Qwen3-4B-Instruct-2507 --dataset instructions/train.jsonl
            --tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear --torch_dtype bfloat16
            --num_train_epochs 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 16
            --max_length 2048 --output_dir output --dataloader_num_workers 4""",
        prepare=_qwen_and_instructions,
        environment="ms-swift",
        requirements=("ms-swift==4.6.0",),
    ),
    PublicScript(
        title="unsloth `unsloth-cli.py`",
        uses="Qwen3 4B with QLoRA, Triton kernels, 8-bit AdamW",
        repository="unslothai/unsloth",
        commit="015bdef0d94a241bcd94eec7a405b1700632180d",
        command="""python unsloth-cli.py --model_name ./Qwen/Qwen3-4B-Instruct-2507 --dataset instructions
            --load_in_4bit --r 16 --max_steps 400 --report_to none""",
        prepare=_qwen_and_instructions,
        environment="unsloth",
        requirements=("unsloth==2026.10.9",),
    ),
    PublicScript(
        title="lightning-hydra-template `train.py`",
        uses="Hydra, Lightning, torchmetrics",
        command="python src/train.py trainer=gpu",
        **_HYDRA_TEMPLATE,
    ),
    PublicScript(
        title="lightning-hydra-template `train.py`, 4 GPUs",
        uses="DDP, which Lightning starts",
        options="--gpus 4",
        command="python src/train.py trainer=ddp trainer.devices=4",
        **_HYDRA_TEMPLATE,
    ),
    PublicScript(
        title="Stanford Alpaca `train.py`, 4 GPUs",
        uses="The Trainer of transformers 4.57; ZeRO 3 with the optimizer and the weights offloaded",
        repository="tatsu-lab/stanford_alpaca",
        commit="761dc5bfbdeeffa89b8bff5d038781a4055f796a",
        command="""torchrun --nproc_per_node=4 train.py --model_name_or_path llama-7b --data_path ./alpaca_data.json
            --bf16 True --tf32 True --output_dir output --num_train_epochs 3 --per_device_train_batch_size 4
            --gradient_accumulation_steps 8 --warmup_ratio 0.03 --deepspeed ./configs/default_offload_opt_param.json""",
        prepare=_llama_and_instructions,
        environment="alpaca",
        requirements=("transformers==4.57.6", "accelerate", "openai<1"),
    ),
    PublicScript(
        title="ultralytics `yolo train`",
        uses="YOLO26n, AMP, an averaged model",
        repository="",
        commit="8.4.190",
        command="yolo detect train data=shapes.yaml model=yolo26n.yaml epochs=100 imgsz=640",
        prepare=_pictures_with_boxes,
        environment="ultralytics",
        requirements=("ultralytics==8.4.190",),
    ),
]

"""What each measured project needs beside its checkout: made-up data, tokenizers and checkpoints.

Each function fills the checkout, and returns the arguments that point the script to what it made.
"""

import base64
import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet
import yaml

Row = Mapping[str, str]

_SENTENCE = "Some words to train on, and then some more. "
_BYTE_TOKENIZER = """
class get_encoding(str):
    def encode(self, text, **options):
        return list(text.encode())

    def decode(self, tokens):
        return ""
"""
_LITGPT_CHECKPOINT = """
import sys
from pathlib import Path

import torch
from litgpt import GPT, Config
from litgpt.utils import save_config

folder = Path(sys.argv[1])
config = Config.from_name(folder.name)
save_config(config, folder)
with torch._subclasses.FakeTensorMode():
    shapes = GPT(config).state_dict()
    weights = {name: torch.empty(each.shape, dtype=torch.bfloat16) for name, each in shapes.items()}
with torch.serialization.skip_data(materialize_fake_tensors=True):  # a file of holes
    torch.save(weights, folder / "lit_model.pth")
"""
_LITGPT_TOKENS = """
import torch
from litgpt.data import DataModule


class Tokens(DataModule):
    def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
        self.batch_size, self.length = batch_size, max_seq_length + 1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randint(32000, (4096, self.length)), self.batch_size)

    val_dataloader = train_dataloader
"""


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _json_lines(path: Path, records: list[dict]) -> None:
    write(path, "\n".join(map(json.dumps, records)))


def _word_tokenizer(folder: Path) -> None:
    """Each word is one token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    write(folder / "tokenizer.json", tokenizer.to_str())
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    write(folder / "tokenizer_config.json", json.dumps(settings))


def _byte_strings(count: int) -> list[bytes]:
    return [each.to_bytes(max(1, (each.bit_length() + 7) // 8)) for each in range(count)]


def modded_nanogpt(folder: Path, row: Row) -> list[str]:
    """Shards in llm.c's format, whose documents have about FineWeb's lengths: 700 tokens on average."""
    random, count, first_of_document = np.random.default_rng(0), 100_000_000, 50256
    tokens = random.integers(first_of_document, size=count, dtype=np.uint16)
    starts = np.cumsum([0, *random.lognormal(6.0, 1.05, count // 500).astype(int) + 1])
    tokens[starts[starts < count]] = first_of_document
    header = np.array([20240520, 1, count, *[0] * 253], np.int32)
    shard = write(folder / "data/fineweb10B/fineweb_val_000000.bin", header.tobytes() + tokens.tobytes())
    for number in (1, 2, 3):
        shard.with_name(f"fineweb_train_{number:06}.bin").hardlink_to(shard)
    (folder / "logs").mkdir()
    return []


def llms_from_scratch(folder: Path, row: Row) -> list[str]:
    write(folder / "middlemarch.txt", _SENTENCE * 40_000)
    write((folder / row["script"]).with_name("tiktoken.py"), _BYTE_TOKENIZER)  # the real one fetches its tables
    return []


def nanochat(folder: Path, row: Row) -> list[str]:
    import tiktoken
    import torch

    size, home = 32768, folder / "cache"
    ranks = {text: rank for rank, text in enumerate(_byte_strings(size - 1))}
    encoding = tiktoken.Encoding("made-up", pat_str=r"\S+", mergeable_ranks=ranks, special_tokens={"<|bos|>": size - 1})
    write(home / "tokenizer/tokenizer.pkl", pickle.dumps(encoding))
    torch.save(torch.ones(size, dtype=torch.int32), home / "tokenizer/token_bytes.pt")
    texts = pyarrow.table({"text": [_SENTENCE * 100] * 1024})
    for name in ("train", "val"):
        pyarrow.parquet.write_table(texts, write(home / f"base_data/{name}.parquet", b""), row_group_size=128)
    write(folder / "rustbpe.py", "")  # it only trains tokenizers
    return []


def torchtitan(folder: Path, row: Row) -> list[str]:
    """Older commits take the vocabulary's size from tiktoken's file. Llama 3's has 128,000 lines."""
    lines = (f"{base64.b64encode(text).decode()} {rank}" for rank, text in enumerate(_byte_strings(128_000)))
    text = "\n".join(lines)
    for parent in ("assets", "torchtitan/datasets"):
        write(folder / parent / "tokenizer/original/tokenizer.model", text)
    for assets in ("tokenizer", "hf"):
        _word_tokenizer(folder / "assets" / assets / "Llama-3.1-8B")
    _json_lines(folder / "tests/assets/c4_test/data.json", [{"text": _SENTENCE * 100}] * 2000)
    models = folder / "torchtitan/models"
    if (models / "llama/train_configs").exists():  # the table's command has the folder's later name
        shutil.copytree(models / "llama/train_configs", models / "llama3/train_configs")
    return ["--training.dataset=c4_test"]


def litgpt(folder: Path, row: Row) -> list[str]:
    words = shlex.split(row["arguments"])
    config = folder / words[words.index("--config") + 1]
    if "pretrain" in row["script"]:
        write(config, "out_dir: out\nlogger_name: csv\ndata: made_up.Tokens\nmodel_name: tiny-llama-1.1b\n")
        write(folder / "made_up.py", _LITGPT_TOKENS)
        return []
    checkpoint = folder / yaml.safe_load(config.read_text())["checkpoint_dir"]
    _word_tokenizer(checkpoint)
    subprocess.run([sys.executable, "-c", _LITGPT_CHECKPOINT, checkpoint], cwd=folder, check=True, capture_output=True)
    # Alpaca2k's answers have 140 tokens on average, and its longest are cut to the configs' 512.
    lengths = np.random.default_rng(0).lognormal(4.6, 0.8, 2000).astype(int)
    records = [{"instruction": "Say more.", "input": "", "output": "word " * length} for length in lengths]
    _json_lines(folder / "mhenrichsen/alpaca_2k_test/train.jsonl", records)
    return []


def torchao(folder: Path, row: Row) -> list[str]:
    from PIL import Image

    for package in ("torchao", "torchao/dtypes"):  # they import, from an old torch, what the script does not use
        write(folder / package / "__init__.py", "")
    for split, count in (("train", 640), ("validation", 64)):
        for number in range(count):
            path = write(folder / f"timm/resisc45/{split}/class{number % 45}/{number}.png", b"")
            Image.new("RGB", (256, 256)).save(path)
    model = shlex.split(row["arguments"])[1].removeprefix("timm/")  # timm no longer takes that prefix
    return ["--model", model, "--model_kwargs", '{"img_size": 224}']


def fms_fsdp(folder: Path, row: Row) -> list[str]:
    return [f"--ckpt_load_path={folder}/checkpoints", f"--ckpt_save_path={folder}/checkpoints"]


PREPARERS = {
    "KellerJordan/modded-nanogpt": modded_nanogpt,
    "rasbt/LLMs-from-scratch": llms_from_scratch,
    "karpathy/nanochat": nanochat,
    "pytorch/torchtitan": torchtitan,
    "Lightning-AI/litgpt": litgpt,
    "pytorch/ao": torchao,
    "foundation-model-stack/fms-fsdp": fms_fsdp,
}


def environment(folder: Path, row: Row) -> dict[str, str]:
    """The checkout counts as installed, and nothing is downloaded."""
    own = dict(each.split("=", 1) for each in shlex.split(row["env"]))
    return {
        **os.environ,
        **own,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "NANOCHAT_BASE_DIR": f"{folder}/cache",
    }

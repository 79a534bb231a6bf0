"""How many transformers architectures trace without weights and with nothing uncounted.

Each is built from its default configuration, cut to the fewest layers that keep every kind of layer.

    python benchmarks/coverage.py [--mode train] [--only llama,t5] [--json]
"""

import argparse
import json
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

import runcast
from runcast.base.errors import describe

TARGET = 0.9
CPU_LIMIT_SECONDS = 60
TASKS = {
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq-lm": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image-classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# Figures that a default configuration leaves open, or gives in a form that its own model cannot run.
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 4}
_QWEN4 = {f"indexer_{name}": value for name, value in _INDEXER.items()}
REPAIRS: dict[str, dict[str, Any]] = {
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "xmod": {"default_language": "en_XX"},
}

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers")
_FIRST_OF_A_KIND = ("first_k_dense_replace", "num_dense_layers", "attn_layer_offset", "moe_layer_start_index")


def shallow(figures: dict[str, Any]) -> dict[str, Any]:
    figures = {key: shallow(value) if isinstance(value, dict) else value for key, value in figures.items()}
    for name in _DEPTHS:
        depth = figures.get(name)
        if not isinstance(depth, int) or depth <= 2:
            continue
        by_layer = {key: value for key, value in figures.items() if isinstance(value, list) and len(value) == depth}
        firsts = [values.index(value) for values in by_layer.values() for value in values]
        firsts += [figures[key] for key in _FIRST_OF_A_KIND if isinstance(figures.get(key), int)]
        kept = min(depth, max([1, *firsts]) + 1)
        figures |= {name: kept, **{key: values[:kept] for key, values in by_layer.items()}}
    return figures


class OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way takes it for the model's own."""


def _give_up(*_: object) -> None:
    raise OutOfTime(f"over {CPU_LIMIT_SECONDS} s of CPU")


def cause_of_failure(model_type: str, task: str, mode: str, folder: Path) -> str | None:
    sizes: dict[str, Any] = {} if task == "image-classification" else {"seq": 16}
    sizes |= {"new_tokens": 3} if mode == "generate" else {}

    def attempt(figures: dict[str, Any]) -> str | None:
        (folder / "config.json").write_text(json.dumps(figures))
        uncounted = runcast.profile(folder, task=task, mode=mode, batch=2, **sizes).uncounted
        return f"uncounted: {', '.join(uncounted)}" if uncounted else None

    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_SECONDS)
    try:
        # An encoder that doubles as a causal model must be told so.
        role = {"is_decoder": True} if task == "causal-lm" and model_type in TASKS["masked-lm"] else {}
        config = transformers.CONFIG_MAPPING[model_type](**role, **REPAIRS.get(model_type, {}))
        figures = {**json.loads(config.to_json_string(use_diff=False)), "model_type": model_type}
        try:
            return attempt(shallow(figures))
        except Exception:  # some other setting depends on the depth
            return attempt(figures)
    except (Exception, OutOfTime) as error:
        return describe(error.__cause__ or error)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=("forward", "train", "generate"), default="forward")
    parser.add_argument("--only", help="model types, separated by commas")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGVTALRM, _give_up)

    tasks = list(TASKS)[:2] if arguments.mode == "generate" else list(TASKS)
    cases = [(task, name) for task in tasks for name in TASKS[task]]
    cases = [case for case in cases if not arguments.only or case[1] in arguments.only.split(",")]
    if not cases:
        parser.error(f"no architecture is named {arguments.only}")
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (task, name) in enumerate(cases, 1):
            if cause := cause_of_failure(name, task, arguments.mode, Path(folder)):
                failures.append({"task": task, "model_type": name, "cause": cause})
            print(f"{number}/{len(cases)} {task} {name}: {cause or 'ok'}", file=sys.stderr, flush=True)

    tried, failed = Counter(task for task, _ in cases), Counter(failure["task"] for failure in failures)
    share = 1 - len(failures) / len(cases)
    if arguments.json:
        counts = {task: {"tried": count, "traced": count - failed[task]} for task, count in tried.items()}
        print(json.dumps({"transformers": transformers.__version__, "share": share, **counts, "failures": failures}))
    else:
        for failure in failures:
            print(f"{failure['task']} {failure['model_type']}: {failure['cause']}")
        for task, count in tried.items():
            print(f"{task:22} {count - failed[task]:3} of {count}")
        print(f"{'all':22} {len(cases) - len(failures):3} of {len(cases)}: {share:.1%} (target {TARGET:.0%})")
    return 0 if share >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

"""A program that calls runcast many times, or from several threads, and what runcast keeps meanwhile."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cachetools import LRUCache
from transformers import LlamaConfig, LlamaForCausalLM

import runcast
from runcast.hardware import catalogue
from runcast.runtimes import lower

STORED = Path(__file__).parents[1] / "stored"
GENERATION = {"on": "l4", "seq": 8, "new_tokens": 3}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("profile", {"seq": 8}),
        ("predict", {"on": "l4", "seq": 8, "measured_seconds": {"t4": 0.01}}),
        ("predict", {**GENERATION, "mode": "generate", "engine": "serving"}),
        ("advise", {"on": "l4", "seq": 8, "mode": "train"}),
        ("plan", {"on": "l4", "seq": 8, "mode": "train", "global_batch": 4, "max_devices": 2}),
        ("plan", {**GENERATION, "rate": 1, "max_devices": 1}),
        ("simulate", {**GENERATION, "rate": 1, "num_requests": 5}),
    ],
)
def test_neither_an_answer_nor_a_cache_keeps_the_weights(function, options):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 128}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    weight = weakref.ref(model.lm_head.weight)
    answer = getattr(runcast, function)(model, **options)
    del model
    gc.collect()
    assert answer.to_dict()
    assert weight() is None


def test_threads_take_turns_at_the_shared_graphs(monkeypatch, llama):
    in_use, collisions = threading.Lock(), []

    class Watched(LRUCache):
        def __setitem__(self, key, value):
            if not in_use.acquire(blocking=False):
                collisions.append(key)
                return
            time.sleep(0.05)
            super().__setitem__(key, value)
            in_use.release()

    monkeypatch.setattr(lower, "_WHOLE_GRAPHS", Watched(maxsize=2))
    profile = llama(mode="train", batch=2, seq=8)
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(lambda batch: runcast.predict(profile, on="l4", dp=2, batch=batch), range(3, 7)))
    assert [each.batch for each in predictions] == [3, 4, 5, 6]
    assert not collisions


@pytest.mark.parametrize("scaled_by", [None, {"mine": 0.01}])
def test_a_users_device_is_not_read_again_for_each_device_predicted(monkeypatch, scaled_by):
    device = catalogue.device_document(catalogue.find_device("t4")) | {"name": "mine", "title": "", "aliases": []}
    catalogue.save_device(catalogue.parse_device(device, "mine"))
    reads, load = [], catalogue.load_device
    monkeypatch.setattr(catalogue, "load_device", lambda path: reads.append(path) or load(path))

    def reads_for(devices):
        reads.clear()
        runcast.predict(STORED / "runcast-profile-v1/train.json", on=devices, measured_seconds=scaled_by)
        return len(reads)

    assert reads_for("l4,l40s,h200,b200") == reads_for("l4") > 0

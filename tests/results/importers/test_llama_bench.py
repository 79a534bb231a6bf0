import gzip
import json
from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.results.importers.llama_bench import is_llama_bench, read_llama_bench
from runcast.results.importers.scan import Scan
from runcast.results.privacy import personal_field

# llama-bench b9222 on a GGUF of random weights: -p 4 -n 2 -pg 2,1 -d 3 -r 2 -t 1 -o json
REAL = Path(__file__).with_name("llama_bench.json")
OUTPUT = REAL.read_text()
TESTS = json.loads(OUTPUT)
LINES = "".join(json.dumps(test) + "\n" for test in TESTS)
# The keys of a build from 2023, with made-up figures.
OLD = {
    **{"build_commit": "abc1234", "build_number": 1300, "cuda": False, "metal": True, "gpu_blas": True, "blas": True},
    **{"cpu_info": "", "gpu_info": "", "model_filename": "models/7B/model.gguf", "model_type": "llama 7B mostly Q4_0"},
    **{"n_batch": 256, "n_threads": 4, "f16_kv": False, "n_gpu_layers": 99, "n_prompt": 0, "n_gen": 100, "avg_ts": 50},
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="bench.json"):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def imported(path):
    scan = Scan()
    return list(scan.records([path])), scan


def test_real_output_gives_each_test_with_its_settings():
    runs = read_llama_bench(REAL)
    assert [(run.prompt_tokens, run.new_tokens, run.depth) for run in runs] == [(4, 0, 3), (0, 2, 3), (2, 1, 3)]
    assert [run.tokens_per_second for run in runs] == [test["avg_ts"] for test in TESTS]
    run = runs[0]
    assert (run.model_filename, run.quantize, run.model_params) == ("random-Q4_0.gguf", "q4_0", 308_839_424)
    assert (run.threads, run.ubatch_size, run.flash_attention, run.cache_type) == (1, 512, False, "f16")
    assert (run.n_gpu_layers, run.uses_gpu) == (99, False)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(LINES, id="jsonl"),
        pytest.param(json.dumps(TESTS, sort_keys=True), id="on one line"),
        pytest.param(OUTPUT.rstrip().removesuffix("]"), id="left open by a failed load"),
        pytest.param(json.dumps(TESTS[:1], indent=2) + json.dumps(TESTS[1:], indent=2), id="appended"),
        pytest.param(f"ggml_cuda_init: found 1 CUDA devices:\n{LINES}\nbuild: 3c585b3 (1)\n", id="with its log"),
        pytest.param(OUTPUT.replace("\n", "\r\n").encode("utf-16"), id="from PowerShell"),
    ],
)
def test_output_as_people_save_it_reads_like_the_clean_one(saved, content):
    path = saved(content)
    assert is_llama_bench(path)
    assert read_llama_bench(path) == read_llama_bench(REAL)
    records, scan = imported(path)
    assert (records, scan.faults) == (imported(REAL)[0], [])


def test_old_build_ran_without_the_settings_that_it_lacks(saved):
    (run,) = read_llama_bench(saved([OLD]))
    assert (run.backends, run.uses_gpu, run.ubatch_size, run.cache_type) == (("Metal",), True, 256, "f32")
    assert (run.flash_attention, run.depth, run.n_cpu_moe, run.quantize) == (False, 0, 0, "q4_0")
    assert imported(saved([OLD]))[0][0].median_seconds == 2


def test_new_build_may_leave_settings_to_llama_cpp(saved):
    test = TESTS[0] | {"flash_attn": -1, "n_gpu_layers": -1, "backends": "CUDA", "gpu_info": "NVIDIA L4"}
    automatic, off_the_gpu = read_llama_bench(saved([test, test | {"flash_attn": 1, "devices": "none"}]))
    assert (automatic.flash_attention, automatic.n_gpu_layers, automatic.uses_gpu) == (None, None, True)
    assert (off_the_gpu.flash_attention, off_the_gpu.uses_gpu) == (True, False)


@pytest.mark.parametrize(
    ("model_type", "quantize"),
    [
        ("qwen3moe 30B.A3B Q4_K - Medium", "q4_k_m"),
        ("llama 8B Q3_K - Large", "q3_k_l"),
        ("llama 8B Q2_K - Medium", "q2_k"),
        ("llama 8B IQ3_S mix - 3.66 bpw", "iq3_m"),
        ("llama 8B IQ4_XS - 4.25 bpw", "iq4_xs"),
        ("gpt-oss 20B MXFP4 MoE", "mxfp4_moe"),
        ("llama 1B all F32 (guessed)", "f32"),
        ("gemma3 4B BF16", "bf16"),
        ("llama 8B unknown, may not work", None),
    ],
)
def test_type_has_the_name_that_llama_quantize_takes(saved, model_type, quantize):
    assert read_llama_bench(saved([OLD | {"model_type": model_type}]))[0].quantize == quantize


def test_record_holds_the_samples_and_tells_workloads_apart():
    prompt, generation, both = imported(REAL)[0]
    assert prompt.samples_seconds == pytest.approx([each / 1e9 for each in TESTS[0]["samples_ns"]])
    assert prompt.reported["tokens_per_second"] == TESTS[0]["avg_ts"]
    assert prompt.options == {"mode": "forward", "batch": 1, "dtype": "q4_0", "seq": 4, "depth": 3}
    assert generation.options == {"mode": "generate", "batch": 1, "dtype": "q4_0", "new_tokens": 2, "depth": 3}
    assert (both.options["seq"], both.device, both.choices["n_gpu_layers"]) == (2, TESTS[0]["cpu_info"], 0)


@pytest.mark.parametrize("folder", ["/home/private/models/", "C:\\Users\\private\\", "../private/"])
def test_record_names_no_folder_or_host(saved, folder):
    personal = {
        "model_filename": f"{folder}model.gguf",
        "gpu_info": "NVIDIA L4, private.lan:50052",
        "devices": "CUDA0/RPC[private:50052]",
        "tensor_buft_overrides": "exps=RPC0[private:50052]",
        "rpc_servers": "private:50052",
    }
    (record,), _ = imported(saved([TESTS[0] | personal]))
    assert (record.model, record.device) == ("model.gguf", "NVIDIA L4, <address>")
    assert "private" not in json.dumps(record.to_dict())
    assert personal_field(record.to_dict()) is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(OLD | {"avg_ts": "fast"}), "avg_ts must be a number"),
        (json.dumps(OLD | {"n_gen": 0}), "timed no tokens"),
        (json.dumps(OLD | {"n_gen": 1.5}), "n_gen must be a whole number"),
        (json.dumps(OLD | {"flash_attn": "maybe"}), "flash_attn must be true or false"),
        ('{"n_gen": 1}', "no avg_ts or model_type or n_prompt"),
        (json.dumps(OLD)[:100], "cut short"),
    ],
)
def test_faulty_test_is_named_and_costs_only_itself(saved, line, cause):
    path = saved(LINES + line)
    with pytest.raises(RuncastError, match=f"test 4: .*{cause}"):
        read_llama_bench(path)
    records, scan = imported(path)
    assert (len(records), len(scan.faults)) == (3, 1)
    assert cause in scan.faults[0]


def test_damaged_first_test_is_not_taken_for_another_format(saved):
    path = saved(json.dumps(OLD).replace("}", ",}"))
    assert is_llama_bench(path)
    with pytest.raises(RuncastError, match=r"test 1: .* not valid JSON"):
        read_llama_bench(path)


def test_other_files_are_told_apart_by_their_start(saved, tmp_path):
    # Reading this one to its end would fail, since the archive is cut off.
    trace = saved(gzip.compress(b'{"traceEvents": [\n' + b'{"name": "mm"},\n' * 2**20)[:-100], "trace.json.gz")
    assert not any(map(is_llama_bench, (trace, saved("[]"), saved(b"\xff\x00\x81", "x"), tmp_path, tmp_path / "no")))
    assert is_llama_bench(saved(gzip.compress(LINES.encode() * 2**12)[:-100], "long.jsonl.gz"))
    with pytest.raises(RuncastError, match="not what llama-bench prints"):
        read_llama_bench(saved("| model | t/s |"))


def test_folder_is_searched_for_jsonl_and_a_data_set_is_passed_over(saved, tmp_path):
    saved(LINES, "bench.jsonl")
    data_set = saved('{"text": "a"}\n{"text": "b"}\n', "train.jsonl")
    records, scan = imported(tmp_path)
    assert (len(records), scan.passed_over, scan.faults) == (3, [str(data_set)], [])


def test_a_slower_build_fails_the_comparison(cli, saved):
    for label, seconds in (("before", 1.0), ("after", 1.4)):
        for repeat in range(3):
            test = TESTS[1] | {"build_commit": label, "samples_ns": [(seconds + repeat / 1000) * 1e9]}
            assert cli("results", "import", saved([test]), "--label", label).status == 0
    assert "random-Q4_0.gguf" in cli("results", "list", "--source", "llama-bench").stdout
    compared = cli("results", "compare", "before", "after")
    assert (compared.status, "slower" in compared.stdout) == (1, True)

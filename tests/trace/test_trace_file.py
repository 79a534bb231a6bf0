import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runcast
from runcast.trace.describing import describe_options
from runcast.trace.steps import sum_over_steps
from runcast.trace.summary import trace_of
from runcast.trace.trace import RecordedLayout, Window
from runcast.trace.trace_file import read_trace
from runcast.trace.trace_writing import call_document, trace_text, write_trace

STORED = Path(__file__).parents[1] / "stored" / "runcast-profile-v1"
V2, V3 = STORED.with_name("runcast-profile-v2"), STORED.with_name("runcast-profile-v3")
OLD_FILES = [STORED / "generate.json", STORED / "train.json", V2 / "quantized.json", V2 / "script.json"]
OLD_PHASES = ("forward", "backward", "optimizer", "encode", "prefill", "decode")


def as_json(value):
    return json.loads(json.dumps(value))


def opened(document, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(document))
    return trace_of(runcast.load(tmp_path / "run.json"))


@pytest.mark.parametrize(
    ("name", "macs"),
    [("generate.json", 85_056 + 9 * (12 * 32 * 32 + 32 * 100) + 64 * 99), ("train.json", 2 * 128 + 3 * 256)],
)
def test_a_version_1_profile_has_its_macs(name, macs):
    assert runcast.load(STORED / name).macs == macs


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: path.name)
def test_an_old_profile_keeps_every_row_when_it_is_saved_again(path, tmp_path):
    old = json.loads(path.read_text())
    runcast.load(path).save(tmp_path / "again.json")
    new, trace = json.loads((tmp_path / "again.json").read_text()), read_trace(tmp_path / "again.json")
    for key in ("name", "notes", "measured", "versions", "modules", "macs", "params"):
        assert new[key] == old[key]
    assert old["options"].items() <= new["options"].items()
    assert as_json([each if each.quantized else each[:4] for each in trace.parameters]) == old["parameters"]
    for segment, stage in zip(trace.segments, old["stages"], strict=True):
        assert (segment.steps, as_json(segment.storages)) == (stage["steps"], stage["storages"])
        for op, (call, module, phase, *counts, first, seconds) in zip(segment.ops, stage["ops"], strict=True):
            assert as_json(call_document(op.call)) == old["calls"][call]
            assert list(op.call.args) == list(old["calls"][call]["args"])
            assert as_json(op.first_call and call_document(op.first_call)) == (
                None if first is None else old["calls"][first]
            )
            assert (op.module, op.phase, op.seconds) == (old["modules"][module][0], OLD_PHASES[phase], seconds)
            assert as_json([op.reads, op.writes, op.views, op.module_calls, op.recomputed]) == counts
        marks = [(compiled, stream, old["lines"][line]) for compiled, stream, line in stage.get("marks", [])]
        assert [(op.compiled, op.stream, op.line) for op in segment.ops if op.line] == marks


@pytest.mark.parametrize(("kinds", "shard"), [(["all_gather", "reduce_scatter"], "fsdp"), (["all_gather"], "none")])
def test_a_version_2_loop_gets_a_layout_from_its_collectives(kinds, shard, tmp_path):
    document = json.loads((V2 / "script.json").read_text())
    document["loop"] |= {"devices": 8, "replicas": 4, "passes": 3}
    for kind in kinds:
        args = {"kind": kind, "input": [{"shape": [64], "dtype": "fp32"}], "ranks": 4, "stride": 2, "blocking": False}
        document["calls"].append({"name": "collective", "args": args, "outputs": []})
        document["argument_order"].append(" ".join(args))
    loop = opened(document, tmp_path).loop
    assert loop.layout == RecordedLayout(dp=4, tp=2, accumulate=3, shard=shard)
    assert (loop.devices, loop.total_steps, loop.samples, loop.summed) == (8, 1000, 8, False)


def test_what_version_2_said_only_in_notes_becomes_data(tmp_path):
    document = json.loads((V2 / "script.json").read_text())
    document["notes"] = [
        "The update by Muon is priced operator by operator.",
        "The step is priced without its CUDA graph, so one that the host bounds will be faster.",
    ]
    document["windows"] = {"0": [128, True]}
    trace = opened(document, tmp_path)
    assert (trace.other_optimizers, trace.cuda_graphs) == (("Muon",), True)
    assert trace.windows == {"0": Window(128, chunked=True)}
    assert describe_options(trace).endswith("adamw and Muon")


def test_a_cache_that_keeps_more_than_it_reads_survives_the_file(tmp_path):
    windows = {"0": Window(2048, keeps_all=True), "2": Window(128, chunked=True)}
    write_trace(replace(read_trace(V2 / "script.json"), windows=windows), tmp_path / "run.json", {})
    assert [each.kept_tokens for each in read_trace(tmp_path / "run.json").windows.values()] == [0, 128]


def test_keys_and_columns_of_a_later_release_are_passed_over(tmp_path):
    document = json.loads((V3 / "script.json").read_text())
    ops = document["segments"][0]["ops"]
    ops["kernel"], document["ranks"], document["loop"]["layout"]["pp"] = ["gemm"] * len(ops["call"]), [0], 1
    assert trace_text(opened(document, tmp_path), {}) == trace_text(read_trace(V3 / "script.json"), {})


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: document["segments"][0]["ops"]["phase"].pop(),
        lambda document: document["segments"][0]["ops"].update(line=[]),
        lambda document: document["segments"][0]["ops"]["call"].__setitem__(0, 10**6),
        lambda document: document["segments"][0]["storages"].pop("born"),
        lambda document: document["loop"]["layout"].update(dp=0),
        lambda document: document["loop"]["layout"].update(shard="nonsense"),
    ],
)
def test_a_damaged_profile_of_version_3_is_refused(damage, tmp_path):
    document = json.loads((V3 / "script.json").read_text())
    damage(document)
    with pytest.raises(runcast.RuncastError, match=r"run\.json is a damaged profile"):
        opened(document, tmp_path)


def test_a_version_1_profile_keeps_its_measurements():
    profile = runcast.load(STORED / "train.json")
    assert profile.measured_seconds > 0
    assert all(op.seconds > 0 for op in trace_of(profile).segments[0].ops)


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: document.pop("calls"),
        lambda document: document["stages"][0]["ops"][0].__setitem__(3, [10**6] * 9),
        lambda document: document["stages"][1].update(steps=0),
        lambda document: document["stages"][0]["storages"][0].__setitem__(2, "nonsense"),
        lambda document: document["calls"][0].update(outputs=[{"shape": [-1], "dtype": "fp32"}]),
    ],
)
def test_a_damaged_profile_is_refused(damage, tmp_path):
    document = json.loads((STORED / "generate.json").read_text())
    damage(document)
    (tmp_path / "run.json").write_text(json.dumps(document))
    with pytest.raises(runcast.RuncastError, match=r"run\.json is a damaged profile"):
        runcast.load(tmp_path / "run.json")


def test_a_saved_profile_changes_its_batch_but_not_what_was_traced():
    path = STORED / "generate.json"
    assert runcast.profile(path, batch=3, mode="generate").macs == 3 * runcast.load(path).macs
    with pytest.raises(runcast.RuncastError, match="was made with seq 4"):
        runcast.profile(path, seq=8)


@given(st.lists(st.integers(-9, 9), max_size=6), st.integers(1, 60))
def test_sums_over_steps_are_exact_for_any_polynomial(coefficients, steps):
    def figures(step):
        return [sum(factor * step**power for power, factor in enumerate(coefficients)), step]

    assert sum_over_steps(figures, steps) == [sum(figures(step)[i] for step in range(steps)) for i in (0, 1)]

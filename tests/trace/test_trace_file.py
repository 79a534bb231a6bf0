import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runcast
from runcast.trace.steps import sum_over_steps
from runcast.trace.summary import trace_of

STORED = Path(__file__).parents[1] / "stored" / "runcast-profile-v1"


@pytest.mark.parametrize(
    ("name", "macs"),
    [("generate.json", 85_056 + 9 * (12 * 32 * 32 + 32 * 100) + 64 * 99), ("train.json", 2 * 128 + 3 * 256)],
)
def test_a_version_1_profile_opens_whole(name, macs, tmp_path):
    profile = runcast.load(STORED / name)
    assert profile.macs == macs
    profile.save(tmp_path / name)
    before, after = (json.loads((folder / name).read_text()) for folder in (STORED, tmp_path))
    kept = before.keys() - {"flops", "version"}
    before["options"] = dict.fromkeys(after["options"]) | before["options"]  # newer options are unset
    assert {key: after[key] for key in kept} == {key: before[key] for key in kept}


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

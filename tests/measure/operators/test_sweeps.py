import pytest

from runcast.base.errors import RuncastError
from runcast.measure.operators.sweeps import make_sweep, read_sweeps


def values(sweep, name):
    return [each["parameters"][name] for each in sweep.configurations() if each["pass"] == "forward"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("1,8,8", [1, 8]),
        ("16:100", [16, 32, 64]),
        ("16..64", [16, 32, 64]),
        ("8:24:8, 100", [8, 16, 24, 100]),
        ([2, "4:8"], [2, 4, 8]),
        ({"min": 1, "max": 3, "step": 1}, [1, 2, 3]),
    ],
)
def test_values_are_lists_and_ranges(written, expected):
    assert values(make_sweep("linear", {"batch": written}), "batch") == expected


def test_a_grid_is_every_combination_in_both_passes():
    sweep = make_sweep("Conv2D", {"batch": "1,2", "Kernel-Size": "1,3,5", "dtype": "float32,BF16"})
    configurations = list(sweep.configurations())
    assert len({str(each) for each in configurations}) == len(configurations) == sweep.size() == 2 * 3 * 2 * 2


def test_a_sample_is_seeded_distinct_and_within_its_ranges():
    def draw(seed):
        return values(make_sweep("linear", {"batch": "3:3000", "samples": 50, "seed": seed}), "batch")

    assert draw(1) == draw(1) != draw(2)
    assert len(set(draw(1))) == 50
    assert 3 <= min(draw(1)) < 10 < 1000 < max(draw(1)) <= 3000


def test_a_sample_larger_than_its_space_is_the_whole_space():
    assert sorted(values(make_sweep("linear", {"batch": "1,2,3", "samples": 50}), "batch")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("operator", "entries", "message"),
    [
        ("liner", {}, "Did you mean linear"),
        ("linear", {"in_feature": "8"}, "Did you mean in_features"),
        ("linear", {"batch": "64:8"}, "is empty"),
        ("linear", {"batch": []}, "no values"),
        ("linear", {"batch": "0"}, "must be from 1"),
        ("linear", {"batch": "1,024"}, "a list or one number"),
        ("linear", {"batch": "many"}, "whole numbers"),
        ("linear", {"batch": True}, "whole numbers"),
        ("linear", {"bias": "maybe"}, "true or false"),
        ("linear", {"dtype": "fp12"}, "unknown dtype"),
        ("linear", {"samples": 0}, "at least 1"),
        ("linear", {"batch": "1:1000000000:1"}, "over the limit"),
        ("elementwise", {"function": "frobnicate"}, "unknown function"),
        ("absent.py:build", {}, "no such file"),
    ],
)
def test_a_bad_sweep_names_its_fault(operator, entries, message):
    with pytest.raises(RuncastError, match=message):
        make_sweep(operator, entries)


def test_a_file_shares_its_top_keys_and_flags_override_it(tmp_path):
    text = 'Batch = [1, 2]\nheads = 4\n[[sweep]]\noperator = "linear"\nbatch = 5\n[attention]\nseq = "8:16"\n'
    (path := tmp_path / "sweep.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    linear, attention = read_sweeps(path, {"seq": "32"})
    assert values(linear, "batch") == [5]
    assert [values(attention, name) for name in ("batch", "heads", "seq")] == [[1, 2], [4, 4], [32, 32]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no operator"),
        ("operator = ", "not valid TOML"),
        ('operator = "linear"\nbach = 4', "Did you mean batch"),
        ('operator = "linear"\nbatch = { min = 4 }', "write a range"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(RuncastError, match=rf"sweep\.toml.*{message}"):
        read_sweeps(tmp_path / "sweep.toml", {})


def test_samples_and_seed_may_be_in_quotes():
    sweep = make_sweep("linear", {"batch": "3:3000", "samples": "5", "seed": "2"})
    assert (sweep.samples, sweep.seed) == (5, 2)

import json
from pathlib import Path

import pytest

import runcast

STORED = Path(__file__).parents[1] / "stored" / "runcast-profile-v1" / "train.json"


def with_sorted_keys(source, path):
    path.write_text(json.dumps(json.loads(source.read_text()), sort_keys=True, indent=2))
    return path


def test_a_formatter_that_sorts_keys_changes_no_prediction(tmp_path):
    runcast.load(STORED).save(saved := tmp_path / "run.json")
    formatted = with_sorted_keys(saved, tmp_path / "sorted.json")
    assert runcast.predict(formatted, on="t4").to_dict() == runcast.predict(STORED, on="t4").to_dict()


def test_sorted_keys_without_the_stated_order_are_refused(tmp_path):
    with pytest.raises(runcast.RuncastError, match="keys were reordered"):
        runcast.load(with_sorted_keys(STORED, tmp_path / "sorted.json"))

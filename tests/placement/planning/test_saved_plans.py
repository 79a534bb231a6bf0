import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.measure.device_clocks import torch_threads
from runcast.placement.planning.saved_plans import read_plan, save_plan

STORED = Path(__file__).parents[2] / "stored" / "runcast-placement-v1" / "plan.json"


def test_a_plan_is_reused_for_other_weights_and_nothing_is_timed(forced, replay):
    first = forced(nn.Linear(4, 4), torch.randn(2, 4))
    model, x, replay.compilations = nn.Linear(4, 4), torch.randn(2, 4), 0
    second = forced(model, x)
    assert (first.report.reused, second.report.reused, replay.compilations) == (False, True, 1)
    assert second.report.layers == first.report.layers
    assert_close(second(x), model(x))


def test_a_plan_is_keyed_by_graph_shapes_settings_and_versions(forced, replay, monkeypatch):
    def is_reused(model=None, rows=2, **options):
        return forced(model or nn.Linear(4, 4), torch.randn(rows, 4), **options).report.reused

    assert [is_reused(), is_reused()] == [False, True]
    assert not is_reused(nn.Linear(4, 4, bias=False))
    assert not is_reused(rows=3)
    assert not is_reused(bypass="linear")
    assert not is_reused(replan=True)
    monkeypatch.setattr("runcast.measure.device_clocks.check_threads", int)
    with torch_threads(torch.get_num_threads() + 1):
        assert not is_reused()
    replay.describe = lambda: "a newer version"
    assert not is_reused()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: text.replace('"stop": 1', '"stop": 7'), "does not fit"),
        (lambda text: text.replace('"winner"', '"loser"'), "damaged: report.winner"),
    ],
)
def test_a_damaged_plan_is_made_anew(forced, runcast_home, damage, cause):
    forced(nn.Linear(4, 4), torch.randn(2, 4))
    (path,) = (runcast_home / "plans").iterdir()
    path.write_text(damage(path.read_text()))
    assert any(cause in note for note in forced(nn.Linear(4, 4), torch.randn(2, 4)).report.notes)
    assert read_plan(path).report.winner == "pinned"


def test_a_saved_plan_is_checked_against_eager_again(forced, replay):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    forced(model, x)
    replay.spoil = lambda segment, outputs: [-tensor for tensor in outputs]
    fast = forced(model, x)
    assert not fast.report.reused
    assert_close(fast(x), model(x))


def test_a_home_that_cannot_be_written_costs_only_the_saving(forced, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNCAST_HOME", str(tmp_path / "file" / "home"))
    assert any("was not saved" in note for note in forced(nn.Linear(4, 4), torch.randn(2, 4)).report.notes)


def test_a_version_1_plan_opens_whole(tmp_path):
    save_plan(tmp_path / "again.json", read_plan(STORED))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())

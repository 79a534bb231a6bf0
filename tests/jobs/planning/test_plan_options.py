import json

import pytest

import runcast


def test_one_price_of_your_own_leaves_the_other_devices_in_a_plan(llama):
    plan = runcast.plan(llama(), prices={"h100-sxm": 1000}, max_devices=1)
    assert plan.best.device != "h100-sxm"
    assert next(each for each in plan.choices if each.device == "h100-sxm").price_per_hour == 1000


def test_a_plan_says_that_another_currency_leaves_the_listed_devices_out(llama, tmp_path):
    (path := tmp_path / "prices.csv").write_text("device,price,currency\nh100-sxm,500,JPY")
    plan = runcast.plan(llama(), prices=path, max_devices=1)
    assert [each.device for each in plan.choices] == ["h100-sxm"]
    assert any("JPY" in note for note in plan.notes)


def test_a_budget_keeps_its_cents(cli, llama, tmp_path):
    llama(batch=1).save(path := tmp_path / "profile.json")
    step = runcast.predict(path, on="l4")
    price = 1.3 / (step.high_seconds * 1e6 / 3600)
    asked = ["plan", path, "--on", "l4", "--batch", 1, "--samples", "1M", "--price", f"l4={price}", "--max-devices", 1]
    assert [cli(*asked, "--budget", budget).status for budget in ("1.49", "1.2")] == [0, 1]


@pytest.mark.parametrize("text", ["8,192", "128,256", "8 192", "4,194,304"])
def test_a_length_that_reads_two_ways_is_refused(cli, text):
    result = cli("predict", "gpt2", "--seq", text, "--on", "l4")
    assert result.status == 2
    assert "could mean one length" in result.stderr


@pytest.mark.parametrize(("text", "batch"), [("[8,192]", 2), ("8, 192", 2), ("120,480,64", 3), ("128,256,512", 3)])
def test_a_list_that_reads_one_way_is_taken(cli, tmp_path, text, batch):
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1}))
    assert json.loads(cli("predict", path, "--seq", text, "--on", "l4", "--json").stdout)[0]["batch"] == batch

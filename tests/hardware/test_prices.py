from pathlib import Path

import pytest

from runcast import RuncastError
from runcast.hardware.own_prices import all_prices, read_prices, template


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "prices.csv"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("device,price_per_hour\nh100-sxm,2.5\nt4,\nl4,0.7\n", "utf-8"),
        (
            "Our quotes\r\n\r\nGPU;Price per hour;Notes\r\nH100 SXM;2,50 €;spot\r\n;;\r\nNVIDIA L4;0,70 €;\r\n",
            "utf-8-sig",
        ),
        ("Device\tUSD/hour\nh100-sxm\t$2.50\nl4\t$0.70\nl4\t0.7\n", "utf-16"),
    ],
)
def test_prices_are_read_as_people_save_them(tmp_path, text, encoding):
    assert read_prices(saved(tmp_path, text, encoding)) == {"h100-sxm": 2.5, "l4": 0.7}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("h10,2", 'line 2: unknown device "h10"'),
        ("l4,free", 'line 2: "free" is not a number'),
        ("l4,-1", "above zero"),
        ("l4,1\nL4,2", "line 3: l4 costs 2 here and 1 above"),
        ("l4,$1\nt4,€2", "one currency"),
        ("l4,0,70", "more cells than columns"),
    ],
)
def test_bad_price_names_its_line(tmp_path, rows, message):
    with pytest.raises(RuncastError, match=message):
        read_prices(saved(tmp_path, f"device,price_per_hour\n{rows}\n"))


@pytest.mark.parametrize("shipped", [False, True])
def test_templates_hold_no_prices_and_can_be_filled_in(tmp_path, shipped):
    text = (Path(__file__).parents[2] / "examples" / "prices.csv").read_text() if shipped else template()
    with pytest.raises(RuncastError, match="holds no prices"):
        read_prices(saved(tmp_path, text))
    assert len(read_prices(saved(tmp_path, text.replace(",\n", ",1\n")))) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("text", "currency"),
    [
        ("device,price,currency\nl4,500,JPY", "JPY"),
        ("device,price,Currency\nl4,$500,cad", "CAD"),
        ("device,price,currency\nl4,¥500,CNY", "CNY"),
        ("device,price,currency\nl4,500,kr", "KR"),
        ("device,price,unit\nl4,500,yen per hour", "JPY"),
        ("Quotes in Canadian dollars\ndevice,price\nl4,500", "CAD"),
        ("device,price (CHF)\nl4,500", "CHF"),
        ("device,price\nl4,A$500", "A$"),
        ("device,price,currency\nl4,US$500,USD", "USD"),
    ],
)
def test_only_dollars_are_ranked_against_listed_prices(tmp_path, text, currency):
    prices = read_prices(saved(tmp_path, text))
    assert (prices, prices.currency) == ({"l4": 500}, currency)
    assert ("t4" in all_prices(prices)) == (currency == "USD")


@pytest.mark.parametrize(
    "text",
    [
        "device,gpus,price_per_hour\nh100-sxm,8,24\nl4,,0.7",
        "GPU;GPU count;Price\nh100-sxm;8x;24,00\nl4;1;0,70\nl4;4;2,80",
        "device,gpus,Price per GPU hour\nh100-sxm,8,3\nl4,1,0.7",
    ],
)
def test_a_machines_price_is_shared_by_its_gpus_and_paid_whole(tmp_path, text):
    prices = all_prices(saved(tmp_path, text))
    assert (prices["h100-sxm"].per_hour, prices["h100-sxm"].rented(2)) == (3, 8)
    assert (prices["l4"].per_hour, prices["l4"].rented(2)) == (0.7, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("device,price,currency\nl4,500,JPY\nt4,1.50,USD", "line 3: prices are in both JPY and USD"),
        ("device,price,per\nl4,500,month", 'line 2: the unit is "month"'),
        ("device,price,gpus\nl4,2,0.5", "line 2: gpus must be a whole number"),
    ],
)
def test_a_column_that_changes_a_prices_meaning_is_never_ignored(tmp_path, text, message):
    with pytest.raises(RuncastError, match=message):
        read_prices(saved(tmp_path, text))


def test_flags_cannot_mix_currencies(cli):
    assert "both EUR and USD" in cli("prices", "--price", "l4=€1", "--price", "t4=$1").stderr

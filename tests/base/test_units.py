import pytest

from runcast import RuncastError
from runcast.base import units


def test_quantities_are_read_in_any_case_and_spacing():
    assert [units.parse_seconds(text) for text in ("200ms", "0.2", " 200 MS", "2e5us")] == pytest.approx([0.2] * 4)
    assert (units.parse_bytes("24GB"), units.parse_bytes("24 gib")) == (24 * 10**9, 24 * 2**30)
    assert (units.parse_count("2B"), units.parse_share("5%")) == (2 * 10**9, 0.05)


@pytest.mark.parametrize(
    ("parse", "text"),
    [(units.parse_seconds, "-1s"), (units.parse_seconds, "1e999"), (units.parse_bytes, "24"), (units.parse_share, "5")],
)
def test_a_doubtful_quantity_gets_an_example(parse, text):
    with pytest.raises(RuncastError, match="Write it like"):
        parse(text)


def test_rounding_moves_to_the_next_unit():
    assert [units.format_seconds(each) for each in (0.9996, 0.0123, 90)] == ["1 s", "12.3 ms", "1.5 min"]
    assert (units.format_bytes(2**30), units.format_count(999_999)) == ("1 GiB", "1 M")


def test_money_keeps_its_cents_and_a_count_is_never_rounded():
    assert [units.parse_money(text) for text in ("1.49", "$0.40", "2.5k")] == [1.49, 0.4, 2500]
    assert units.parse_count("1.1T") == 1_100_000_000_000
    for text in ("1.5", "300.000", "1,000"):
        with pytest.raises(RuncastError, match="as a count"):
            units.parse_count(text)


@pytest.mark.parametrize(
    ("show", "first", "second", "expected"),
    [
        (units.format_seconds, 1, 1.002, ("1 s", "1.002 s")),
        (units.format_seconds, 0.2, 0.24, ("200 ms", "240 ms")),
        (units.format_seconds, 0.9999, 1, ("999.9 ms", "1 s")),
        (units.format_bytes, 80 * 2**30, 80 * 2**30 + 2**20, ("80 GiB", "80.001 GiB")),
        (units.format_count, 5000, 4999.9, ("5 k", "4.9999 k")),
        (units.format_money, 5000, 5000.04, ("$5,000.00", "$5,000.04")),
        (units.format_seconds, 1, 1, ("1 s", "1 s")),
    ],
)
def test_two_figures_get_the_digits_that_tell_them_apart(show, first, second, expected):
    assert units.format_apart(show, first, second) == expected


def test_money_shows_its_currency_and_never_an_exponent():
    amounts = [(2.5, "USD"), (0.7, "EUR"), (10862.4, "USD"), (0.0000123, "USD"), (None, "USD")]
    assert [units.format_money(*each) for each in amounts] == ["$2.50", "EUR 0.70", "$10,862", "$0.0000123", "-"]

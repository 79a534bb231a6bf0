"""What a device costs for an hour: the user's own price, or else the listed one."""

import io
import math
import os
import re
from collections.abc import Mapping
from itertools import islice

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_lines
from runcast.base.files.tables import MAX_LINE_CHARACTERS, Row, column_name, parse_number, read_table, write_table
from runcast.base.files.writing import StrPath
from runcast.base.options import amount
from runcast.base.units import DOLLARS
from runcast.hardware.catalogue import all_devices, find_device
from runcast.hardware.price_list import Price, listed_prices

MAX_ROWS = 100_000

Prices = Mapping[str, float] | StrPath

_COLUMNS = ("device", "price_per_hour")
_PER_GPU_HEADERS = ("price_per_gpu_hour", "price_per_device_hour", "price_per_gpu")
_CODES = (
    *("usd", "eur", "gbp", "jpy", "cny", "inr", "krw", "chf", "cad", "aud", "nzd", "sgd", "hkd", "twd", "sek", "nok"),
    *("dkk", "pln", "czk", "huf", "brl", "mxn", "zar", "ils", "aed", "thb", "vnd", "idr", "uah"),
)
_ALIASES = {
    **dict.fromkeys(("gpu", "name", "device_name", "accelerator"), "device"),
    **dict.fromkeys(("price", "cost", "per_hour", "hourly", "hourly_price", "cost_per_hour"), "price_per_hour"),
    **dict.fromkeys(("price_hour", "price_h", "price_hr", *_PER_GPU_HEADERS), "price_per_hour"),
    **{f"{code}{tail}": "price_per_hour" for code in _CODES for tail in ("_per_hour", "_hour", "_h")},
    **{f"{head}_{code}": "price_per_hour" for code in _CODES for head in ("price_per_hour", "price")},
    **dict.fromkeys(("gpu_count", "num_gpus", "n_gpus", "number_of_gpus"), "gpus"),
    **dict.fromkeys(("gpus_per_node", "gpus_per_instance", "gpus_per_machine", "accelerator_count"), "gpus"),
    **dict.fromkeys(("currency_code", "ccy"), "currency"),
    **dict.fromkeys(("per", "period", "billing_period", "billing_unit"), "unit"),
}
_SIGNS = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "\uffe5": "JPY", "₹": "INR", "₩": "KRW", "₽": "RUB"}
_WORDS = {"dollar": "USD", "euro": "EUR", "pound": "GBP", "yen": "JPY", "yuan": "CNY", "rmb": "CNY", "rupee": "INR"}
_WORDS |= {"canadian dollar": "CAD", "australian dollar": "AUD", "singapore dollar": "SGD"}
_CURRENCY = re.compile(
    rf"(?<![a-z])(?:us\$|(?:ca|c|au|a|nz|hk|s|nt|r)\$|{'|'.join(_CODES)}|(?:{'|'.join(_WORDS)})s?)(?![a-z])"
    rf"|[{''.join(_SIGNS)}]",
    re.IGNORECASE,
)
_AN_HOUR = re.compile(r"(?<![a-z])(h|hr|hrs|hours?|hourly)(?![a-z])", re.IGNORECASE)


class OwnPrices(dict[str, float]):
    """The user's prices for one device and hour, by catalogue name. Unless they name a currency, they are dollars."""

    def __init__(self, prices: Mapping[str, float] | None = None) -> None:
        super().__init__(prices or {})
        self.currency: str | None = None
        self.node_sizes: dict[str, set[int]] = {}  # of the devices that are rented in machines of several

    @property
    def in_dollars(self) -> bool:
        return self.currency in (None, DOLLARS)

    def hold_currency(self, *named: str) -> None:
        """Settles the currency. All prices are ranked against each other, so they must share one."""
        currencies = {*named, *filter(None, [self.currency])}
        if len(currencies) > 1:
            raise RuncastError(f"prices are in both {' and '.join(sorted(currencies))}. Convert them to one currency.")
        self.currency = next(iter(currencies), None)


def price_of(device: str, own: Prices | None = None) -> Price | None:
    """The price of a device, by its catalogue name. None if neither the user nor the list has one."""
    return all_prices(own).get(device)


def all_prices(own: Prices | None = None) -> dict[str, Price]:
    """Gives listed and own prices by catalogue name.

    Listed ones are in dollars, so they are left out beside prices in another currency.
    """
    given = read_prices(own)
    listed = listed_prices() if given.in_dollars else {}
    for name, per_hour in given.items():
        node_sizes = tuple(sorted(given.node_sizes.get(name, ())))
        listed[name] = Price(device=name, per_hour=per_hour, node_sizes=node_sizes, currency=given.currency or DOLLARS)
    return listed


def left_out_for_currency(own: Prices | None) -> list[str]:
    """The note for a plan that searches every device with a price."""
    given = read_prices(own)
    if given.in_dollars:
        return []
    return [f"Only the devices with a price of yours were tried: yours are in {given.currency}, and the listed in USD."]


def currencies_in(text: str) -> list[str]:
    """Gives the codes of the currencies that a text names. A dollar sign alone is the US dollar's."""
    found = []
    for mark in _CURRENCY.findall(text):
        word = mark.lower().removesuffix("s")
        found.append(_SIGNS.get(mark.upper().removeprefix("US")) or _WORDS.get(word) or mark.upper())
    return found


def read_prices(prices: Prices | None) -> OwnPrices:
    """Prices by catalogue name, from a mapping or a table. A row whose price is blank is passed over."""
    if prices is None:
        return OwnPrices()
    if isinstance(prices, OwnPrices):
        return prices
    if isinstance(prices, str | os.PathLike):
        return _read_table(prices)
    if not isinstance(prices, Mapping):
        raise RuncastError('prices must be a CSV file or a mapping such as {"h100-sxm": 2.5}.')
    return OwnPrices({find_device(name).name: _checked(price, name) for name, price in prices.items()})


def parse_price(text: str, separator: str = ",") -> float:
    return parse_number(_CURRENCY.sub("", text).strip(), separator)


def template() -> str:
    """A price table with every known device and no prices."""
    text = io.StringIO()
    write_table(text, _COLUMNS, [(device.name, "") for device in all_devices()])
    return text.getvalue().replace("\r\n", "\n")


def _checked(price: object, name: str) -> float:
    return float(amount(f"the price of {name}", price))


def _read_table(path: StrPath) -> OwnPrices:
    prices = OwnPrices()
    names: dict[str, str] = {}
    is_per_gpu = False
    for count, row in enumerate(read_table(path, _COLUMNS, aliases=_ALIASES), 1):
        if count > MAX_ROWS:
            raise row.error(f"over the limit of {MAX_ROWS:,} rows.")
        try:
            if count == 1:  # the header, or a title above it, may name the currency
                above = " ".join(islice(read_lines(path, MAX_LINE_CHARACTERS), row.line - 1))
                is_per_gpu = any(header in column_name(above) for header in _PER_GPU_HEADERS)
                named = currencies_in(above)  # a title may also give a rate of exchange
                prices.hold_currency(*([each for each in named if each != DOLLARS] or named)[:1])
            if row.text("price_per_hour"):
                _add_row(prices, row, names, is_per_gpu)
        except RuncastError as error:
            raise row.error(str(error)) from None
    if not prices:
        raise RuncastError(f"{path} holds no prices. Fill in price_per_hour for the devices that you can rent.")
    return prices


def _add_row(prices: OwnPrices, row: Row, names: dict[str, str], is_per_gpu: bool) -> None:
    """Adds the price in a row. `names` remembers the catalogue's name for each one that was typed."""
    if (typed := row.text("device")) not in names:
        names[typed] = find_device(typed).name
    name, text = names[typed], row.text("price_per_hour")
    price = _checked(parse_price(text, row.separator), typed)
    unit, stated = row.text("unit"), row.text("currency")
    if unit and not _AN_HOUR.search(unit) and not _CURRENCY.fullmatch(unit):
        raise RuncastError(f'the unit is "{unit[:40]}", and prices must be for an hour.')
    named = [*currencies_in(text), *currencies_in(unit)]
    if stated:  # it says whose dollar or yuan a sign in the price is
        named = [each for each in currencies_in(text) if each not in (DOLLARS, "JPY")]
        named += currencies_in(stated)[:1] or [stated[:40].upper()]
    prices.hold_currency(*named)
    gpus = _gpus_in(row)
    if not (is_per_gpu or "gpu" in unit.lower()):
        price /= gpus
    is_new = name not in prices
    if not math.isclose(prices.setdefault(name, price), price):
        raise RuncastError(f"{name} costs {price:g} here and {prices[name]:g} above. Keep one row per device.")
    if gpus == 1:
        prices.node_sizes.pop(name, None)
    elif is_new or name in prices.node_sizes:
        prices.node_sizes.setdefault(name, set()).add(gpus)


def _gpus_in(row: Row) -> int:
    if not (text := row.text("gpus")):
        return 1
    gpus = parse_number(text.lower().strip("x\u00d7 "), row.separator)
    if gpus < 1 or gpus != int(gpus):
        raise RuncastError(f'gpus must be a whole number of at least 1, not "{text[:40]}".')
    return int(gpus)

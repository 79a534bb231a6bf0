"""Today's on-demand prices, through gpuhunt."""

import logging
import re
from collections import Counter
from datetime import date
from typing import Any, NamedTuple

from runcast.base import extras
from runcast.base.errors import RuncastError, describe
from runcast.hardware.catalogue import shipped_devices
from runcast.hardware.price_list import Offer, Price, save_prices, typical_prices

_SOURCE = "gpuhunt (github.com/dstackai/gpuhunt)"
_OTHER_TERMS = re.compile("calendar|reserv|commit|capacity-block|community|spot")
# gpuhunt names a chip and its memory. The catalogue tells apart the forms in which one chip is sold.
_FORMS = {
    ("A100", 40): ("a100-sxm-40gb", "a100-pcie-40gb"),
    ("A100", 80): ("a100-sxm-80gb", "a100-pcie-80gb"),
    ("H100", 80): ("h100-sxm", "h100-pcie"),
    ("V100", 16): ("v100-dgx1", "v100-pcie-16gb"),
    ("V100", 32): ("v100-sxm-32gb", "v100-pcie-32gb"),
    ("RTX6000", 24): ("quadro-rtx-6000", "quadro-rtx-6000"),
    ("RTX4060Ti", 16): ("rtx-4060-ti-16gb", "rtx-4060-ti-16gb"),
}


class PriceUpdate(NamedTuple):
    prices: list[Price]
    unknown: list[str]  # accelerators on offer that the catalogue lacks, or slices of one
    unreached: list[str]  # providers


def update_prices() -> PriceUpdate:
    """Fetches the catalogues that gpuhunt publishes, and saves a typical price for each device in them."""
    extras.require("prices", "Updating prices")
    items, unreached = _fetch()
    by_name = {_plain(name): each for each in shipped_devices() for name in (each.name, *each.aliases)}
    offers, unknown = [], Counter[str]()
    for item in items:
        memory_gb = round(item.gpu_memory or 0)
        forms = _FORMS.get((item.gpu_name, memory_gb))
        device = by_name.get(_plain(forms["pcie" in item.instance_name.lower()] if forms else item.gpu_name))
        # A slice of a GPU has its name and a part of its memory.
        if device is None or not 0.8 < memory_gb * 2**30 / device.memory_bytes < 1.25:
            unknown[f"{item.gpu_name} {memory_gb} GB"] += 1
        else:
            offers.append(Offer(device.name, item.provider, item.gpu_count, item.price / item.gpu_count))
    if not offers:
        raise RuncastError("gpuhunt lists no on-demand price for a known device. The prices are as they were.")
    prices = typical_prices(offers, date.today().isoformat(), _SOURCE)
    save_prices(prices)
    return PriceUpdate(prices, sorted(unknown), unreached)


def _plain(name: str) -> str:
    return name.replace("-", "").casefold()


def _fetch() -> tuple[list[Any], list[str]]:
    from gpuhunt import Catalog
    from gpuhunt._internal.catalog import OFFLINE_PROVIDERS

    # It would log a traceback for each provider that it cannot reach.
    logging.getLogger("gpuhunt").setLevel(logging.CRITICAL)
    # Its default catalogue also calls providers' own APIs, with any credentials in the environment.
    catalog = Catalog(auto_reload=False)
    try:
        catalog.load()
        items = catalog.query(spot=False, min_gpu_count=1)
    except Exception as error:
        cause = describe(error.__cause__ or error)
        raise RuncastError(f"cannot fetch prices ({cause}). The prices are as they were.") from error
    unreached = [provider for provider in OFFLINE_PROVIDERS if provider not in catalog.catalog]
    return [item for item in items if item.gpu_name and item.price > 0 and _is_on_demand(item)], unreached


def _is_on_demand(item: Any) -> bool:
    """gpuhunt calls every offer that cannot be interrupted on-demand, reserved and community ones too."""
    if any(_OTHER_TERMS.search(flag) for flag in item.flags) or item.provider_data.get("is_dws_calendar_mode"):
        return False
    # RunPod's own machines are in a data centre, such as US-KS-2. Its community's have only a country.
    return not (item.provider == "runpod" and re.fullmatch("[A-Z]{2}", item.location))

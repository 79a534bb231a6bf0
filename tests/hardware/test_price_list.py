import io
import json
import threading
import zipfile
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runcast.cli.running import prices_of
from runcast.hardware.catalogue import find_device
from runcast.hardware.own_prices import all_prices, price_of
from runcast.hardware.price_list import Price, listed_prices

HEADER = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags\n"
OFFERS = {
    "runpod": [
        ("NVIDIA H100 80GB HBM3", 3.0, 1, "H100", 80, False),
        ("NVIDIA H100 80GB HBM3", 2.8, 1, "H100", 80, False),
        ("NVIDIA H100 80GB HBM3", 1.0, 1, "H100", 80, True),
        ("NVIDIA H100 80GB HBM3", 1.5, 1, "H100", 80, False, "CA"),
        ("NVIDIA H100 PCIe", 2.0, 1, "H100", 80, False),
    ],
    "nebius": [("one", 2.5, 1, "H100", 80, False), ("eight", 16.0, 8, "H100", 80, False)],
    "gcp": [("a4-highgpu-8g", 40.0, 8, "B200", 180, False, "us-east1-b", "gcp-dws-calendar-mode gcp-a4")],
    "aws": [
        ("p5.4xlarge", 7.0, 1, "H100", 80, False),
        ("p6", 80.0, 8, "B200", 180, False),
        ("g6f.large", 0.2, 1, "L4", 3, False),
        ("g4ad", 0.4, 1, "V520", 8, False),
    ],
}


def row(name, price, gpus, gpu, memory, spot, location="US-KS-2", flags=""):
    return f"{name},{location},{price},8,64,{gpus},{gpu},{memory},{spot},,nvidia,{flags}\n"


@pytest.fixture
def published(monkeypatch):
    """Serves gpuhunt's catalogues on this machine. A provider that is not in the result is not found."""
    pytest.importorskip("gpuhunt")
    offers = dict(OFFERS)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            provider = self.path.split("/")[1]
            if provider not in offers:
                return self.send_error(404)
            rows = "".join(row(*offer) for offer in offers[provider])
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
                archive.writestr(f"{provider}.csv", HEADER + rows)
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(b"1" if self.path.endswith("version") else packed.getvalue())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GPUHUNT_CATALOG_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield offers
        server.shutdown()


def test_every_listed_price_has_a_device_a_date_and_a_machine():
    assert {"t4", "l4", "h100-sxm", "mi300x"} < set(listed_prices())
    for name, price in listed_prices().items():
        assert find_device(name).name == name
        assert price.lowest_per_hour <= price.per_hour <= price.highest_per_hour
        assert price.node_sizes[-1] <= find_device(name).node_devices
        assert date.fromisoformat(price.date).isoformat() in price.basis


def test_own_price_wins_and_leaves_the_others_listed():
    own = {"H100 SXM": 1.25}
    assert (price_of("h100-sxm", own).per_hour, price_of("h100-sxm", own).basis) == (1.25, "your price")
    assert price_of("l4", own) == listed_prices()["l4"]
    assert price_of("titan-v", own) is None


@pytest.mark.parametrize("text", ["device,price\nl4,0.7 €", "device,EUR per hour\nl4,0.7", "In £\ngpu,price\nl4,0.7"])
def test_dollars_are_never_ranked_against_another_currency(tmp_path, text):
    (path := tmp_path / "prices.csv").write_text(text, encoding="utf-8")
    assert list(all_prices(path)) == ["l4"]
    assert list(all_prices(prices_of(path, ["t4=0.3"]))) == ["l4", "t4"]
    assert list(all_prices(prices_of(None, ["t4=€0.3"]))) == ["t4"]


def test_whole_machines_are_paid_for():
    price = Price(device="x", per_hour=1, node_sizes=(1, 2, 4, 8))
    assert [price.rented(count) for count in (1, 3, 8, 9, 16)] == [1, 4, 8, 16, 16]
    assert Price(device="x", per_hour=1).rented(3) == 3
    up_to_ten = Price(device="x", per_hour=1, node_sizes=tuple(range(1, 11)))
    assert [up_to_ten.rented(count) for count in (10, 16, 20, 64)] == [10, 16, 24, 64]


def test_update_takes_the_median_provider_on_demand(cli, published):
    before = listed_prices()
    result = cli("prices", "update", "--json")
    found = {price["device"]: price for price in json.loads(result.stdout)}
    h100 = found["h100-sxm"]
    assert (h100["per_hour"], h100["provider"], h100["node_sizes"]) == (2.8, "runpod", [1, 8])
    assert (h100["lowest_per_hour"], h100["highest_per_hour"], h100["date"]) == (2.5, 7.0, date.today().isoformat())
    assert found["h100-pcie"]["per_hour"] == 2.0
    assert (price_of("b200").per_hour, price_of("b200").rented(1)) == (10.0, 8)
    assert price_of("l4") == before["l4"]
    assert "L4 3 GB, V520 8 GB" in result.stderr
    assert "azure" in result.stderr


def test_failed_update_keeps_the_prices(cli, published):
    cli("prices", "update")
    before = listed_prices()
    published.clear()
    result = cli("prices", "update")
    assert (result.status, listed_prices()) == (2, before)
    assert "404" in result.stderr


def test_damaged_list_is_named_and_an_update_replaces_it(cli, published, runcast_home):
    (runcast_home / "prices.json").write_text('{"format": "runcast-prices", "version": 1, "prices": [{}]}')
    assert "damaged price list" in cli("prices").stderr
    assert cli("prices", "update").status == 0
    assert "your price" in cli("prices", "--price", "l4=0.5").stdout

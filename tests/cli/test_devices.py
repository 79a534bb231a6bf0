import json

import pytest

from runcast.hardware.catalogue import find_device
from runcast.runtimes.kernels import Matmul
from runcast.step.costs.choosing import cost_model_for

# The figures of an RTX 4080.
SHEET = """
name = "my-gpu"
title = "[bold]mine"
architecture = "ada"
segment = "consumer"
mem_gb = 16
mem_kind = "gddr"
mem_bw_gb_s = 717
fp32_tflops = 48.7
bf16_tflops = 97.5
sm_count = 76
clock_mhz = 2505
l2_mb = 64
power_w = 320
"""


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "gpu.toml").write_text(SHEET)
    return tmp_path / "gpu.toml"


def test_the_list_says_which_devices_are_fitted_and_fits_80_columns(cli):
    listed = {device["name"]: device for device in json.loads(cli("devices", "--json").stdout)}
    assert listed["h100-sxm"]["fitted"]
    assert not any(listed[name]["fitted"] for name in ("rtx-5090", "rtx-a6000", "l40", "a10g", "mi325x"))
    text = cli("devices").stdout
    assert all(name in text for name in listed)
    assert max(map(len, text.splitlines())) <= 80


def test_an_added_datasheet_is_priced_like_its_twin_in_the_catalogue(cli, sheet):
    assert cli("devices", "add", sheet).status == 0
    assert "[bold]mine" in cli("devices", "show", "My GPU").stdout
    table = [Matmul(1, 4096, 4096, 4096, "bf16"), Matmul(1, 1, 4096, 4096, "bf16")]
    mine, twin = (cost_model_for(find_device(name)).price(table).seconds for name in ("my-gpu", "rtx-4080"))
    assert mine == pytest.approx(twin)


def test_adding_replaces_nothing_unasked_and_never_a_built_in(cli, sheet):
    cli("devices", "add", sheet)
    sheet.write_text(SHEET.replace("mem_gb = 16", "mem_gb = 32"))
    assert "--overwrite" in cli("devices", "add", sheet).stderr
    assert find_device("my-gpu").memory_bytes == 16 * 2**30
    assert json.loads(cli("devices", "add", sheet, "--overwrite", "--json").stdout)["memory_bytes"] == 32 * 2**30
    sheet.write_text(SHEET.replace("my-gpu", "H100"))
    refused = cli("devices", "add", sheet, "--overwrite")
    assert (refused.status, "built-in h100-sxm" in refused.stderr) == (2, True)


def test_the_list_is_grouped_and_can_keep_to_one_kind(cli):
    text = cli("devices", "--kind", "unified").stdout
    assert ("Macs and iPhones" in text, "m4-pro" in text, "h100-sxm" in text) == (True, True, False)
    assert {device["kind"] for device in json.loads(cli("devices", "--kind", "CPU", "--json").stdout)} == {"cpu"}


def test_a_mac_shows_its_gpus_share_and_its_cores(cli):
    shown = json.loads(cli("devices", "show", "m4-pro-48gb", "--json").stdout)
    assert shown["gpu_memory_bytes"] == 36 * 2**30
    assert [cores["count"] for cores in shown["processor"]["cores"]] == [10, 4]


def test_a_cpu_is_added_from_a_few_figures_and_says_what_was_assumed(cli, sheet):
    sheet.write_text('name = "my-server"\ncpu = "Neoverse-V2"\ncpu_cores = 16\nmem_gb = 64\n')
    text = cli("devices", "add", sheet).stdout
    assert ("16 neoverse-v2 cores" in text, "graviton4" in text) == (True, True)
    assert find_device("my-server").processor.core_count == 16

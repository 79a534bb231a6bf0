import pytest

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import device_document
from runcast.hardware.datasheet import read_datasheet

LEAST = 'name = "My GPU"\nmem_gb = 48\nmem_bw_gb_s = 1344\nfp32_tflops = 65.5\n'


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "gpu.toml").write_bytes(text.encode(encoding))
        return read_datasheet(tmp_path / "gpu.toml")

    return run


def test_four_figures_are_enough_and_the_rest_is_declared(read):
    device = read(LEAST)
    assert (device.name, device.memory_bytes, device.memory_bytes_per_second) == ("my-gpu", 48 * 2**30, 1344e9)
    assert device.flops_per_second == {"fp32": 65.5e12}
    assert {"sm_count = 142", "l2_mb = 32", "a typical power limit"} <= set(device.assumptions)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LEAST.replace("\n", "\r\n"), "utf-8-sig"),
        (LEAST, "utf-16"),
        ("[device]\n" + LEAST.upper(), "utf-8"),
        (LEAST.replace("65.5", '"65,5"').replace("48", '"48 GB"'), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_device(read, text, encoding):
    assert device_document(read(text, encoding)) == device_document(read(LEAST))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST.replace("mem_gb = 48\n", ""), "mem_gb is missing"),
        (LEAST + "bf16_tflop = 260", "Did you mean bf16_tflops"),
        (LEAST.replace("1344", "1.344"), "in GB/s"),
        (LEAST.replace("1344", '"1,344"'), "could mean"),
        (LEAST.replace("48", "nan"), "mem_gb must be a number"),
        (LEAST + "Mem_GB = 24", "twice"),
        (LEAST + 'architecture = "kepler"', "Choose the nearest of"),
        (LEAST.replace("My GPU", "../up"), "cannot name a device"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(RuncastError, match=message):
        read(text)

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from runcast.base.errors import RuncastError
from runcast.fit.priors import priors
from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.kernels import Experts, Matmul, MemoryBoundKernel
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.datasheet.parameters import (
    SHIPPED,
    all_traits,
    read_parameters,
    shipped_parameters,
    training_traits,
    traits_of,
    write_parameters,
)

STORED = Path(__file__).parents[3] / "stored/runcast-parameters-v1/parameters.json"


def copy_seconds(parameters=None):
    model = cost_model_for(find_device("t4"), parameters=parameters)
    return model.price([MemoryBoundKernel("elementwise", 2**32, 2**32, 2**30)]).seconds[0]


def test_the_shipped_file_is_small_and_holds_every_parameter():
    assert SHIPPED.stat().st_size < 5e6
    assert shipped_parameters().values.keys() == priors().keys()


def test_a_version_1_file_opens_and_takes_shipped_values_for_what_it_lacks():
    parameters = read_parameters(STORED)
    assert parameters.resolve(["device=t4"])["memory.efficiency"] == 0.25
    assert parameters.values["launch.gap_us"] == shipped_parameters().values["launch.gap_us"]
    assert parameters.evidence == {"t4": ["memory-bound kernels"]}
    assert parameters.intervals == {"eager": [0.9, 1.2]}


def test_a_file_from_before_the_engines_kernels_prices_them_as_shipped():
    kernels = [Experts(1, 1, 1, 128, 128, "fp8", scaling="block"), MemoryBoundKernel("fused", 64, 64, 32)]
    old, shipped = (
        cost_model_for(find_device("b200"), parameters=each, traits=("engine=sglang",)).price(kernels).seconds
        for each in (read_parameters(STORED), shipped_parameters())
    )
    assert old == pytest.approx(shipped, rel=0.05)


def test_other_parameters_apply_by_environment_or_when_passed_in(monkeypatch):
    usual = copy_seconds()
    assert copy_seconds(read_parameters(STORED)) == pytest.approx(2**33 / 320e9 / 0.25, rel=0.02)
    assert copy_seconds() == usual
    monkeypatch.setenv("RUNCAST_PARAMETERS", str(STORED))
    assert copy_seconds() > 2 * usual


@pytest.mark.parametrize(
    "damage", [{"values": {"memory.efficiency": -1}}, {"factors": 3}, {"intervals": {"eager": [1]}}]
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    write_parameters(shipped_parameters(), path := tmp_path / "parameters.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(RuncastError, match="damaged"):
        read_parameters(path)


@pytest.mark.parametrize("situation", ["eager", "train", "compiled", "serving", "host-bound"])
def test_the_less_is_known_of_a_device_the_wider_its_interval(situation):
    measured, datasheet = find_device("rtx-4090"), find_device("rtx-4080")
    widths = []
    for device in (measured, datasheet, replace(datasheet, assumptions=("l2_mb = 32",))):
        low, high = cost_model_for(device).interval(situation)
        assert low < 1 < high
        widths.append(high / low)
    assert widths[0] < widths[1] < widths[2]


def test_a_device_says_what_it_rests_on():
    assert "whole models" in cost_model_for(find_device("rtx-4090")).basis()
    assert "single operators" in cost_model_for(find_device("b200")).basis()
    assert "other ada GPUs" in cost_model_for(find_device("rtx-4080")).basis()
    assert "no GPU of this architecture" in cost_model_for(find_device("rx-7900-xtx")).basis()


def test_what_belongs_to_one_measured_machine_is_in_no_prediction():
    factors = shipped_parameters().factors
    assert not any("host.slowness" in of for trait, of in factors.items() if trait.startswith("device="))
    # The same chip at nearly the same power limit, which the one throttled card made half as slow again.
    product = [Matmul(1, 8192, 8192, 8192, "bf16")]
    workstation, server = (
        cost_model_for(find_device(name)).price(product).seconds[0] for name in ("rtx-6000-ada", "l40s")
    )
    assert workstation == pytest.approx(server, rel=0.15)


def test_every_shipped_number_is_within_its_physical_range_on_every_device():
    parameters = shipped_parameters()
    assert parameters.values.keys() == priors().keys()
    for device, framework in product(shipped_devices(), (None, *FRAMEWORKS)):
        trained = FRAMEWORKS[framework].traits + training_traits(device) if framework else ()
        for name, value in parameters.resolve(traits_of(device) + trained).items():
            assert 0.98 * priors()[name].least <= value <= 1.02 * priors()[name].most, (device.name, framework, name)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "tensorrt-llm", "never-timed"])
def test_every_number_of_an_engine_is_within_its_physical_range_on_every_device(engine):
    for device in shipped_devices():
        for name, value in shipped_parameters().resolve(all_traits(device, (f"engine={engine}",))).items():
            assert 0.98 * priors()[name].least <= value <= 1.02 * priors()[name].most, (device.name, name)

"""The cost model for a device."""

from runcast.base.errors import RuncastError
from runcast.hardware.cluster import Wiring, cluster_of
from runcast.hardware.device import Device
from runcast.step.costs.cost_model import CostModel
from runcast.step.costs.datasheet.datasheet_model import DatasheetModel
from runcast.step.costs.datasheet.parameters import Parameters, default_parameters


def is_only_for_local_engines(device: Device) -> bool:
    """Metal's kernels are not CUDA's, so another GPU's efficiencies would say nothing of PyTorch on it."""
    return device.calibration is None and device.vendor == "apple"


def cost_model_for(
    device: Device,
    wiring: Wiring | None = None,
    clock_mhz: float | None = None,
    parameters: Parameters | None = None,
    traits: tuple[str, ...] = (),
) -> CostModel:
    """Raises RuncastError for a GPU on which PyTorch's kernels cannot be priced."""
    if device.calibration is None and device.is_cpu and device.processor:
        from runcast.step.costs.cpu_datasheet.cpu_model import CpuDatasheetModel

        return CpuDatasheetModel(device, device.processor, clock_mhz)
    if is_only_for_local_engines(device):
        raise RuncastError(
            f"runcast has no timings of PyTorch on Apple's GPUs (MPS). Use --on {device.name}-cpu for its CPU, "
            "or `runcast predict --engine llama.cpp` for a language model."
        )
    if device.calibration is None:
        return DatasheetModel(cluster_of(device, wiring), parameters or default_parameters(), clock_mhz, traits)
    if clock_mhz is not None:
        raise RuncastError(f"{device.name} is priced at the clock it was calibrated at. Leave clock_mhz out.")
    from runcast.step.costs.calibrated.calibrated_model import (
        CalibratedModel,  # it needs scipy, which is slow to import
    )

    return CalibratedModel(device)

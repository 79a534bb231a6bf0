"""NVML's Python module, `pynvml`, answered from the catalogue. A device's handle is its index."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from runcast.sources.emulation.commands.gpu_counts import Launch
from runcast.sources.emulation.commands.nvidia_smi import CUDA_VERSION, DRIVER_VERSION, bus_id_of, uuid_of
from runcast.sources.emulation.patching import always, assign, nothing

NVML_PACKAGES = ("pynvml", "nvidia_smi")  # the second comes with nvidia-ml-py3
_NOT_SUPPORTED, _INVALID_ARGUMENT = 3, 2


class NVMLError(Exception):
    def __init__(self, value: int = _NOT_SUPPORTED) -> None:
        super().__init__("Invalid Argument" if value == _INVALID_ARGUMENT else "Not Supported")
        self.value = value


def fill_nvml(launch: Launch, used_bytes: Callable[[], int], module: ModuleType) -> None:
    count = launch.count().node_gpus

    def by_index(index: int) -> int:
        if not 0 <= index < count:
            raise NVMLError(_INVALID_ARGUMENT)
        return index

    def memory(handle: int, version: Any = None) -> SimpleNamespace:
        total = int(launch.fact("total_memory"))
        used = min(used_bytes(), total)
        return SimpleNamespace(total=total, used=used, free=total - used, reserved=0)

    def any_other(name: str) -> Any:
        """Callers are ready for a device that does not support a query."""

        def not_supported(*args: Any, **kwargs: Any) -> None:
            raise NVMLError

        if name.startswith("NVMLError"):
            return NVMLError
        if name.startswith("NVML_"):
            return 0
        if name.startswith("nvml"):
            return not_supported
        raise AttributeError(name)

    answers: dict[str, Any] = {
        **dict.fromkeys(("Init", "InitWithFlags", "Shutdown"), nothing),
        **dict.fromkeys(("SystemGetDriverVersion", "SystemGetNVMLVersion"), always(DRIVER_VERSION)),
        "SystemGetCudaDriverVersion": always(int(float(CUDA_VERSION)) * 1000),
        "DeviceGetCount": always(count),
        **dict.fromkeys(("DeviceGetHandleByIndex", "DeviceGetIndex"), by_index),
        "DeviceGetHandleByUUID": always(0),
        "DeviceGetName": lambda handle: launch.fact("name"),
        "DeviceGetUUID": uuid_of,
        "DeviceGetPciInfo": lambda handle: SimpleNamespace(busId=bus_id_of(handle)),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetCudaComputeCapability": lambda handle: (launch.fact("major"), launch.fact("minor")),
        "DeviceGetUtilizationRates": always(SimpleNamespace(gpu=0, memory=0)),
        **dict.fromkeys(("DeviceGetTemperature", "DeviceGetPowerUsage", "DeviceGetClockInfo"), always(0)),
        **dict.fromkeys(("DeviceGetTotalEnergyConsumption", "DeviceGetEnforcedPowerLimit"), always(0)),
        **dict.fromkeys(("DeviceGetPowerManagementLimit", "DeviceGetFanSpeed"), always(0)),
        **dict.fromkeys(("DeviceGetComputeRunningProcesses", "DeviceGetGraphicsRunningProcesses"), always([])),
    }
    names = {f"nvml{name}": answer for name, answer in answers.items()}
    names |= {"NVMLError": NVMLError, "NVML_TEMPERATURE_GPU": 0, "NVML_ERROR_NOT_SUPPORTED": _NOT_SUPPORTED}
    assign(module, **names, __getattr__=any_other, __all__=list(names))

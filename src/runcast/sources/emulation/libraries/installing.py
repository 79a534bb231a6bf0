"""Every library's stand-in, put in place before the script starts."""

from functools import partial
from pathlib import Path

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries import flash_attention
from runcast.sources.emulation.libraries.checkpoint_files import stand_in_for_checkpoints
from runcast.sources.emulation.libraries.data_loaders import time_loaders
from runcast.sources.emulation.libraries.deepspeed.package import DEEPSPEED_VERSION, DeepSpeedPackage
from runcast.sources.emulation.libraries.exported_models import stand_in_for_exports
from runcast.sources.emulation.libraries.hub_kernels import fill_kernels, stand_in_for_hub_kernels
from runcast.sources.emulation.libraries.idle_optimizers import stand_in_for_optimizers
from runcast.sources.emulation.libraries.loggers import LOGGERS, fill_logger
from runcast.sources.emulation.libraries.missing_kernels import note_missing_kernels
from runcast.sources.emulation.libraries.native_kernels import stand_in_for_kernels
from runcast.sources.emulation.libraries.pretrained import stand_in_for_pretrained
from runcast.sources.emulation.libraries.refusals import refuse_engines
from runcast.sources.emulation.libraries.stand_in_modules import StandInPackage, is_installed, replace_packages
from runcast.sources.emulation.libraries.transformers_attention import stand_in_for_flash_implementations
from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.emulation.user_code import UserCode


def stand_in_for_libraries(gpu: EmulatedGpu, watch: Watch, code: UserCode, scratch: Path) -> None:
    stand_in_for_optimizers(watch.live)
    stand_in_for_pretrained(gpu)
    stand_in_for_kernels(gpu)
    refuse_engines(gpu)
    stand_in_for_hub_kernels(gpu)
    stand_in_for_flash_implementations(gpu, code)
    note_missing_kernels(gpu, code)
    replace_packages(code, _stand_in_packages(gpu, watch))
    time_loaders(watch)
    stand_in_for_exports()
    stand_in_for_checkpoints(scratch)


def _stand_in_packages(gpu: EmulatedGpu, watch: Watch) -> dict[str, StandInPackage]:
    packages = dict.fromkeys(LOGGERS, StandInPackage(fill_logger))
    flash = StandInPackage(lambda module: flash_attention.fill(module, gpu.refuse))
    packages |= {"flash_attn": flash, "flash_attn_interface": flash}
    packages["deepspeed"] = StandInPackage(DeepSpeedPackage(gpu, watch.live).fill, DEEPSPEED_VERSION)
    if not is_installed("kernels"):
        packages["kernels"] = StandInPackage(partial(fill_kernels, gpu))
    return packages

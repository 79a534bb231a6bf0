"""Every library's stand-in, put in place before the script starts."""

from pathlib import Path

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.checkpoint_files import stand_in_for_checkpoints
from runcast.sources.emulation.libraries.data_loaders import time_loaders
from runcast.sources.emulation.libraries.exported_models import stand_in_for_exports
from runcast.sources.emulation.libraries.idle_optimizers import stand_in_for_optimizers
from runcast.sources.emulation.libraries.native_kernels import stand_in_for_kernels
from runcast.sources.emulation.libraries.pretrained import stand_in_for_pretrained
from runcast.sources.emulation.libraries.refusals import refuse_engines
from runcast.sources.emulation.libraries.stand_in_modules import replace_packages
from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.emulation.user_code import UserCode


def stand_in_for_libraries(gpu: EmulatedGpu, watch: Watch, code: UserCode, scratch: Path) -> None:
    stand_in_for_optimizers(watch.live)
    stand_in_for_pretrained(gpu)
    stand_in_for_kernels(gpu)
    refuse_engines(gpu)
    replace_packages(code, gpu.refuse)
    time_loaders(watch)
    stand_in_for_exports()
    stand_in_for_checkpoints(scratch)

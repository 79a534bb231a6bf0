"""Apple's MLX, as mlx-lm runs it."""

from runcast.base.errors import RuncastError
from runcast.runtimes.local.setup import LocalSetup
from runcast.runtimes.local_facts import NEWEST_ERA, CommandModel, LocalEngine, StartCommand
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.shell_words import Flags, command_line

_PREFILL_STEP_SIZE = 2048
_CACHE_BITS = {"q8_0": 8, "q4_0": 4}
_ANY_CHECKPOINT = "MODEL"


def _era_of(version: str | None, on_cpu: bool) -> str:
    if version is not None:
        raise RuncastError("runcast does not tell MLX's versions apart. Leave engine_version out.")
    return NEWEST_ERA


def _command(model: CommandModel, setup: LocalSetup, layers: int) -> StartCommand:
    program, flags = "mlx_lm.server", Flags(model=model.location or _ANY_CHECKPOINT)
    if setup.cache_type in _CACHE_BITS:  # the server has no flag for it
        program = "mlx_lm.generate"
        flags |= {"kv-bits": _CACHE_BITS[setup.cache_type], "quantized-kv-start": 0}
    if setup.ubatch_size != _PREFILL_STEP_SIZE:
        flags["prefill-step-size"] = setup.ubatch_size
    note = f"{_ANY_CHECKPOINT} stands for {model.name} in {model.quantize}, as mlx_lm.convert writes it."
    return StartCommand(command_line([program], flags), () if model.location else (note,))


RUNTIMES = [
    Runtime(
        name="mlx",
        local=LocalEngine(
            backends={"apple": ("metal",)},
            ubatch_size=_PREFILL_STEP_SIZE,
            splits=False,
            era_of=_era_of,
            command=_command,
        ),
    )
]

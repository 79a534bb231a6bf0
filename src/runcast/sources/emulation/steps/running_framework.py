"""Whose training loop the script is in."""

from runcast.sources.emulation.user_code import frames

_TRAINER_MODULES = {"transformers.trainer": "transformers", "torchtitan.trainer": "torchtitan"}


def running_framework() -> str:
    """Its name among the frameworks of `predict`. Call it from inside a step."""
    for frame in frames():
        if framework := _TRAINER_MODULES.get(frame.f_globals.get("__name__", "")):
            return framework
    return "pytorch"

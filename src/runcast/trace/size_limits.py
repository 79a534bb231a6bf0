"""The largest workload that is traced or rescaled."""

from runcast.base.errors import RuncastError
from runcast.trace.workload_options import Options

MAX_TOKENS = 2**27  # token ids and labels are real even when nothing else is
MAX_IMAGE_SIZE = 2**14


def check_size(options: Options, batch: int | None = None) -> None:
    """`batch` stands in for the options' own."""
    longest = max(options.seq) if isinstance(options.seq, tuple) else options.seq
    if (batch or options.batch or 1) * ((longest or 1) + (options.new_tokens or 0)) > MAX_TOKENS:
        what = "batch times seq" if longest or options.new_tokens else "batch"
        raise RuncastError(f"{what} is over the limit of {MAX_TOKENS:,}. Ask for a smaller batch.")
    if (options.image_size or 0) > MAX_IMAGE_SIZE:
        raise RuncastError(f"image_size is over the limit of {MAX_IMAGE_SIZE:,} pixels. Ask for a smaller image.")

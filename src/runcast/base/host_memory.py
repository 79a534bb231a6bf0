"""This machine's memory."""


def available_bytes() -> int:
    import psutil  # a script's environment may lack it, and a script never asks

    return int(psutil.virtual_memory().available)

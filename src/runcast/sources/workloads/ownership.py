"""Whether code of the user's may have changed torch or a model's library in this process."""

from contextvars import ContextVar

# Set where none has, as in runcast's own commands.
own_process: ContextVar[bool] = ContextVar("own_process", default=False)

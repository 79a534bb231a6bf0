"""Replacing other people's functions, now or once their module is imported. Nothing is put back."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from wrapt import register_post_import_hook

F = TypeVar("F", bound=Callable[..., Any])


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def assign(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def around(owner: Any, *names: str) -> Callable[[F], F]:
    """The function is called in place of each of these, with the original first. Missing names are passed over."""

    def wrapped(function: F, original: Any) -> Any:
        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        return wrapper

    def decorate(function: F) -> F:
        for name in names:
            found = inspect.getattr_static(owner, name, None)
            if isinstance(found, classmethod | staticmethod):
                setattr(owner, name, type(found)(wrapped(function, found.__func__)))
            elif found is not None:
                setattr(owner, name, wrapped(function, found))
        return function

    return decorate


def on_import(*names: str) -> Callable[[F], F]:
    """The function is given each of these modules once: now if it is loaded, or else before its import returns."""

    def register(hook: F) -> F:
        for name in names:
            register_post_import_hook(hook, name)
        return hook

    return register


class Inert:
    """Takes any call, attribute or item, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decorates = len(args) == 1 and not kwargs and inspect.isfunction(args[0])
        return args[0] if decorates else Inert()

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (Inert,)

    def __iter__(self) -> Any:
        return iter(())

    def __str__(self) -> str:
        return "disabled"

    def __instancecheck__(self, instance: Any) -> bool:
        return False

    def __getitem__(self, *key: Any) -> "Inert":
        return Inert()

    __enter__ = __or__ = __ror__ = __getitem__
    __exit__ = __setitem__ = nothing
    __fspath__ = __str__

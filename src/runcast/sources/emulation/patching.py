"""Replacing other people's functions, now or once their module is imported. Nothing is put back."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_before_hooks: dict[str, list[Callable[[], Any]]] = {}
_after_hooks: dict[str, list[Callable[[Any], Any]]] = {}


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
            module = sys.modules.get(name)
            if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
                _follow_imports()
                _after_hooks.setdefault(name, []).append(hook)
            else:
                hook(module)
        return hook

    return register


def before_import(*names: str) -> Callable[[F], F]:
    """The function is called once for each of these modules, before it is first looked for."""

    def register(hook: F) -> F:
        _follow_imports()
        for name in names:
            _before_hooks.setdefault(name, []).append(hook)
        return hook

    return register


@cache
def _follow_imports() -> None:
    """A finder would not do: it cannot tell when a module ends that was loading already when its hook came."""

    @around(importlib._bootstrap, "_find_and_load_unlocked")
    def load(original: Any, name: str, *args: Any) -> Any:
        for hook in _before_hooks.pop(name, ()):
            hook()
        module = sys.modules.get(name) or original(name, *args)
        for after in _after_hooks.pop(name, ()):
            after(module)
        return module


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

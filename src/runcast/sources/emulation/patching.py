"""Replacing other people's functions, now or once their module is imported. Nothing is put back."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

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


class _Loader:
    def __init__(self, spec: ModuleSpec, hooks: Sequence[Callable[[Any], None]]) -> None:
        self._spec, self._loader, self._hooks = spec, spec.loader, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in self._hooks:
            hook(module)


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            assign(spec, loader=_Loader(spec, self.hooks[name]))
        return spec


_FINDER = _Finder()


def on_import(*names: str) -> Callable[[F], F]:
    """The function is given each of these modules as soon as it is loaded, before anyone can take names from it."""

    def register(hook: F) -> F:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        for name in names:
            if name in sys.modules:
                hook(sys.modules[name])
            else:
                _FINDER.hooks[name].append(hook)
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

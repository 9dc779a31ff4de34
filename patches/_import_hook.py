"""Tells the registry when a module that a patch waits for has been imported."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _NotifyingLoader:
    """Takes a loader's place for one import."""

    def __init__(self, loader: Any, notify: Callable[[str], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module.__spec__.name)


class ImportHook(importlib.abc.MetaPathFinder):
    """Reports a module once it has run, before its importer can copy a name from it."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.modules: set[str] = set()
        self._notify = notify
        self._searching = threading.local()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        # A new list: a thread that is going through the old one would otherwise skip a finder.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules or name in sys.modules or hasattr(self._searching, name):
            return None
        setattr(self._searching, name, True)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            delattr(self._searching, name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self._notify)  # type: ignore[assignment]
        return spec


def when_imported(name: str, notify: Callable[[str], None]) -> None:
    """Reports a module that has begun to run. If it imports torch, it may be autoloading Tenon."""
    spec: Any = getattr(sys.modules[name], "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return notify(name)
    plain: Any = type(spec)

    # importlib clears that flag once the module has run, and has no other way to be told.
    def set_attribute(self: Any, attribute: str, value: object) -> None:
        finished = attribute == "_initializing" and not value
        if finished:
            # First, since `plain` may be the class of an earlier call, which restores its own.
            self.__class__ = plain
        plain.__setattr__(self, attribute, value)
        if finished and name in sys.modules:
            notify(name)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})

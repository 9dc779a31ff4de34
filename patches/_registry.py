"""Which patches are wanted, and the wait for modules that are not yet imported."""

import contextlib
import dataclasses
import importlib.abc
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal

import torch

from ._patch import Installation, MisfitError, Patch

State = Literal["applied", "waiting", "reverted", "off", "disabled", "skipped", "inapplicable"]


@dataclasses.dataclass(frozen=True)
class PatchStatus:
    name: str
    targets: tuple[str, ...]
    reason: str
    state: State
    detail: str
    """Why the patch is in that state, unless it is applied or reverted."""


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


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Reports a module once it has run, before its importer can copy a name from it."""

    def __init__(self, modules: set[str], notify: Callable[[str], None]) -> None:
        self._modules, self._notify = modules, notify
        self._searching = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules or name in sys.modules or hasattr(self._searching, name):
            return None
        setattr(self._searching, name, True)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            delattr(self._searching, name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self._notify)  # type: ignore[assignment]
        return spec


def _when_imported(name: str, notify: Callable[[str], None]) -> None:
    """Reports a module that has begun to run. If it imports torch, it may be autoloading Tenon."""
    spec: Any = getattr(sys.modules[name], "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return notify(name)
    plain: Any = type(spec)

    # importlib clears that flag once the module has run, and has no other way to be told.
    def set_attribute(self: Any, attribute: str, value: object) -> None:
        plain.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = plain
            if name in sys.modules:
                notify(name)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})


class Registry:
    def __init__(self, table: Iterable[Patch], version: str, disabled: str = "") -> None:
        """`version` is Tenon's, for warnings. `disabled` is TENON_DISABLE_PATCHES."""
        self._version = version
        self._lock = threading.RLock()
        self._rows = {patch.name: Installation(patch) for patch in table}
        self._states: dict[str, tuple[State, str]] = dict.fromkeys(self._rows, ("reverted", ""))
        self._groups: dict[str, list[str]] = {}
        for name, row in self._rows.items():
            if group := row.patch.group:
                self._groups.setdefault(group, []).append(name)
                self._states[name] = ("off", f"until the group {group} is applied")
        self._warned: set[str] = set()
        for name in filter(None, map(str.strip, disabled.split(","))):
            if name in self._rows:
                self._states[name] = ("disabled", "by TENON_DISABLE_PATCHES")
            else:
                warnings.warn(f"TENON_DISABLE_PATCHES: {self._unknown(name)}", stacklevel=2)
        modules = {row.patch.module for row in self._rows.values()}
        self._watcher = _ImportWatcher(modules, self._imported)

    def _unknown(self, name: str) -> str:
        return f"there is no patch {name!r}. The patches are {', '.join(self._rows)}."

    def _chosen(self, names: Sequence[str]) -> Sequence[str]:
        """A group, or no name at all, leaves out what the environment has disabled."""
        enabled = [name for name, (state, _) in self._states.items() if state != "disabled"]
        chosen = []
        for name in names:
            if name in self._groups:
                chosen += [member for member in self._groups[name] if member in enabled]
            elif name in self._rows:
                chosen.append(name)
            else:
                raise ValueError(f"torch_tenon.patches: {self._unknown(name)}")
        return chosen if names else enabled

    def status(self) -> list[PatchStatus]:
        """Every patch, with its targets, its reason and its state."""
        with self._lock:
            return [
                PatchStatus(
                    name,
                    tuple(target.names[0].replace(":", ".") for target in row.patch.targets),
                    row.patch.reason,
                    *self._states[name],
                )
                for name, row in self._rows.items()
            ]

    def apply(self, *names: str) -> None:
        """Applies the named patches and groups, or else every patch that is on by default."""
        with self._lock:
            if self._watcher not in sys.meta_path:
                sys.meta_path.insert(0, self._watcher)
            modules = set()
            for name in self._chosen(names):
                patch = self._rows[name].patch
                if self._states[name][0] == "applied" or (patch.group and not names):
                    continue
                if patch.applies_to(torch.__version__):
                    self._states[name] = ("waiting", f"for the import of {patch.module}")
                    modules.add(patch.module)
                else:
                    self._states[name] = ("inapplicable", f"to torch {torch.__version__}")
        for module in modules & sys.modules.keys():
            # Waits for a thread that is still running the module, so it must not hold the lock.
            importlib.import_module(module)
            _when_imported(module, self._imported)

    def _imported(self, module: str) -> None:
        with self._lock:
            for name, row in self._rows.items():
                if row.patch.module == module and self._states[name][0] == "waiting":
                    self._install(row)

    def _install(self, row: Installation) -> None:
        patch = row.patch
        try:
            row.apply()
        except MisfitError as misfit:
            self._states[patch.name] = ("skipped", str(misfit))
            if patch.name not in self._warned:
                self._warned.add(patch.name)
                package = patch.module.partition(".")[0]
                version = getattr(sys.modules[package], "__version__", "")
                where = "" if package == "torch" else f" and {package} {version}".rstrip()
                warnings.warn(
                    f"torch_tenon {self._version} skipped its patch {patch.name!r} on torch "
                    f"{torch.__version__}{where}: {misfit}. The patch's purpose: {patch.reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        else:
            self._states[patch.name] = ("applied", "")

    def revert(self, *names: str) -> None:
        """Puts back the objects that the named patches, or all, replaced."""
        with self._lock:
            for name in self._chosen(names):
                if self._rows[name].active:
                    self._rows[name].revert()
                if self._states[name][0] not in ("disabled", "off"):
                    self._states[name] = ("reverted", "")

    @contextlib.contextmanager
    def disabled(self, *names: str) -> Iterator[None]:
        """Reverts the named patches, or all, for every thread until the block ends."""
        with self._lock:
            wanted = [
                name
                for name in self._chosen(names)
                if self._states[name][0] in ("applied", "waiting")
            ]
            if wanted:
                self.revert(*wanted)
        try:
            yield
        finally:
            if wanted:
                self.apply(*wanted)

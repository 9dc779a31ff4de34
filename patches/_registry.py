"""Which patches are wanted, and the state of each."""

import contextlib
import dataclasses
import importlib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import torch

from ._import_hook import ImportWatcher, when_imported
from ._installation import Installation
from ._patch import MisfitError, Patch

State = Literal["applied", "waiting", "reverted", "off", "disabled", "skipped", "inapplicable"]


@dataclasses.dataclass(frozen=True)
class PatchStatus:
    name: str
    targets: tuple[str, ...]
    reason: str
    state: State
    detail: str
    """Why the patch is in that state, unless it is applied or reverted."""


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
        self._watcher = ImportWatcher(modules, self._imported)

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
            when_imported(module, self._imported)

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

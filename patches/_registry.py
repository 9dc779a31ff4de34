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

from torch_tenon._version import __version__

from ._import_hook import ImportHook, when_imported
from ._installation import Installation
from ._patch import MisfitError, Patch, Setting

State = Literal["applied", "waiting", "reverted", "off", "disabled", "skipped", "inapplicable"]

_HOOK = "import_hook"


@dataclasses.dataclass(frozen=True)
class PatchStatus:
    name: str
    targets: tuple[str, ...]
    reason: str
    state: State
    detail: str
    """Why it is in that state, what it has set, what keeps it on, or that this torch is newer."""


class Registry:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rows: dict[str, Installation] = {}
        self._states: dict[str, tuple[State, str]] = {}
        self._groups: dict[str, list[str]] = {}
        self._warned: set[str] = set()
        self._hook = ImportHook(self._imported)
        self.import_hook_row = Patch(
            _HOOK,
            "An import hook applies each patch when its module is imported, so that Tenon need not "
            "import FSDP, Inductor or Transformers itself.",
            setting=Setting("sys.meta_path", self._hook.install, self._hook.remove),
        )

    def load(self, table: Iterable[Patch], disabled: str = "") -> None:
        """`table` includes `import_hook_row`. `disabled` is TENON_DISABLE_PATCHES."""
        self._rows = {patch.name: Installation(patch) for patch in table}
        self._states = dict.fromkeys(self._rows, ("reverted", ""))
        self._hook.modules = {row.patch.module for row in self._rows.values() if row.patch.targets}
        for name, row in self._rows.items():
            if group := row.patch.group:
                self._groups.setdefault(group, []).append(name)
                self._states[name] = ("off", f"until the group {group} is applied")
        for name in filter(None, map(str.strip, disabled.split(","))):
            if name in self._rows:
                self._states[name] = ("disabled", "by TENON_DISABLE_PATCHES")
            else:
                warnings.warn(f"TENON_DISABLE_PATCHES: {self._unknown(name)}", stacklevel=2)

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

    def _in_state(self, *states: State) -> list[str]:
        return [name for name, (state, _) in self._states.items() if state in states]

    def _why_it_stays(self, name: str) -> str:
        row = self._rows[name]
        return row.patch.setting.why_it_stays() if row.patch.setting and row.active else ""

    def _status_of(self, patch: Patch) -> PatchStatus:
        state, detail = self._states[patch.name]
        notes = [detail, self._why_it_stays(patch.name)]
        if patch.setting:
            notes.append(patch.setting.describe())
        if state == "waiting" and not self._rows[_HOOK].active:
            notes.append(f"{_HOOK} is off, so call apply() after that")
        if state in ("applied", "waiting") and patch.is_unchecked_on(torch.__version__):
            notes.append(f"checked only up to torch {patch.checked_with}")
        names = tuple(target.names[0].replace(":", ".") for target in patch.targets)
        targets = (patch.setting.name,) if patch.setting else names
        return PatchStatus(patch.name, targets, patch.reason, state, "; ".join(filter(None, notes)))

    def status(self) -> list[PatchStatus]:
        """Every patch, with its targets, its reason and its state."""
        with self._lock:
            return [self._status_of(row.patch) for row in self._rows.values()]

    def note_use(self, name: str) -> None:
        """For a setting or a substitute with `checked_with`, whose use no `Override` sees."""
        self._rows[name].warn_if_unchecked()

    def apply(self, *names: str) -> None:
        """Applies the named patches and groups, or else every patch that is on by default."""
        with self._lock:
            for name in self._chosen(names):
                row = self._rows[name]
                if not row.active and (names or not row.patch.group):
                    self._start(row)
            modules = {self._rows[name].patch.module for name in self._in_state("waiting")}
        # None in sys.modules is how a program blocks an import.
        for module in [each for each in modules if sys.modules.get(each) is not None]:
            # Waits for a thread that is still running the module, so it must not hold the lock.
            importlib.import_module(module)
            when_imported(module, self._imported)

    def _start(self, row: Installation) -> None:
        patch = row.patch
        if not patch.applies_to(torch.__version__):
            self._states[patch.name] = ("inapplicable", f"to torch {torch.__version__}")
        elif patch.setting and patch.setting.inapplicable:
            self._states[patch.name] = ("inapplicable", patch.setting.inapplicable)
        elif patch.setting:
            self._install(row)
        else:
            self._states[patch.name] = ("waiting", f"for the import of {patch.module}")
            # Or `revert()` and then `apply(name)` would leave the patch waiting for ever.
            if sys.modules.get(patch.module) is None and self._states[_HOOK][0] != "disabled":
                self._install(self._rows[_HOOK])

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
                    f"torch_tenon {__version__} skipped its patch {patch.name!r} on torch "
                    f"{torch.__version__}{where}: {misfit}. The patch's purpose: {patch.reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        else:
            self._states[patch.name] = ("applied", "")

    def _revert(self, names: Iterable[str], *, named: bool) -> None:
        stuck = {}
        # Where two rows replace one function, the later is on top.
        for name in reversed([*names]):
            if reason := self._why_it_stays(name):
                stuck[name] = reason
                continue
            if self._rows[name].active:
                self._rows[name].revert()
            if self._states[name][0] not in ("disabled", "off"):
                self._states[name] = ("reverted", "")
        if named:
            for name, reason in stuck.items():
                warnings.warn(
                    f"The patch {name!r} stays on: {reason}.", RuntimeWarning, stacklevel=3
                )

    def revert(self, *names: str) -> None:
        """Undoes the named patches, or all. One that cannot be undone stays "applied"."""
        with self._lock:
            self._revert(self._chosen(names), named=bool(names))

    @contextlib.contextmanager
    def disabled(self, *names: str) -> Iterator[None]:
        """Reverts the named patches, or all, for every thread until the block ends."""
        wanted: list[str] = []
        try:
            with self._lock:
                on = self._in_state("applied", "waiting")
                wanted = [name for name in self._chosen(names) if name in on]
                self._revert(wanted, named=bool(names))
            yield
        finally:
            if wanted:
                self.apply(*wanted)


# The process's own. It stands apart from the table, so that a replacement may ask it too.
REGISTRY = Registry()

"""How one patch goes on and comes off."""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_tenon._version import __version__

from . import _signatures
from ._patch import MisfitError, Patch, Stock, Target


class Override:
    """Stands in for a function, with its name and signature.

    It also compares and hashes as that function, because Dynamo and `__torch_function__` tables
    are keyed on functions, and may have been filled before or after the patch.
    """

    def __init__(
        self, original: Stock, replacement: Callable[..., Any], owner: "Installation"
    ) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement, self._owner = original, replacement, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Others may still hold this object after the patch is reverted.
        if not self._owner.active:
            return self._original(*args, **kwargs)
        if self._owner.owes_warning:
            self._owner.warn_if_unchecked()
        return self._replacement(self._original, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None or not hasattr(self._original, "__get__"):
            return self
        # Dynamo cannot trace the making of a method.
        bind = functools.partial if torch.compiler.is_dynamo_compiling() else types.MethodType
        return bind(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        if inspect.isbuiltin(self._original) or inspect.ismethoddescriptor(self._original):
            return self._original.__reduce__()
        return self._original.__qualname__

    def __repr__(self) -> str:
        return f"<{self._original!r}, patched by torch_tenon>"


def lookup(name: str) -> tuple[Any, str, Any]:
    """The object that holds a name, the attribute, and its value or None."""
    module, _, path = name.partition(":")
    *parents, attribute = path.split(".")
    holder = sys.modules[module]
    for parent in parents:
        holder = getattr(holder, parent, None)  # type: ignore[assignment]
    if isinstance(holder, type):
        return holder, attribute, inspect.getattr_static(holder, attribute, None)
    return holder, attribute, getattr(holder, "__dict__", {}).get(attribute)


class Installation:
    """A patch's effect on this process. The registry's lock guards it."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.active = False
        self.owes_warning = patch.is_unchecked_on(torch.__version__)
        # Kept across reverts, so that each original has one substitute for good.
        self._substitutes: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        # Names that a class had only from its bases, and so has to lose again.
        self._inherited: set[str] = set()
        # What other libraries put on top of a substitute, which a revert has to leave in place.
        self._covers: dict[str, Callable[..., Any]] = {}

    def warn_if_unchecked(self) -> None:
        """Called at each use. Dynamo cannot trace a warning, so it is left to an untraced call."""
        if self.owes_warning and not torch.compiler.is_dynamo_compiling():
            self.owes_warning = False
            warnings.warn(
                f"torch_tenon {__version__} checked its patch {self.patch.name!r} only up to torch "
                f"{self.patch.checked_with}, and this is torch {torch.__version__}. The patch "
                "stays on, but it bypasses torch's own code, and so may miss what has changed "
                "there. Look for a newer torch_tenon.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _names(self) -> Iterator[tuple[Target, str]]:
        """A module that is imported later copies whatever the defining one holds by then."""
        for target in self.patch.targets:
            for name in target.names:
                if name.partition(":")[0] in sys.modules:
                    yield target, name

    def _make_substitute(self, target: Target, value: Any) -> None:
        if target.substitutes:
            substitute = target.replacement(value)
        else:
            substitute = Override(value, target.replacement, self)
        self._substitutes[id(value)], self._originals[id(substitute)] = substitute, value

    def _restore(self, name: str, original: Any) -> None:
        holder, attribute, _ = lookup(name)
        if name in self._inherited:
            delattr(holder, attribute)
        else:
            setattr(holder, attribute, original)

    def apply(self) -> None:
        if self.patch.setting:
            self.patch.setting.turn_on()
        changes = []
        for target, name in self._names():
            holder, attribute, value = lookup(name)
            if value is None and target.optional:
                continue
            if value is None or not (callable(value) or target.substitutes):
                raise MisfitError(f"{name} does not exist")
            if id(value) in self._originals or self._covers.get(name) is value:
                continue
            if target.parameters != "..." or target.bypasses_original:
                _signatures.check(target, name, value)
            if id(value) not in self._substitutes:
                self._make_substitute(target, value)
            (self._inherited.discard if attribute in vars(holder) else self._inherited.add)(name)
            changes.append((name, value))
        for done, (name, value) in enumerate(changes):
            holder, attribute, _ = lookup(name)
            try:
                setattr(holder, attribute, self._substitutes[id(value)])
            except (AttributeError, TypeError) as error:
                for change in changes[:done]:
                    self._restore(*change)
                raise MisfitError(f"{attribute} cannot be replaced: {error}") from None
        # One store turns every name on, so that no thread sees half a patch.
        self.active = True

    def revert(self) -> None:
        if self.patch.setting and callable(self.patch.setting.turn_off):
            self.patch.setting.turn_off()
        self.active = False
        self._covers.clear()
        for _, name in self._names():
            value = lookup(name)[2]
            if id(value) in self._originals:
                self._restore(name, self._originals[id(value)])
            elif id(value) not in self._substitutes:
                self._covers[name] = value

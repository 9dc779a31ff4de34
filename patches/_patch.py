"""One patch: what it replaces, whether it fits, and how it goes on and comes off."""

import ast
import dataclasses
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

_Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Target:
    names: tuple[str, ...]
    """Each "module:attribute" that it is exported under, starting with where it is defined."""
    parameters: str
    """The names that its signature must have. A final "..." stands for any others, and "name?" is
    one that only some versions have."""
    replacement: _Function
    """Called with the original, and then the caller's arguments."""
    bypasses_original: bool = False
    """It serves some calls without the original, and so would hide another library's patch."""
    substitutes: bool = False
    """For a class or property: `replacement` is called once, and makes what takes its place."""
    optional: bool = False
    """A name that the installed version lacks is passed over."""


@dataclasses.dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    targets: tuple[Target, ...]
    since: str = "2.11"
    """The first torch version that it applies to."""
    before: str | None = None
    """The first that it does not."""
    group: str | None = None
    """A patch in a group stays off until it, or the group, is named."""

    @property
    def module(self) -> str:
        """The module whose import the patch waits for."""
        return self.targets[0].names[0].partition(":")[0]

    def applies_to(self, version: str) -> bool:
        def minor(text: str) -> list[int]:
            return [int(number) for number in re.findall(r"\d+", text)[:2]]

        too_new = self.before is not None and minor(version) >= minor(self.before)
        return minor(version) >= minor(self.since) and not too_new


class MisfitError(Exception):
    """The patch cannot be applied, and nothing was changed."""


class _Override:
    """Stands in for a function, with its name and signature.

    It also compares and hashes as that function, because Dynamo and `__torch_function__` tables
    are keyed on functions, and may have been filled before or after the patch.
    """

    def __init__(self, original: _Function, replacement: _Function, owner: "Installation") -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement, self._owner = original, replacement, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Others may still hold this object after the patch is reverted.
        if not self._owner.active:
            return self._original(*args, **kwargs)
        return self._replacement(self._original, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> _Function:
        binds = instance is not None and hasattr(self._original, "__get__")
        return types.MethodType(self, instance) if binds else self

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


def _parameters_of(function: _Function) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        pass
    # A builtin's signature is the first line of its docstring.
    line = (function.__doc__ or "").strip().partition("\n")[0]
    try:
        definition = ast.parse(f"def {line}: pass").body[0]
    except SyntaxError:
        return ["?"]
    return [node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)]


def _takes_anything(function: _Function) -> bool:
    """As a wrapper that passes its arguments on does, whatever it calls them."""
    try:
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
    except (TypeError, ValueError):
        return False
    return {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= kinds


def _is_foreign(function: _Function, name: str) -> bool:
    """Whether it comes from outside the package that exports it as `name`."""
    if not inspect.isfunction(function):
        return not inspect.isbuiltin(function)
    # Not __module__, which functools.wraps copies from the function that was wrapped.
    home = function.__globals__.get("__name__", "")
    return bool(home.partition(".")[0] != re.split("[.:]", name)[0])


def _check(target: Target, name: str, function: _Function) -> None:
    found, expected = _parameters_of(function), target.parameters.split(", ")
    if _is_foreign(function, name):
        if target.bypasses_original:
            raise MisfitError(f"another library has patched {name}, and this would hide its change")
        if _takes_anything(function):
            return
    expected = [each.rstrip("?") for each in expected if each[-1] != "?" or each[:-1] in found]
    if expected[-1] == "...":
        expected[-1:] = found[len(expected) - 1 :]
    if found != expected:
        raise MisfitError(f"{name} takes ({', '.join(found)}), not ({target.parameters})")


def _lookup(name: str) -> tuple[Any, str, Any]:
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
        # Kept across reverts, so that each original has one stand-in for good.
        self._stand_ins: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        # Names that a class had only from its bases, and so has to lose again.
        self._inherited: set[str] = set()
        # What other libraries put on top of a stand-in, which a revert has to leave in place.
        self._covers: dict[str, _Function] = {}

    def _names(self) -> Iterator[tuple[Target, str]]:
        """A module that is imported later copies whatever the defining one holds by then."""
        for target in self.patch.targets:
            for name in target.names:
                if name.partition(":")[0] in sys.modules:
                    yield target, name

    def _make_stand_in(self, target: Target, value: Any) -> None:
        if target.substitutes:
            stand_in = target.replacement(value)
        else:
            stand_in = _Override(value, target.replacement, self)
        self._stand_ins[id(value)], self._originals[id(stand_in)] = stand_in, value

    def _restore(self, name: str, original: Any) -> None:
        holder, attribute, _ = _lookup(name)
        if name in self._inherited:
            delattr(holder, attribute)
        else:
            setattr(holder, attribute, original)

    def apply(self) -> None:
        changes = []
        for target, name in self._names():
            holder, attribute, value = _lookup(name)
            if value is None and target.optional:
                continue
            if value is None or not (callable(value) or target.substitutes):
                raise MisfitError(f"{name} does not exist")
            if id(value) in self._originals or self._covers.get(name) is value:
                continue
            if target.parameters != "..." or target.bypasses_original:
                _check(target, name, value)
            if id(value) not in self._stand_ins:
                self._make_stand_in(target, value)
            (self._inherited.discard if attribute in vars(holder) else self._inherited.add)(name)
            changes.append((name, value))
        for done, (name, value) in enumerate(changes):
            holder, attribute, _ = _lookup(name)
            try:
                setattr(holder, attribute, self._stand_ins[id(value)])
            except (AttributeError, TypeError) as error:
                for change in changes[:done]:
                    self._restore(*change)
                raise MisfitError(f"{attribute} cannot be replaced: {error}") from None
        # One store turns every name on, so that no thread sees half a patch.
        self.active = True

    def revert(self) -> None:
        self.active = False
        self._covers.clear()
        for _, name in self._names():
            value = _lookup(name)[2]
            if id(value) in self._originals:
                self._restore(name, self._originals[id(value)])
            elif id(value) not in self._stand_ins:
                self._covers[name] = value

"""What a row of the patch table says."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

Stock = Callable[..., Any]
"""The function that a patch replaces, which its replacement takes as the first argument."""


@dataclasses.dataclass(frozen=True)
class Target:
    names: tuple[str, ...]
    """Each "module:attribute" that it is exported under, starting with where it is defined."""
    parameters: str
    """The names that its signature must have. A final "..." stands for any others, and "name?" is
    one that only some versions have."""
    replacement: Callable[..., Any]
    """Called with the original, and then the caller's arguments."""
    bypasses_original: bool = False
    """Skips the patch if another library has patched the function, since the replacement serves
    some calls without it and would hide that change. Its row needs `checked_with`."""
    substitutes: bool = False
    """For a class or property: `replacement` is called once, and makes what takes its place."""
    optional: bool = False
    """A name that the installed version lacks is passed over."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """A change that is made by a call, and not by replacing an attribute."""

    name: str
    """What it changes, as `status()` lists it."""
    turn_on: Callable[[], None]
    turn_off: Callable[[], None] | str
    """Or, if `revert()` must leave it on, the words that say so."""
    why_not_now: Callable[[], str] = str
    """What keeps the calling thread from turning it off, if anything does."""
    inapplicable: str = ""
    """Where the driver or the process has no use for it, the words that follow "inapplicable"."""
    describe: Callable[[], str] = str
    """What it has set, for `status()`, if that varies."""

    def why_it_stays(self) -> str:
        return self.turn_off if isinstance(self.turn_off, str) else self.why_not_now()


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@dataclasses.dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    """Whole sentences for users, which docs/patches.md shows too."""
    targets: tuple[Target, ...] = ()
    setting: Setting | None = None
    """In place of targets."""
    since: str = "2.11"
    """The first torch version that it applies to."""
    checked_with: str | None = None
    """For a patch that bypasses torch's code, the newest torch whose tests it has passed.

    On a newer one it stays on and warns, because stock torch would hang or give wrong numbers.
    """
    group: str | None = None
    """A patch in a group stays off until it, or the group, is named."""

    def __post_init__(self) -> None:
        if bool(self.targets) == bool(self.setting):
            raise ValueError(f"The patch {self.name!r} needs either targets or a setting.")
        bypasses = any(target.bypasses_original for target in self.targets)
        if (bypasses or self.checked_with is not None) and len(_minor(self.checked_with or "")) < 2:
            raise ValueError(
                f"The patch {self.name!r} bypasses torch's code, so it must state the newest torch "
                'that it was checked with, as in checked_with="2.16".'
            )

    @property
    def module(self) -> str:
        """The module whose import the patch waits for. A setting waits for none."""
        return self.targets[0].names[0].partition(":")[0] if self.targets else ""

    def applies_to(self, version: str) -> bool:
        return _minor(version) >= _minor(self.since)

    def is_unchecked_on(self, version: str) -> bool:
        return self.checked_with is not None and _minor(version) > _minor(self.checked_with)


class MisfitError(Exception):
    """The patch cannot be applied, and nothing was changed."""

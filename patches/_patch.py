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

"""A row of the table by which the plugin changes torch's test helpers."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

HELPERS = "torch.testing._internal"


@dataclasses.dataclass(frozen=True)
class Change:
    target: str
    """As `module:attribute`. It is changed once the module has run, before others copy from it."""
    replace: Callable[[Any], Any]
    """Takes the attribute's value, and returns the one to put in its place."""
    reason: str
    optional: bool = False
    """Whether some supported version of torch lacks the attribute."""
    adds: bool = False
    """Whether to add the attribute where it is missing. `replace` is then given None."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def apply(self, module: ModuleType) -> None:
        *path, name = self.target.partition(":")[2].split(".")
        owner: object = module
        for part in path:
            owner = getattr(owner, part, None)
        if owner is not None and (self.adds or hasattr(owner, name)):
            setattr(owner, name, self.replace(getattr(owner, name, None)))
        elif not self.optional:
            raise ImportError(
                f"torch_tenon.testing does not fit this version of torch, which has no "
                f"{self.target}. {self.reason}"
            )


def constant(value: Any) -> Callable[[Any], Any]:
    """A `replace` that has no use for the original."""
    return lambda stock: value

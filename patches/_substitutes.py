"""Makers of what takes the place of a property, a class or another object."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

_Function = Callable[..., Any]
_CAN_BE_SUBCLASSED = 1 << 10


class Overlay:
    """Has the given attributes, and otherwise those of `base`."""

    def __init__(self, base: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def with_globals(function: _Function, **names: Any) -> _Function:
    """A copy of `function`, without its decorators, for which alone those names are changed."""
    plain = inspect.unwrap(function)
    seen = {**plain.__globals__, **names}
    copy = types.FunctionType(plain.__code__, seen, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


def _property(replacement: _Function, stock: Any) -> property:
    # Dynamo can trace a property's function, but not its `__get__`.
    getter = getattr(stock, "fget", stock.__get__)
    return property(lambda self: replacement(getter, self), doc=stock.__doc__)


def as_property(replacement: _Function) -> _Function:
    """`replacement` is called with the original's getter, and then the object."""
    return functools.partial(_property, replacement)


def as_class(stock: Any, make: _Function, *kinds: type) -> type:
    """A class with the name of `stock`. Calling it calls `make`, which returns one of `kinds`.

    A function would not do: scripts use these names in `isinstance`, annotations and base lists.
    """

    class Meta(type(kinds[0])):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (make if cls is substitute else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kinds) if cls is substitute else cls in type(value).__mro__

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, kinds) if cls is substitute else cls in kind.__mro__

    bases = kinds[:1] if kinds[0].__flags__ & _CAN_BE_SUBCLASSED else ()
    members = {"__module__": stock.__module__, "__doc__": stock.__doc__}
    substitute: type = Meta(stock.__name__, bases, members)
    return substitute

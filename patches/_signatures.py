"""Whether an installed function is the one that a patch was written for."""

import ast
import inspect
import re

from ._patch import MisfitError, Stock, Target


def _parameters_of(function: Stock) -> list[str]:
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


def _takes_anything(function: Stock) -> bool:
    """As a wrapper that passes its arguments on does, whatever it calls them."""
    try:
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
    except (TypeError, ValueError):
        return False
    return {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= kinds


def _is_foreign(function: Stock, name: str) -> bool:
    """Whether it comes from outside the package that exports it as `name`."""
    if not inspect.isfunction(function):
        return not inspect.isbuiltin(function)
    # Not __module__, which functools.wraps copies from the function that was wrapped.
    home = function.__globals__.get("__name__", "")
    return bool(home.partition(".")[0] != re.split("[.:]", name)[0])


def check(target: Target, name: str, function: Stock) -> None:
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

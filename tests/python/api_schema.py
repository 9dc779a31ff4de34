"""Lists the public API. `./dev python -m tests.python.api_schema` records it in api.txt."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch

import torch_tenon
from torch_tenon.__main__ import _parser

ROOT = Path(__file__).parents[2]
SCHEMA = Path(__file__).with_name("api.txt")
HEADER = "# The public API. Record a change with `./dev python -m tests.python.api_schema`."


def public_modules():
    """By the names that users write."""
    modules = {"torch_tenon": torch_tenon, "torch.tenon": torch.tenon}
    modules["torch_tenon_vendor"] = importlib.import_module("torch_tenon_vendor")
    for found in pkgutil.iter_modules(torch_tenon.__path__):
        if not found.name.startswith("_") and found.name != "drivers":
            name = f"torch_tenon.{found.name}"
            modules[name] = importlib.import_module(name)
    for name in torch.tenon.__all__:
        if inspect.ismodule(member := getattr(torch.tenon, name)):
            modules[f"torch.tenon.{name}"] = member
    return modules


def _signature(function):
    """Without annotations, whose spelling varies with Python and torch."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return "(...)"
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("torch_tenon")


def _describe(name, value):
    if inspect.ismodule(value) or not callable(value):
        yield name
        return
    yield name + (_signature(value) if _is_ours(value) else "(...)")
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if _is_ours(base)]
        members = {key for base in own for key in [*vars(base), *inspect.get_annotations(base)]}
        for key in sorted(key for key in members if not key.startswith("_")):
            yield from _describe(f"{name}.{key}", getattr(value, key, None))


def _commands():
    (commands,) = _parser()._subparsers._group_actions
    for command in commands.choices.values():
        yield " ".join(command.format_usage().split()[1:])


def _variables():
    """Every TENON_* that starts a string in the product's source, or is expanded by its scripts."""
    # The driver headers' constants have the same prefix.
    headers = "".join(path.read_text() for path in (ROOT / "sdk/include").rglob("*.h"))
    constants = set(re.findall(r"TENON_\w+", headers))
    folders = [path for path in ROOT.iterdir() if path.is_dir() and not path.is_symlink()]
    found = set()
    for folder in folders:
        if folder.name != "tests" and not folder.name.startswith("."):
            for path in folder.rglob("*"):
                if path.suffix in (".c", ".cc", ".cu", ".h", ".py", ".sh", ".bzl"):
                    found.update(re.findall(r'["{](TENON_[A-Z0-9_]+)(?=["=:}])', path.read_text()))
    return sorted(found - constants)


def current_schema():
    lines = [HEADER]
    for name, module in sorted(public_modules().items()):
        for member in sorted(getattr(module, "__all__", ())):
            lines += _describe(f"{name}.{member}", getattr(module, member))
    return [*lines, *_commands(), *_variables()]


if __name__ == "__main__":
    SCHEMA.write_text("\n".join(current_schema()) + "\n")

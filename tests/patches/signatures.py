"""Finds the calls that a patched function takes, and that its replacement would not."""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import torch

from torch_tenon import patches
from torch_tenon.patches._cuda_scripts import _module
from torch_tenon.patches._installation import lookup
from torch_tenon.patches._table import TABLE

Parameter = inspect.Parameter
# They hand a call to the function or class that is their first argument.
FORWARDERS = (_module._forward, _module._seed, _module._class)


@functools.cache
def stubs():
    """torch's builtins have their signatures only in its type stubs."""
    found = {}
    for file in ("__init__.pyi", "_VariableFunctions.pyi", "_distributed_c10d.pyi"):
        tree = ast.parse(Path(torch.__path__[0], "_C", file).read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        for prefix, holder in [("", tree), *((f"{each.name}.", each) for each in classes)]:
            for node in holder.body:
                if isinstance(node, ast.FunctionDef):
                    found.setdefault(prefix + node.name, []).append(node.args)
    return found


def signature_from(arguments):
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [each and ast.Constant(None) for each in arguments.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))


def signatures_of(original):
    try:
        return [inspect.signature(original)]
    except ValueError:
        name = original.__name__ if inspect.isbuiltin(original) else original.__qualname__
        overloads = [signature_from(each) for each in stubs().get(name, ())]
        return overloads or [inspect.signature(lambda *args, **kwargs: None)]


def calls_of(signature):
    """The fewest arguments, and all of them by position and by name. Each value is its name."""
    named = [each for each in signature.parameters.values() if "VAR" not in each.kind.name]
    required = [each for each in named if each.default is Parameter.empty]
    for chosen, by_name in ((required, False), (named, False), (named, True)):
        kinds = [Parameter.KEYWORD_ONLY, *[Parameter.POSITIONAL_OR_KEYWORD] * by_name]
        keywords = {p.name: p.name for p in chosen if p.kind in kinds and p.name != "self"}
        yield [each.name for each in chosen if each.name not in keywords], keywords


def fault_in(receiver, signature):
    for args, kwargs in calls_of(signature):
        try:
            bound = inspect.signature(receiver).bind(*args, **kwargs).arguments
        except TypeError as error:
            return str(error)
        for name, value in bound.items():
            if name in signature.parameters and isinstance(value, str) and value != name:
                return f"takes {value} for {name}"
    return None


def receiver_of(target):
    replacement = target.replacement
    if isinstance(replacement, functools.partial) and replacement.func in FORWARDERS:
        return replacement.args[0]
    # Other substitutes are made from the original, and take no call in its place.
    return None if target.substitutes else functools.partial(replacement, "stock")


def faults(*packages):
    """For each target in these packages, what is wrong with its replacement, or None."""
    rows = [row for row in TABLE if row.module.partition(".")[0] in packages]
    rows = [row for row in rows if row.applies_to(torch.__version__)]
    for row in rows:
        importlib.import_module(row.module)
    found = {}
    with patches.disabled():
        for row, target in [(each, target) for each in rows for target in each.targets]:
            name, receiver = target.names[0], receiver_of(target)
            importlib.import_module(name.partition(":")[0])
            if receiver and (original := lookup(name)[2]):
                each = (fault_in(receiver, signature) for signature in signatures_of(original))
                found[f"{row.name}: {name}"] = next(filter(None, each), None)
    return found

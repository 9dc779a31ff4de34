"""Reads the lists of ops/fallback/widen_rules.cc, so that an operator cannot join one untested."""

import re
from pathlib import Path

_SOURCE = (Path(__file__).parents[2] / "ops/fallback/widen_rules.cc").read_text()


def listed(name):
    return set(
        re.findall(r'"(\w+)"', re.search(rf"{name}\[\] = {{(.*?)}};", _SOURCE, re.DOTALL)[1])
    )


def family(op):
    return op.removeprefix("aten::").partition(".")[0].removesuffix("_")

"""Broken drivers and broken installations."""

import shutil
import subprocess
from pathlib import Path

import pytest

import torch_tenon

SDK = Path(__file__).parents[2] / "sdk/include"


@pytest.fixture
def build_library(tmp_path):
    def build(name, source, *flags):
        path = tmp_path / f"lib{name}.so"
        command = ["cc", "-shared", "-fPIC", f"-I{SDK}", "-o", path, "-x", "c", "-", *flags]
        subprocess.run(command, input=f"#include <tenon/driver.h>\n{source}", text=True, check=True)
        return path

    return build


@pytest.fixture
def alter_package(tmp_path):
    """Makes a copy of the package with other contents for some files, and gives its PYTHONPATH."""

    def alter(contents):
        copy = tmp_path / "site/torch_tenon"
        original = Path(torch_tenon.__file__).parent
        left_out = shutil.ignore_patterns("__pycache__", *contents)
        shutil.copytree(original, copy, ignore=left_out)
        for name, text in contents.items():
            (copy / name).write_text(text)
        return str(copy.parent)

    return alter

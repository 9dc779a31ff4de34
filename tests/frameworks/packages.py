"""Where `./dev test` has installed each framework. Only a child process may import one."""

import os

import pytest


def settings_for(framework):
    """The settings of a child that can import the framework."""
    folder = os.environ.get(f"{framework.upper()}_PACKAGES")
    if not folder:
        pytest.skip(f"needs {framework}, which `./dev test tests/frameworks` installs")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder])),
        "PATH": os.pathsep.join([f"{folder}/bin", os.environ["PATH"]]),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "disabled",
    }

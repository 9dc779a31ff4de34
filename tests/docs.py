"""Runs the examples of a page under docs/."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import child_environment

ROOT = Path(__file__).parents[1]
_PROGRAMS = {
    "python": [sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
}


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_command(line, folder, *, check=True, **settings):
    """Runs a line that starts with `python` or `torchrun`."""
    program, *arguments = shlex.split(line)
    if "--standalone" in arguments:
        arguments.insert(0, "--local-addr=127.0.0.1")
    done = subprocess.run(
        [*_PROGRAMS[program], *arguments],
        cwd=folder,
        env=child_environment(**settings),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done
